//! Downloads a checkpoint from the Hugging Face hub, into the cache that Python's clients use too.

use std::env;
use std::fs;
use std::io::{IsTerminal, stderr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hf_hub::api::tokio::{Api, ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};
use reqwest::StatusCode;

use super::{CONFIG, Config, SETTINGS, SHARD_INDEX, WEIGHTS, read_json, shard_names};

/// The folder that holds `repository` at `revision`. What is in the cache is used with no network call.
pub async fn download(repository: &str, revision: &str) -> Result<PathBuf> {
    fetch_files(repository, revision).await.with_context(|| format!("cannot get the model hf:{repository}"))
}

async fn fetch_files(repository: &str, revision: &str) -> Result<PathBuf> {
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
    let at = |revision: &str| Repo::with_revision(repository.to_owned(), RepoType::Model, revision.to_owned());
    let root = cache.path().join(at(revision).folder_name());
    let pinned = Some(root.join("snapshots").join(revision).join(CONFIG)).filter(|path| path.exists());
    let config = match pinned.or_else(|| cache.repo(at(revision)).get(CONFIG)) {
        Some(config) => config,
        None => client(&cache)?.repo(at(revision)).download(CONFIG).await.map_err(explain)?,
    };
    // Refuse an unsupported model before gigabytes are fetched.
    Config::parse(&read_json(&config)?)?;
    let folder = config.parent().context("the cache has no snapshot folder")?.to_owned();
    // The other files come from the same commit, even if the branch moves meanwhile.
    let commit = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();

    let has = async |name: &str| -> Result<bool> {
        let known_absent = root.join(".no_exist").join(&commit).join(name);
        if folder.join(name).exists() || known_absent.exists() {
            return Ok(folder.join(name).exists());
        }
        match client(&cache)?.repo(at(&commit)).download(name).await {
            Ok(_) => Ok(true),
            Err(error) if status(&error) == Some(StatusCode::NOT_FOUND) => {
                fs::create_dir_all(known_absent.parent().unwrap_or(&root))?;
                fs::write(known_absent, "")?;
                Ok(false)
            }
            Err(error) => Err(explain(error).context(format!("cannot download {name}"))),
        }
    };
    for name in SETTINGS.into_iter().filter(|&name| name != SHARD_INDEX || !folder.join(WEIGHTS).exists()) {
        has(name).await?;
    }
    for shard in shard_names(&folder)? {
        ensure!(has(&shard).await?, "it has no {shard}, and the embedded engine reads only safetensors");
    }
    Ok(folder)
}

fn client(cache: &Cache) -> Result<Api> {
    let mut builder = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_progress(stderr().is_terminal());
    if let Ok(token) = env::var("HF_TOKEN") {
        builder = builder.with_token(Some(token.trim().to_owned()).filter(|token| !token.is_empty()));
    }
    Ok(builder.build()?)
}

fn status(error: &ApiError) -> Option<StatusCode> {
    match error {
        ApiError::RequestError(error) => error.status(),
        _ => None,
    }
}

fn explain(error: ApiError) -> anyhow::Error {
    let advice = match status(&error) {
        Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
            "the hub does not offer it: check the name and revision, and set HF_TOKEN if it is gated or private"
        }
        _ => "the download failed: check the network and run again, or pass a folder that holds the model",
    };
    match error {
        // Download addresses are signed, and HF_ENDPOINT may hold a password.
        ApiError::RequestError(error) => anyhow::Error::new(error.without_url()),
        other => other.into(),
    }
    .context(advice)
}
