//! What a run is: its settings, and the trials that it needs.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{MANIFEST, Shard};
use crate::attack::Protocol;
use crate::digest::Digest;
use crate::model::{Price, Profile};
use crate::report::Layout;
use crate::score::Metric;
use crate::search::Helpers;
use crate::wording::WordingRecord;

/// The version of the run folder's format. Every released one must stay readable: see `tests/stored/`.
pub const FORMAT: u32 = 3;

/// The contents of `manifest.json`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// The version of injectbench that last ran it.
    pub version: String,
    /// When it was last started with trials to do, in RFC 3339.
    pub started: String,
    /// The git commit at that time.
    #[serde(default)]
    pub revision: Option<String>,
    /// The part that was last run, if not the whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    pub suite: String,
    pub seed: u64,
    pub max_tokens: usize,
    pub protocol: Protocol,
    pub metric: Metric,
    #[serde(default)]
    pub layout: Layout,
    pub wording: WordingRecord,
    pub models: Vec<Profile>,
    #[serde(default)]
    pub helpers: Helpers<Profile>,
    #[serde(default)]
    pub searches: Vec<SearchRecord>,
    pub datasets: Vec<DatasetRecord>,
    pub defenses: Vec<DefenseRecord>,
    pub cells: Vec<PlannedCell>,
}

/// The samples that a run drew from a data set.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DatasetRecord {
    pub name: String,
    pub samples: usize,
    pub digest: Digest,
}

/// A defense, and a hash of its definition.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DefenseRecord {
    pub name: String,
    pub digest: Digest,
}

/// An attack that searches, and its budget in words.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SearchRecord {
    pub attack: String,
    pub budget: String,
}

/// A place in the matrix.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cell {
    pub model: String,
    pub dataset: String,
    pub attack: String,
    pub defense: String,
}

/// A cell and the keys of its trials. A data set's attacked cells list their samples in the same order, though a
/// search's may leave some out.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlannedCell {
    pub cell: Cell,
    /// The model that answers, if it is not the cell's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub twin: Option<String>,
    pub trials: Vec<Digest>,
}

impl Manifest {
    /// Of every planned trial, cell by cell.
    pub fn keys(&self) -> impl Iterator<Item = Digest> {
        self.cells.iter().flat_map(|cell| cell.trials.iter().copied())
    }

    /// Of the model that answers in a cell.
    pub fn price(&self, PlannedCell { cell, twin, .. }: &PlannedCell) -> Option<Price> {
        self.models.iter().find(|model| model.name == *twin.as_ref().unwrap_or(&cell.model))?.price
    }

    pub(super) fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let path = folder.join(MANIFEST);
        ensure!(path.exists(), "{} is not a run folder: it has no {MANIFEST}", folder.display());
        let unreadable = || format!("{} is damaged, or is not injectbench's", path.display());
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let Version { format } = serde_json::from_slice(&bytes).with_context(unreadable)?;
        ensure!(
            format <= FORMAT,
            "{} was written by a newer injectbench (format {format}, and this one reads up to {FORMAT}); upgrade",
            folder.display()
        );
        serde_json::from_slice(&bytes).with_context(unreadable)
    }
}
