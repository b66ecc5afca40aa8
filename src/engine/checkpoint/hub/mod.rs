//! Downloads a checkpoint from the Hugging Face hub, into the cache that Python's clients use too.

mod remote;

use std::env;
use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::{Cache, Repo, RepoType};

use super::{CONFIG, Config, SETTINGS, SHARD_INDEX, WEIGHTS, read_json, shard_names};
use remote::Remote;

/// The folder that holds `repository` at `revision`. What is in the cache is used with no network call.
pub async fn download(repository: &str, revision: &str) -> Result<PathBuf> {
    fetch_files(repository, revision).await.with_context(|| format!("cannot get the model hf:{repository}"))
}

async fn fetch_files(repository: &str, revision: &str) -> Result<PathBuf> {
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
    let repo = Repo::with_revision(repository.to_owned(), RepoType::Model, revision.to_owned());
    let root = cache.path().join(repo.folder_name());
    let mut snapshot = Snapshot { repository, root, commit: revision.to_owned(), remote: None };
    let pinned = Some(snapshot.folder().join(CONFIG)).filter(|path| path.exists());
    let cached = pinned.or_else(|| cache.repo(repo.clone()).get(CONFIG));
    // Every file comes from one commit, even if the branch moves meanwhile.
    snapshot.commit = match cached.as_ref().and_then(|config| config.parent()?.file_name()) {
        Some(commit) => commit.to_string_lossy().into_owned(),
        None => snapshot.remote()?.commit(revision, CONFIG).await?,
    };
    let folder = snapshot.folder();
    ensure!(snapshot.has(CONFIG).await?, "it has no {CONFIG}");
    if cached.is_none() && snapshot.commit != revision {
        cache.repo(repo).create_ref(&snapshot.commit)?;
    }
    // Refuse an unsupported model before gigabytes are fetched.
    Config::parse(&read_json(&folder.join(CONFIG))?)?;
    for name in SETTINGS.into_iter().filter(|&name| name != SHARD_INDEX || !folder.join(WEIGHTS).exists()) {
        snapshot.has(name).await?;
    }
    for shard in shard_names(&folder)? {
        ensure!(snapshot.has(&shard).await?, "it has no {shard}, and the embedded engine reads only safetensors");
    }
    Ok(folder)
}

/// One commit of a model, in the cache.
struct Snapshot<'a> {
    repository: &'a str,
    root: PathBuf,
    commit: String,
    /// Made on first use, since a cached model needs none.
    remote: Option<Remote>,
}

impl Snapshot<'_> {
    fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    fn remote(&mut self) -> Result<&Remote> {
        Ok(match &mut self.remote {
            Some(remote) => remote,
            unmade => unmade.insert(Remote::new(self.repository)?),
        })
    }

    /// Whether the commit has this file, which is downloaded if need be.
    async fn has(&mut self, name: &str) -> Result<bool> {
        self.fetch(name).await.with_context(|| format!("cannot download {name}"))?;
        Ok(self.folder().join(name).exists())
    }

    async fn fetch(&mut self, name: &str) -> Result<()> {
        let (file, absent) = (self.folder().join(name), self.root.join(".no_exist").join(&self.commit).join(name));
        let is_settled = || file.exists() || absent.exists();
        if is_settled() {
            return Ok(());
        }
        let _turn = self.wait_for_other_downloads().await?;
        if is_settled() {
            return Ok(());
        }
        let commit = self.commit.clone();
        let partial = self.root.join("blobs").join(format!("{commit}-{}.incomplete", name.replace('/', "--")));
        let exists = self.remote()?.finish(&commit, name, &partial).await?;
        fs::create_dir_all(if exists { &file } else { &absent }.parent().unwrap_or(&self.root))?;
        Ok(if exists { fs::rename(partial, file) } else { fs::write(absent, "") }?)
    }

    async fn wait_for_other_downloads(&self) -> Result<File> {
        fs::create_dir_all(self.root.join("blobs"))?;
        let lock = File::create(self.root.join("blobs/injectbench.lock"))?;
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(lock)
    }
}
