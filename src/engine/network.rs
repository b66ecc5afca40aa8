//! The one definition of the network. Llama, Mistral and Qwen2 differ only in their [`Config`].

use anyhow::Context;
use candle_core::{Result, Tensor};
use half::f16;
use rayon::prelude::*;

use super::batch::{Batch, Cache};
use super::blocks::{BLOCK, BlockPool};
use super::checkpoint::{Checkpoint, Config, Weights};
use super::cpu::PagedCache;
use super::ops::{Linear, RmsNorm, add, swiglu};
use super::options::{Precision, Runtime};
use super::rope::{self, Rotation};
use super::tensor_cache::TensorCache;

struct Layer {
    attention_norm: RmsNorm,
    query_key_value: Linear,
    attention_out: Linear,
    feed_forward_norm: RmsNorm,
    gate_up: Linear,
    down: Linear,
}

/// A decoder-only transformer with its weights in memory.
pub struct Network {
    config: Config,
    runtime: Runtime,
    frequencies: Vec<f32>,
    embeddings: Linear,
    layers: Vec<Layer>,
    final_norm: RmsNorm,
    /// Absent where the output shares the input's embeddings.
    head: Option<Linear>,
}

impl Network {
    /// Reads the weights a layer at a time, so that the file's pages and their packed copy never add up.
    pub fn load(checkpoint: &Checkpoint, runtime: &Runtime) -> anyhow::Result<Self> {
        let config = &checkpoint.config;
        let loader = || anyhow::Ok(Loader { weights: checkpoint.weights()?, config, runtime });
        let vocabulary = |name: &str| loader()?.linear(&[(name, config.vocabulary)], config.hidden, false);
        let load = || {
            anyhow::Ok(Self {
                config: config.clone(),
                runtime: runtime.clone(),
                frequencies: rope::frequencies(config),
                embeddings: vocabulary("model.embed_tokens")?,
                head: (!config.tied_embeddings).then(|| vocabulary("lm_head")).transpose()?,
                layers: (0..config.layers)
                    .into_par_iter()
                    .map(|index| loader()?.layer(index))
                    .collect::<anyhow::Result<_>>()?,
                final_norm: loader()?.norm("model.norm")?,
            })
        };
        load().with_context(|| format!("cannot load the weights in {}", checkpoint.folder.display()))
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The scores of every possible next token, after each token of one sequence.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        let blocks = tokens.len().div_ceil(BLOCK);
        let spans = BlockPool::new(blocks).extend(Vec::new(), tokens.len()).expect("the pool is sized for this");
        let mut batch = Batch::default();
        batch.push(tokens, 0, &spans, tokens.len());
        match self.forward(&batch, self.new_cache(blocks)?.as_mut())? {
            Some(hidden) => self.head().forward(&hidden)?.to_vec2(),
            None => Ok(Vec::new()),
        }
    }

    /// The likeliest successor of each output row, or `None` where the scores are not finite.
    pub(super) fn next_tokens(&self, batch: &Batch, cache: &mut dyn Cache) -> Result<Vec<Option<u32>>> {
        self.forward(batch, cache)?.map_or(Ok(Vec::new()), |hidden| self.head().argmax(&hidden))
    }

    pub(super) fn new_cache(&self, blocks: usize) -> Result<Box<dyn Cache>> {
        Ok(match (self.runtime.uses_own_kernels(), self.runtime.precision) {
            (true, Precision::Bf16) => Box::new(PagedCache::<f16>::new(&self.config)),
            (true, Precision::F32) => Box::new(PagedCache::<f32>::new(&self.config)),
            (false, _) => Box::new(TensorCache::new(&self.config, &self.runtime, blocks)?),
        })
    }

    /// The final hidden state of the batch's output rows, if it has any.
    fn forward(&self, batch: &Batch, cache: &mut dyn Cache) -> Result<Option<Tensor>> {
        let rotation = Rotation::new(&self.frequencies, &batch.positions);
        let mut hidden = self.embeddings.rows(&batch.tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let qkv = layer.query_key_value.forward(&layer.attention_norm.forward(&hidden)?)?;
            let mut attended = cache.attend(index, &qkv, batch, &rotation)?;
            if index + 1 == self.layers.len() {
                // The other rows have now given all that later tokens need of them.
                if batch.outputs.is_empty() {
                    return Ok(None);
                }
                let outputs = Tensor::new(&batch.outputs[..], &self.runtime.device)?;
                (hidden, attended) = (hidden.index_select(&outputs, 0)?, attended.index_select(&outputs, 0)?);
            }
            hidden = add(&hidden, &layer.attention_out.forward(&attended)?)?;
            let gate_up = layer.gate_up.forward(&layer.feed_forward_norm.forward(&hidden)?)?;
            hidden = add(&hidden, &layer.down.forward(&swiglu(&gate_up, &self.runtime)?)?)?;
        }
        self.final_norm.forward(&hidden).map(Some)
    }

    fn head(&self) -> &Linear {
        self.head.as_ref().unwrap_or(&self.embeddings)
    }
}

/// Finds each part of the network under its name in the hub's layout.
struct Loader<'a> {
    weights: Weights,
    config: &'a Config,
    runtime: &'a Runtime,
}

impl Loader<'_> {
    fn layer(&self, index: usize) -> anyhow::Result<Layer> {
        let Config { hidden, intermediate, head_size, heads, kv_heads, biases, .. } = *self.config;
        let (queries, keys) = (heads * head_size, kv_heads * head_size);
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let attention = |part: &str| name(&format!("self_attn.{part}_proj"));
        let mlp = |part: &str| name(&format!("mlp.{part}_proj"));
        let query_key_value = [(attention("q"), queries), (attention("k"), keys), (attention("v"), keys)];
        Ok(Layer {
            attention_norm: self.norm(&name("input_layernorm"))?,
            query_key_value: self.linear(&query_key_value, hidden, biases.query_key_value)?,
            attention_out: self.linear(&[(attention("o"), hidden)], queries, biases.attention_out)?,
            feed_forward_norm: self.norm(&name("post_attention_layernorm"))?,
            gate_up: self.linear(&[(mlp("gate"), intermediate), (mlp("up"), intermediate)], hidden, biases.mlp)?,
            down: self.linear(&[(mlp("down"), hidden)], intermediate, biases.mlp)?,
        })
    }

    /// Joins projections of the same input, each given with its width, into one product.
    fn linear(&self, parts: &[(impl AsRef<str>, usize)], inputs: usize, bias: bool) -> anyhow::Result<Linear> {
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for (name, outputs) in parts {
            matrices.push(self.weights.tensor(&format!("{}.weight", name.as_ref()), &[*outputs, inputs])?);
            if bias {
                biases.push(self.weights.tensor(&format!("{}.bias", name.as_ref()), &[*outputs])?);
            }
        }
        let bias = bias.then(|| Tensor::cat(&biases, 0)).transpose()?;
        Ok(Linear::new(Tensor::cat(&matrices, 0)?, bias, self.runtime)?)
    }

    fn norm(&self, name: &str) -> anyhow::Result<RmsNorm> {
        let weight = self.weights.tensor(&format!("{name}.weight"), &[self.config.hidden])?;
        Ok(RmsNorm::new(weight, self.config.norm_epsilon, self.runtime)?)
    }
}
