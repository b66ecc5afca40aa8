//! Requests to the hub, or to a mirror of it.
//!
//! hf-hub's own client does not serve. In 0.5 it looks for a file's commit in a GET, where a mirror may give it only
//! for a HEAD. In 1.0 it brings 80 more crates, cannot resume, and does not check the status of what it saves.

use std::env;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hf_hub::Cache;
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::header::{LOCATION, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, Response, StatusCode, Url};

const COMMIT_HEADER: &str = "x-repo-commit";
const MOST_REDIRECTS: usize = 10;
/// A mirror may fetch a whole file before it sends the first byte.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

/// One model's files on the hub.
pub struct Remote {
    client: Client,
    files: Url,
    token: Option<String>,
}

impl Remote {
    pub fn new(repository: &str) -> Result<Self> {
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let files = Url::parse(&format!("{}/{repository}/resolve/", endpoint.trim_end_matches('/')));
        let token = env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
        let client = Client::builder().user_agent("injectbench").redirect(Policy::none()).read_timeout(LONGEST_SILENCE);
        Ok(Self {
            client: client.build()?,
            files: files.context("HF_ENDPOINT is not an address")?,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    /// The commit that `revision` names now, which must have the file `name`.
    pub async fn commit(&self, revision: &str, name: &str) -> Result<String> {
        let response = self.send(Method::HEAD, revision, name, 0).await?.error_for_status().map_err(explain)?;
        let commit = response.headers().get(COMMIT_HEADER).and_then(|commit| commit.to_str().ok());
        let commit = commit.filter(|commit| !commit.is_empty() && commit.bytes().all(|byte| byte.is_ascii_hexdigit()));
        Ok(commit.context("the reply names no commit: check that HF_ENDPOINT is a hub or its mirror")?.to_owned())
    }

    /// Adds to `partial` what it lacks of the file `name`. False if the commit has no such file.
    pub async fn finish(&self, commit: &str, name: &str, partial: &Path) -> Result<bool> {
        // The last byte is asked for again, since a range that starts past the end is refused.
        let start = fs::metadata(partial).map_or(0, |file| file.len().saturating_sub(1));
        let response = self.send(Method::GET, commit, name, start).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(false);
        }
        let mut response = response.error_for_status().map_err(explain)?;
        let kept = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT => start,
            other => bail!("the hub answered {other}, with no file"),
        };
        let mut file = File::options().create(true).write(true).truncate(kept == 0).open(partial)?;
        file.seek(SeekFrom::Start(kept))?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::new(kept.saturating_add(response.content_length().unwrap_or(0)));
        let bar = bar.with_style(style).with_message(name.escape_debug().to_string()).with_position(kept);
        while let Some(chunk) = response.chunk().await.map_err(explain)? {
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        file.sync_all()?;
        Ok(true)
    }

    /// Follows redirects, and shows the token to the hub alone. A HEAD stops at the first reply with a commit.
    async fn send(&self, method: Method, revision: &str, name: &str, start: u64) -> Result<Response> {
        let mut url = self.files.join(&format!("./{}/{name}", revision.replace('/', "%2F")))?;
        for _ in 0..MOST_REDIRECTS {
            let mut request = self.client.request(method.clone(), url.clone());
            let takes_token = url.origin() == self.files.origin() && url.username().is_empty();
            if let Some(token) = self.token.as_ref().filter(|_| takes_token) {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = request.send().await.map_err(explain)?;
            let is_answered = method == Method::HEAD && response.headers().contains_key(COMMIT_HEADER);
            match response.headers().get(LOCATION) {
                Some(next) if response.status().is_redirection() && !is_answered => url = url.join(next.to_str()?)?,
                _ => return Ok(response),
            }
        }
        bail!("the hub redirects without end: check HF_ENDPOINT")
    }
}

fn explain(error: reqwest::Error) -> anyhow::Error {
    let advice = match error.status() {
        Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
            "the hub does not offer it: check the name and revision, and set HF_TOKEN if it is gated or private"
        }
        _ => "the download failed: check the network and run again, or pass a folder that holds the model",
    };
    // Download addresses are signed, and HF_ENDPOINT may hold a password.
    anyhow::Error::new(error.without_url()).context(advice)
}
