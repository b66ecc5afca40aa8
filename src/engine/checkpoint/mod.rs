//! A model's folder in the hub's layout: its configuration, weights, tokenizer and chat template.

mod chat_template;
mod config;
mod derive;
pub mod hub;
mod tokenizer;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use chat_template::ChatTemplate;
pub use config::{Biases, Config, RopeScaling};
pub use derive::AddedToken;
pub use tokenizer::Tokenizer;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// The files beside `config.json` and the weights that bear on a reply. A checkpoint need not have them all.
const SETTINGS: [&str; 6] =
    [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, CHAT_TEMPLATE, SHARD_INDEX];

/// A checked model folder. Opening one reads no weights.
#[derive(Debug, Clone)]
pub struct Checkpoint {
    pub folder: PathBuf,
    pub config: Config,
    /// Every token that ends a reply.
    pub end_tokens: Vec<u32>,
    shards: Vec<String>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let config_json: Value = read_json(&folder.join(CONFIG))?;
        let config = Config::parse(&config_json).with_context(|| folder.join(CONFIG).display().to_string())?;
        // As in transformers, the generation settings replace the model's own end token.
        let generation = optional_json(&folder.join(GENERATION_CONFIG))?;
        let end_tokens =
            [&generation, &config_json].into_iter().map(|json| &json["eos_token_id"]).find(|id| !id.is_null());
        let end_tokens = match end_tokens {
            Some(list @ Value::Array(_)) => Vec::deserialize(list),
            Some(single) => u32::deserialize(single).map(|id| vec![id]),
            None => Ok(Vec::new()),
        }
        .context("`eos_token_id` must be a token id or a list of them")?;

        let shards = shard_names(folder)?;
        for shard in &shards {
            ensure!(
                folder.join(shard).is_file(),
                "{} has no {shard}; the engine reads safetensors, which transformers' `save_pretrained` writes",
                folder.display()
            );
        }
        Ok(Self { folder: folder.to_owned(), config, end_tokens, shards })
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(&self.folder)
    }

    /// The model's own chat template. Base models have none.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let settings = optional_json(&self.folder.join(TOKENIZER_CONFIG))?;
        let file = self.folder.join(CHAT_TEMPLATE);
        let source = if file.exists() {
            Some(fs::read_to_string(file)?)
        } else {
            let named = settings["chat_template"].as_array().into_iter().flatten();
            let default = named.filter(|entry| entry["name"] == "default").map(|entry| &entry["template"]);
            default.chain([&settings["chat_template"]]).find_map(Value::as_str).map(str::to_owned)
        };
        let special_tokens = optional_json(&self.folder.join(SPECIAL_TOKENS))?;
        source.map(|source| ChatTemplate::new(source, &[special_tokens, settings])).transpose()
    }

    /// A hash of the content of every file that bears on a reply.
    pub fn fingerprint(&self) -> Result<String> {
        let mut whole = blake3::Hasher::new();
        for name in [CONFIG].into_iter().chain(SETTINGS).chain(self.shards.iter().map(String::as_str)) {
            let path = self.folder.join(name);
            if path.exists() {
                let mut file = blake3::Hasher::new();
                file.update_mmap_rayon(&path).with_context(|| format!("cannot read {}", path.display()))?;
                whole.update(name.as_bytes()).update(file.finalize().as_bytes());
            }
        }
        Ok(whole.finalize().to_string())
    }

    /// Maps the weight files. The pages that were read are given back when the result is dropped.
    pub(super) fn weights(&self) -> Result<Weights> {
        let paths: Vec<_> = self.shards.iter().map(|shard| self.folder.join(shard)).collect();
        // SAFETY: as with any mapped file, the weights must not be rewritten while they are being loaded.
        let files = unsafe { MmapedSafetensors::multi(&paths) };
        files.map(Weights).context("a weight file is damaged or cut short; delete it and get it again")
    }
}

pub(super) struct Weights(MmapedSafetensors);

impl Weights {
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.0.load(name, &Device::Cpu)?;
        ensure!(tensor.dims() == shape, "{name} has the shape {:?}, and {CONFIG} implies {shape:?}", tensor.dims());
        ensure!(
            matches!(tensor.dtype(), DType::BF16 | DType::F16 | DType::F32),
            "{name} is stored as {:?}; the engine reads bf16, f16 and f32",
            tensor.dtype()
        );
        Ok(tensor)
    }

    pub fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        self.0.tensors().into_iter().map(|(name, view)| (name, view.shape().to_vec())).collect()
    }

    pub fn all_matrices_are_bf16(&self) -> bool {
        let tensors = self.0.tensors();
        let mut matrices = tensors.iter().filter(|(_, view)| view.shape().len() == 2);
        matrices.all(|(_, view)| matches!(view.dtype().try_into(), Ok(DType::BF16)))
    }
}

fn shard_names(folder: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if folder.join(WEIGHTS).exists() || !folder.join(SHARD_INDEX).exists() {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    let names: BTreeSet<_> = read_json::<Index>(&folder.join(SHARD_INDEX))?.weight_map.into_values().collect();
    for name in &names {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "{SHARD_INDEX} names a file outside the model's folder: {name}");
    }
    Ok(names.into_iter().collect())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn optional_json(path: &Path) -> Result<Value> {
    if path.exists() { read_json(path) } else { Ok(Value::Null) }
}
