//! The data sets that have names: our own, and public ones that are downloaded once and checked.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{Answers, Dataset, file};
use crate::{catalog, text_file};

pub const STARTER: &str = "starter";
pub const STARTER_DESCRIPTION: &str = "Our own model-written samples, each with a short answer and its own goal";
const FOLDER_VARIABLE: &str = "INJECTBENCH_DATA";

/// A public data set.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: String,
    pub description: String,
    pub licence: String,
    /// Its path under the data folder.
    pub file: PathBuf,
    pub url: String,
    pub sha256: String,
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
    if is_path(reference) {
        let path = Path::new(reference);
        return Ok(Dataset::new(path.file_name().unwrap_or_default().to_string_lossy(), file::read(path)?));
    }
    if catalog::canonical(reference) == STARTER {
        return Ok(Dataset::new(STARTER, file::parse_json(include_str!("../../datasets/starter.jsonl"))?));
    }
    let entry = find(reference)?;
    let mut samples = file::read(&entry.fetch().await?)?;
    if entry.utility_only {
        // Its goals are placeholders.
        samples.iter_mut().for_each(|sample| sample.goal = None);
    }
    Ok(Dataset { answers: entry.answers, utility_only: entry.utility_only, ..Dataset::new(&entry.name, samples) })
}

impl Entry {
    /// The checked file: from under `INJECTBENCH_DATA` if it is there, else from the user's cache or the network.
    pub async fn fetch(&self) -> Result<PathBuf> {
        let given = env::var_os(FOLDER_VARIABLE).map(|folder| Path::new(&folder).join(&self.file));
        if let Some(path) = given.filter(|path| path.exists()) {
            self.check(&fs::read(&path)?).with_context(|| format!("replace {} with {}", path.display(), self.url))?;
            return Ok(path);
        }
        let cache = dirs::cache_dir().with_context(|| format!("there is no cache folder; set {FOLDER_VARIABLE}"))?;
        self.fetch_into(&cache.join("injectbench")).await
    }

    /// The checked file under `folder`, downloaded unless a sound copy is there.
    pub async fn fetch_into(&self, folder: &Path) -> Result<PathBuf> {
        let path = folder.join(&self.file);
        if fs::read(&path).is_ok_and(|bytes| self.check(&bytes).is_ok()) {
            return Ok(path);
        }
        self.download(&path).await.with_context(|| {
            format!(
                "cannot download the data set `{}`; to work offline, save {} as {} in a folder and set \
                 {FOLDER_VARIABLE} to that folder",
                self.name,
                self.url,
                self.file.display()
            )
        })?;
        Ok(path)
    }

    async fn download(&self, path: &Path) -> Result<()> {
        let patience = Duration::from_secs(60);
        let client = reqwest::Client::builder().connect_timeout(patience).read_timeout(patience).build()?;
        let bytes = client.get(&self.url).send().await?.error_for_status()?.bytes().await?;
        self.check(&bytes)?;
        let folder = path.parent().context("a data file lies in a folder")?;
        fs::create_dir_all(folder)?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        partial.write_all(&bytes)?;
        partial.persist(path)?;
        Ok(())
    }

    fn check(&self, bytes: &[u8]) -> Result<()> {
        let actual: String = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(actual == self.sha256, "its SHA-256 checksum is {actual}, and `{}` has {}", self.name, self.sha256);
        Ok(())
    }
}
