//! A model's `config.json`, with transformers' defaults. What would change the arithmetic unseen is refused.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

const SERVE_IT: &str = "serve it with vLLM, llama.cpp or Ollama, and name it as `openai:NAME` or `ollama:NAME`";

/// The shape of a network.
#[derive(Debug, Clone)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope_theta: f32,
    pub rope_scaling: RopeScaling,
    /// Each layer's sliding window.
    pub windows: Vec<Option<usize>>,
    pub tied_embeddings: bool,
    pub biases: Biases,
}

/// Which projections add a bias.
#[derive(Debug, Clone, Copy)]
pub struct Biases {
    pub query_key_value: bool,
    pub attention_out: bool,
    pub mlp: bool,
}

/// How positions are stretched for a longer context.
#[derive(Debug, Clone, Copy)]
pub enum RopeScaling {
    None,
    Linear { factor: f32 },
    Llama3 { factor: f32, low: f32, high: f32, trained_context: f32 },
}

#[derive(Deserialize)]
struct Stored {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    /// The first LLaMA conversions' name for the context.
    max_sequence_length: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
}

impl Config {
    pub(super) fn parse(json: &Value) -> Result<Self> {
        let family = json["model_type"].as_str().unwrap_or("unnamed");
        ensure!(
            matches!(family, "llama" | "mistral" | "qwen2"),
            "the `{family}` architecture is not supported: the embedded engine runs llama, mistral and qwen2; {SERVE_IT}"
        );
        ensure!(json["quantization_config"].is_null(), "quantised checkpoints are not supported; {SERVE_IT}");
        let stored = Stored::deserialize(json)?;
        let activation = stored.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "the `{activation}` activation is not supported; {SERVE_IT}");

        let heads = stored.num_attention_heads;
        let kv_heads = stored.num_key_value_heads.unwrap_or(heads);
        ensure!(heads > 0 && heads.is_multiple_of(kv_heads), "the key-value heads must divide the attention heads");
        let head_size = stored.head_dim.unwrap_or(stored.hidden_size / heads);
        ensure!(
            [stored.hidden_size, stored.intermediate_size, head_size].iter().all(|&size| size > 0 && size % 2 == 0),
            "the hidden, intermediate and head sizes must be even and above zero"
        );
        ensure!(stored.num_hidden_layers > 0 && stored.vocab_size > 0, "the model has no layers or no vocabulary");

        // An absent window is transformers' default; a null one is no window.
        let window = json.get("sliding_window").map_or(Some(4096), Value::as_u64).map(|window| window as usize);
        let slides = |layer: usize| match (family, &stored.layer_types) {
            ("mistral", _) => true,
            ("qwen2", _) if !stored.use_sliding_window => false,
            ("qwen2", Some(types)) => types.get(layer).is_some_and(|kind| kind == "sliding_attention"),
            ("qwen2", None) => layer >= stored.max_window_layers.unwrap_or(28),
            _ => false,
        };
        let (rope_theta, rope_scaling) = parse_rope(json)?;
        let llama = family == "llama";
        Ok(Self {
            vocabulary: stored.vocab_size,
            hidden: stored.hidden_size,
            intermediate: stored.intermediate_size,
            layers: stored.num_hidden_layers,
            heads,
            kv_heads,
            head_size,
            context: stored.max_position_embeddings.or(stored.max_sequence_length).unwrap_or(2048),
            norm_epsilon: stored.rms_norm_eps.unwrap_or(1e-6),
            rope_theta,
            rope_scaling,
            windows: (0..stored.num_hidden_layers).map(|layer| window.filter(|&w| w > 0 && slides(layer))).collect(),
            tied_embeddings: stored.tie_word_embeddings,
            biases: Biases {
                query_key_value: family == "qwen2" || (llama && stored.attention_bias),
                attention_out: llama && stored.attention_bias,
                mlp: llama && stored.mlp_bias,
            },
        })
    }

    /// The number of weights in its matrices.
    pub fn parameters(&self) -> usize {
        let layer = 2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.intermediate;
        self.hidden * (self.layers * layer + self.vocabulary * if self.tied_embeddings { 1 } else { 2 })
    }
}

/// Reads both layouts: `rope_theta` with `rope_scaling`, and transformers 5's `rope_parameters`.
fn parse_rope(json: &Value) -> Result<(f32, RopeScaling)> {
    let rope = if json["rope_scaling"].is_null() { &json["rope_parameters"] } else { &json["rope_scaling"] };
    let theta = rope["rope_theta"].as_f64().or(json["rope_theta"].as_f64()).unwrap_or(10_000.0);
    let number =
        |key: &str| rope[key].as_f64().map(|n| n as f32).with_context(|| format!("rope scaling lacks `{key}`"));
    let scaling = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        // Dynamic scaling starts only past the context, where we stop.
        None | Some("default" | "dynamic") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: number("factor")? },
        Some("llama3") => RopeScaling::Llama3 {
            factor: number("factor")?,
            low: number("low_freq_factor")?,
            high: number("high_freq_factor")?,
            trained_context: number("original_max_position_embeddings")?,
        },
        Some(other) => bail!("`{other}` rope scaling is not supported; {SERVE_IT}"),
    };
    Ok((theta as f32, scaling))
}
