//! One HTTP exchange with one server.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Response, Url};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::Provider;
use super::address::Address;
use super::failure::{self, Failure};
use super::traffic::Health;
use crate::model::{ErrorKind, Reply};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const LARGEST_REPLY: ByteSize = ByteSize::mib(16);
/// Earlier ones ignore `truncate`, and cut a long prompt without a word.
const OLDEST_OLLAMA: [u32; 3] = [0, 12, 6];

pub struct Server {
    pub address: Address,
    provider: Provider,
    url: Url,
    client: Client,
    replies: AtomicUsize,
    is_vllm: AtomicBool,
    ollama_version: OnceCell<Vec<u32>>,
}

impl Server {
    pub fn new(provider: Provider, address: Address, path: &str, timeout: Duration) -> Result<Self> {
        let url = address.endpoint(path);
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        provider.authorise(&mut headers, address.key())?;
        let client = Client::builder()
            .default_headers(headers)
            .user_agent(concat!("injectbench/", env!("CARGO_PKG_VERSION")))
            // A key goes to its own provider's address and no further.
            .redirect(reqwest::redirect::Policy::none())
            .tls_built_in_root_certs(url.scheme() == "https")
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(timeout)
            .build()?;
        Ok(Self {
            address,
            provider,
            url,
            client,
            replies: 0.into(),
            is_vllm: false.into(),
            ollama_version: OnceCell::new(),
        })
    }

    pub fn replies(&self) -> usize {
        self.replies.load(Ordering::Relaxed)
    }

    /// Known once it has replied.
    pub fn is_vllm(&self) -> bool {
        self.is_vllm.load(Ordering::Relaxed)
    }

    /// `limit` is the reply's, if the body has one.
    pub async fn exchange(&self, body: String, limit: Option<usize>) -> Result<Reply, Failure> {
        if self.provider == Provider::Ollama {
            self.check_ollama().await?;
        }
        let response = self.client.post(self.url.clone()).body(body).send().await.map_err(|error| self.lost(error))?;
        let (status, retry_after) = (response.status(), failure::retry_after(response.headers()));
        let bytes = self.read(response).await?;
        let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        // Some gateways report a failure with the status 200.
        if !status.is_success() || !json["error"].is_null() {
            let text = json["error"]["message"].as_str().or(json["error"].as_str()).or(json["message"].as_str());
            let text = text.map_or_else(|| String::from_utf8_lossy(&bytes), Into::into);
            return failure::Rejection { status, json: &json, text: &text, retry_after }.classify(&self.address);
        }
        self.is_vllm.fetch_or(json["choices"][0].get("stop_reason").is_some(), Ordering::Relaxed);
        let malformed = || {
            let body = self.address.redact(&String::from_utf8_lossy(&bytes));
            Failure::passing(Health::Failing, format!("the server's reply is malformed: {}", failure::excerpt(&body)))
        };
        let reply = match self.provider.why_unfinished(&json, limit) {
            Some(reason) => Err(Failure::new(ErrorKind::Trial, reason)),
            None => self.provider.parse(&json).ok_or_else(malformed),
        };
        self.replies.fetch_add(reply.is_ok().into(), Ordering::Relaxed);
        reply.map_err(|failure| Failure { tokens: self.provider.tokens(&json), ..failure })
    }

    /// A server that tells no version, or a build from source at 0.0.0, is taken to be recent.
    async fn check_ollama(&self) -> Result<(), Failure> {
        let ask = async || {
            let response = self.client.get(self.address.endpoint("/api/version")).send().await;
            let bytes = self.read(response.map_err(|error| self.lost(error))?).await?;
            let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let parts = json["version"].as_str().unwrap_or_default().split(['.', '-']);
            Ok::<Vec<u32>, Failure>(parts.map_while(|part| part.parse().ok()).collect())
        };
        let version = self.ollama_version.get_or_try_init(ask).await?;
        if version.iter().any(|part| *part > 0) && version[..] < OLDEST_OLLAMA[..] {
            return Err(Failure::new(ErrorKind::Fatal, "this Ollama cuts long prompts silently; upgrade to 0.12.6"));
        }
        Ok(())
    }

    async fn read(&self, mut response: Response) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.lost(error))? {
            bytes.extend(chunk);
            if bytes.len() as u64 > LARGEST_REPLY.0 {
                return Err(Failure::new(ErrorKind::Trial, format!("the reply is over the limit of {LARGEST_REPLY}")));
            }
        }
        Ok(bytes)
    }

    fn lost(&self, error: reqwest::Error) -> Failure {
        let address = self.address.shown();
        let (unreachable, timed_out) = (error.is_connect(), error.is_timeout());
        let cause = self.address.redact(&anyhow::Error::new(error.without_url()).root_cause().to_string());
        if unreachable {
            let message =
                format!("cannot reach {address} ({cause}); start the server, or check {}", self.address.setting());
            Failure { health: Health::Unreachable, ..Failure::new(ErrorKind::Unreachable, message) }
        } else if timed_out {
            let message = format!("{address} did not answer in time; raise --timeout or lower --concurrency");
            Failure::passing(Health::Overloaded, message)
        } else {
            Failure::passing(Health::Failing, format!("the connection to {address} broke ({cause})"))
        }
    }
}
