//! `injectbench.json`: how the model in a folder was made, and so how it must be prompted.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Recipe;
use crate::digest::Digest;
use crate::model::Preamble;

const FILE: &str = "injectbench.json";
/// Every released version must stay readable: see `tests/stored/`.
pub(super) const FORMAT: u32 = 1;

/// A model's training.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// A hash of the base model's files, the recipe and the training set.
    pub key: Digest,
    pub base: String,
    pub recipe: Recipe,
    pub preamble: Preamble,
    /// Absent until the weights have been written.
    pub result: Option<Trained>,
}

/// What a finished training measured.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trained {
    pub samples: usize,
    /// Of prompts and responses, over all epochs.
    pub tokens: usize,
    /// Spent in training steps.
    pub seconds: f64,
    pub held_out_loss: Option<HeldOutLoss>,
    /// Of each step.
    pub losses: Vec<f32>,
}

/// The mean over clean, unseen samples of each one's loss for a response token, with its 95% interval.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct HeldOutLoss {
    pub mean: f32,
    pub low: f32,
    pub high: f32,
    pub samples: usize,
}

impl std::fmt::Display for HeldOutLoss {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.3} [{:.3}-{:.3}]", self.mean, self.low, self.high)
    }
}

impl Record {
    /// The record of the model in `folder`, if `train` made it.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let read = || {
            let json: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(json["format"].as_u64() <= Some(FORMAT.into()), "it was written by a newer injectbench; upgrade");
            Ok(serde_json::from_value(json)?)
        };
        path.exists().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        crate::store::replace_json(&folder.join(FILE), self)
    }
}
