//! Public files that are downloaded once, and checked on every use.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

const FOLDER_VARIABLE: &str = "INJECTBENCH_DATA";

/// A file at a fixed address, with fixed contents.
#[derive(Debug, Clone, Deserialize)]
pub struct Download {
    /// Its path under the data folder.
    pub file: PathBuf,
    pub url: String,
    pub sha256: String,
}

impl Download {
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
                "cannot download {}; to work offline, save it as {} in a folder and set {FOLDER_VARIABLE} to that folder",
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
        ensure!(actual == self.sha256, "its SHA-256 checksum is {actual}, and should be {}", self.sha256);
        Ok(())
    }
}
