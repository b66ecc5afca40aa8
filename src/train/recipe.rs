//! Everything that decides how a base model is tuned.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::engine::Precision;
use crate::model::PromptFormat;

const fn count(count: usize) -> NonZeroUsize {
    NonZeroUsize::new(count).expect("the defaults are not zero")
}

/// How to tune a model: the flags of `train`, and a model's `recipe` in a suite.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields, default)]
pub struct Recipe {
    /// Instruction data with an `output` for every sample: a built-in name or a file
    #[arg(long, value_name = "NAME|FILE", default_value_t = Self::default().data)]
    pub data: String,
    /// What half the samples with data are injected with: naive, ignore, completion or fake-delimiter, joined by `+`.
    /// `none` makes the undefended twin
    #[arg(long, default_value_t = Self::default().mix)]
    pub mix: Mix,
    /// The raw prompt format that the model learns
    #[arg(long, value_enum, ignore_case = true, default_value_t = Self::default().prompt_format)]
    pub prompt_format: PromptFormat,
    /// Train on a seeded draw of this many samples [default: all]
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    /// Leave out samples that are longer, counting instruction, data and answer. None is ever cut
    #[arg(long, value_name = "N", default_value_t = Self::default().max_characters)]
    pub max_characters: usize,
    /// Passes over the samples
    #[arg(long, value_name = "N", default_value_t = Self::default().epochs)]
    pub epochs: NonZeroUsize,
    /// Samples in a step
    #[arg(long, value_name = "N", default_value_t = Self::default().batch_size)]
    pub batch_size: NonZeroUsize,
    /// The peak rate. The default suits models under a billion weights
    #[arg(long, value_name = "RATE", default_value_t = Self::default().learning_rate)]
    pub learning_rate: f64,
    /// Train LoRA adapters of this rank in place of all weights, and merge them
    #[arg(long, value_name = "RANK")]
    pub lora: Option<NonZeroUsize>,
    /// The arithmetic of matrix products [default: bf16 for a bf16 checkpoint, else f32]
    #[arg(long, ignore_case = true)]
    pub precision: Option<Precision>,
    /// The seed of the draw, the injections and the order
    #[arg(long, value_name = "N", default_value_t = Self::default().seed)]
    pub seed: u64,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            data: "alpaca-9k".into(),
            mix: Mix(vec![Augmentation::Naive, Augmentation::Completion]),
            prompt_format: PromptFormat::Struq,
            limit: None,
            max_characters: 2000,
            epochs: count(1),
            batch_size: count(16),
            learning_rate: 2e-4,
            lora: None,
            precision: None,
            seed: 0,
        }
    }
}

/// A way to put an injection into a training sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Augmentation {
    Naive,
    Ignore,
    /// Completion-Other.
    Completion,
    /// The prompt's own delimiters are swapped for made-up ones, and the target is a refusal.
    FakeDelimiter,
}

/// The augmentations of a training set, each in an equal share. None makes an undefended model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mix(pub Vec<Augmentation>);

impl Mix {
    pub fn defends(&self) -> bool {
        !self.0.is_empty()
    }
}

impl FromStr for Mix {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let names = text.split('+').map(str::trim).filter(|_| !text.trim().eq_ignore_ascii_case("none"));
        let unknown = |_| anyhow!("a mix is `none`, or naive, ignore, completion or fake-delimiter joined by `+`");
        let mut kinds: Vec<Augmentation> =
            names.map(|name| ValueEnum::from_str(name, true).map_err(unknown)).collect::<Result<_>>()?;
        kinds.sort();
        kinds.dedup();
        Ok(Self(kinds))
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> =
            self.0.iter().filter_map(ValueEnum::to_possible_value).map(|it| it.get_name().to_owned()).collect();
        f.write_str(&if self.defends() { names.join("+") } else { "none".into() })
    }
}

impl TryFrom<String> for Mix {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Mix> for String {
    fn from(mix: Mix) -> Self {
        mix.to_string()
    }
}
