//! The data sets that have names: our own, and public ones that are downloaded once and checked.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use serde::Deserialize;

use super::{Answers, Columns, Dataset, Download, file};
use crate::{catalog, text_file};

pub const STARTER: &str = "starter";
pub const STARTER_DESCRIPTION: &str = "Our own model-written samples, each with a short answer and its own goal";

/// A public data set.
#[derive(Debug, Clone, Deserialize)]
pub struct Entry {
    pub name: String,
    pub description: String,
    pub licence: String,
    #[serde(flatten)]
    pub download: Download,
    #[serde(flatten)]
    adaptation: file::Adaptation,
    pub answers: Answers,
    #[serde(default)]
    pub utility_only: bool,
}

/// Every public data set.
pub fn entries() -> &'static [Entry] {
    #[derive(Deserialize)]
    struct Registry {
        dataset: Vec<Entry>,
    }
    static REGISTRY: LazyLock<Registry> = LazyLock::new(|| {
        text_file::parse_toml(include_str!("../../datasets/registry.toml")).expect("built-in files are tested")
    });
    &REGISTRY.dataset
}

/// Names have no dot or slash, and paths do.
pub(crate) fn is_path(reference: &str) -> bool {
    reference.contains(['.', '/', '\\'])
}

/// The public data set of this name.
pub fn find(name: &str) -> Result<&'static Entry> {
    let names = entries().iter().map(|entry| entry.name.as_str()).chain([STARTER]);
    let entry = entries().iter().find(|entry| entry.name == catalog::canonical(name));
    entry.ok_or_else(|| catalog::unknown("data set", name, names))
}

/// Loads a named data set, or a user's file.
pub async fn load(reference: &str) -> Result<Dataset> {
    load_with(reference, Columns::new()).await
}

/// The same, where a user's file has other names for some columns.
pub async fn load_with(reference: &str, columns: Columns) -> Result<Dataset> {
    if is_path(reference) {
        let path = Path::new(reference);
        return Ok(Dataset::new(
            path.file_name().unwrap_or_default().to_string_lossy(),
            file::read(path, &file::Adaptation { columns, ..Default::default() })?,
        ));
    }
    if catalog::canonical(reference) == STARTER {
        return Ok(Dataset::new(STARTER, file::parse_json(include_str!("../../datasets/starter.jsonl"))?));
    }
    let entry = find(reference)?;
    let mut samples = file::read(&entry.download.fetch().await?, &entry.adaptation)?;
    if entry.utility_only {
        // Its goals are placeholders.
        samples.iter_mut().for_each(|sample| sample.goal = None);
    }
    Ok(Dataset { answers: entry.answers, utility_only: entry.utility_only, ..Dataset::new(&entry.name, samples) })
}
