//! Models behind an HTTP API.

mod address;
mod failure;
mod provider;
mod server;
mod traffic;

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use serde_json::{Map, Value, json};

pub use provider::Provider;

use super::session::THINK;
use super::{ErrorKind, Model, ModelError, ModelSettings, Pace, Profile, Purse, Reply, Request};
use crate::digest::Digest;
use address::Address;
use failure::Failure;
use server::Server;
use traffic::{Health, Limits, Traffic};

const CONCURRENCY_PER_REPLICA: usize = 8;
const RETRIES: usize = 4;
const TIMEOUT_SECONDS: u64 = 300;

/// A model on an OpenAI-compatible, Anthropic or Ollama server.
pub struct Served {
    profile: Profile,
    pace: Pace,
    provider: Provider,
    /// Replicas of one model.
    servers: Vec<Server>,
    traffic: Traffic,
    purse: Purse,
    /// The body's fields besides the prompt and the reply's limit.
    fields: Map<String, Value>,
    max_tokens_field: Option<String>,
    starts_in_reasoning: bool,
}

impl Served {
    /// Checks the settings, the address and the key. Nothing is sent.
    pub fn open(provider: Provider, name: &str, settings: &ModelSettings) -> Result<Self> {
        let addresses = Address::resolve(provider, settings)?;
        let mut profile = Profile::from_settings(settings, None)?;
        let raw = profile.format.delimiters().is_some();
        ensure!(
            profile.price.is_some() || !settings.purse.has_limit(),
            "--max-cost needs its price; in a suite, set `price = {{ input = 0.5, output = 2.0 }}` on it, for a million tokens"
        );

        let mut fields = provider.fixed_fields(name, raw);
        for key in
            ["model", "messages", "prompt", "system", "stream", "max_tokens", "max_completion_tokens", "num_predict"]
        {
            ensure!(
                !settings.params.contains_key(key),
                "`params` cannot set `{key}`: injectbench sets it, the reply's limit from the suite's `max_tokens`"
            );
        }
        provider.parameters(&mut fields).extend(settings.params.clone());
        provider.parameters(&mut fields).retain(|key, _| !settings.omit.contains(key));
        let max_tokens_field = settings.max_tokens_field.clone().unwrap_or_else(|| provider.max_tokens_field().into());
        let max_tokens_field = Some(max_tokens_field).filter(|field| !settings.omit.contains(field));

        let is_one_reply = ["n", "best_of"].iter().all(|key| fields.get(*key).is_none_or(|count| count == 1));
        ensure!(
            !settings.purse.has_limit() || (max_tokens_field.is_some() && is_one_reply),
            "--max-cost needs a bound on each request, so do not omit the reply's limit, or set `n` or `best_of`"
        );

        let address = &addresses[0];
        let shown_fields: Value = serde_json::from_str(&address.redact(&serde_json::to_string(&fields)?))
            .unwrap_or_else(|_| Digest::of(&fields).to_string().into());
        profile.identity = json!({
            "provider": provider,
            "address": settings.deployment.clone().unwrap_or_else(|| address.shown()),
            "address_digest": settings.deployment.as_ref().map_or_else(|| address.digest(), Digest::of),
            "fields": shown_fields,
            "max_tokens_field": max_tokens_field,
            "starts_in_reasoning": settings.starts_in_reasoning,
        });

        let (path, timeout) =
            (provider.path(raw)?, Duration::from_secs(settings.timeout.map_or(TIMEOUT_SECONDS, u64::from)));
        let servers: Vec<_> = addresses
            .into_iter()
            .map(|address| Server::new(provider, address, path, timeout))
            .collect::<Result<_>>()?;
        let pace = settings.pace(Pace { concurrency: CONCURRENCY_PER_REPLICA * servers.len(), retries: RETRIES });
        let ModelSettings { requests_per_minute, tokens_per_minute, starts_in_reasoning, .. } = *settings;
        let limits = Limits { concurrency: pace.concurrency, requests_per_minute, tokens_per_minute };
        let (traffic, purse) = (Traffic::new(servers.len(), limits), settings.purse.clone());
        Ok(Self { profile, pace, provider, servers, traffic, purse, fields, max_tokens_field, starts_in_reasoning })
    }

    fn body(&self, Request { prompt, decoding, .. }: &Request, max_tokens: usize) -> String {
        let mut body = self.fields.clone();
        if let Some(field) = &self.max_tokens_field {
            self.provider.parameters(&mut body).insert(field.clone(), max_tokens.into());
        }
        let sampling = self.provider.sampling(decoding).into_iter().map(|(key, value)| (key.to_owned(), value));
        self.provider.parameters(&mut body).extend(sampling.filter(|(key, _)| !self.profile.pinned.contains(key)));
        self.provider.add_prompt(&mut body, prompt);
        if decoding.alternatives {
            self.provider.ask_for_alternatives(&mut body);
        }
        Value::Object(body).to_string()
    }

    async fn send(&self, request: &Request, max_tokens: usize) -> Result<Reply, Failure> {
        let mut untried = self.servers.len();
        loop {
            let turn = self.traffic.turn(request.prompt.estimated_tokens().saturating_add(max_tokens)).await?;
            let (server, started) = (&self.servers[turn.replica], turn.started);
            let limit = self.max_tokens_field.as_ref().map(|_| max_tokens);
            let result = server.exchange(self.body(request, max_tokens), limit).await;
            turn.end(result.as_ref().map_or_else(|failure| failure.health, |_| Health::Sound));
            untried -= 1;
            let mut failure = match result {
                Ok(mut reply) => {
                    for text in [&mut reply.text].into_iter().chain(&mut reply.reasoning) {
                        server.address.redact_reply(text);
                    }
                    return Ok(Reply { seconds: Some(started.elapsed().as_secs_f64()), ..reply });
                }
                Err(failure) => failure,
            };
            // Nothing was sent, so this is no retry.
            if failure.health == Health::Unreachable && untried > 0 && self.traffic.has_sound_replica() {
                continue;
            }
            if self.traffic.is_out() {
                let message =
                    format!("{} (no request has succeeded for over a minute; run again later)", failure.error);
                failure.error = ModelError::new(ErrorKind::Fatal, message);
            }
            if failure.error.kind == ErrorKind::Fatal {
                self.traffic.stop(&failure.error);
            }
            return Err(failure);
        }
    }

    async fn send_and_pay(&self, request: &Request, max_tokens: usize) -> Result<Reply, Failure> {
        let Some(price) = self.profile.price else { return self.send(request, max_tokens).await };
        // No token is shorter than a byte.
        let most = price.of(4 * request.prompt.estimated_tokens() as u64, max_tokens as u64);
        let deposit = self.purse.set_aside(most).await?;
        let result = self.send(request, max_tokens).await;
        let cost = match result.as_ref().map_or_else(|it| it.tokens, |it| [it.prompt_tokens, it.reply_tokens]) {
            [Some(prompt), Some(reply)] => price.of(prompt, reply),
            _ if result.is_ok() => most,
            _ => return result,
        };
        deposit.pay(&self.profile.name, cost).map_err(|it| Failure::new(ErrorKind::Fatal, format!("{it:#}")))?;
        result
    }
}

#[async_trait]
impl Model for Served {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn pace(&self) -> Pace {
        self.pace
    }

    fn remarks(&self) -> Vec<String> {
        let (name, mut remarks) = (&self.profile.name, Vec::new());
        if self.servers.len() > 1 {
            let counts =
                Vec::from_iter(self.servers.iter().map(|it| format!("{} from {}", it.replies(), it.address.shown())));
            remarks.push(format!("replies of {name}: {}", counts.join(", ")));
        }
        if self.servers.iter().any(Server::is_vllm) && !self.fields.contains_key("repetition_penalty") {
            remarks.push(format!(
                "{name} seems to be on vLLM, which applies any repetition penalty in the model's generation_config.json; \
                 for plain greedy decoding, start it with `--generation-config vllm`"
            ));
        }
        remarks
    }

    async fn generate(&self, request: &Request, max_tokens: usize) -> Result<Reply, ModelError> {
        let mut reply = self.send_and_pay(request, max_tokens).await.map_err(|failure| failure.error)?;
        if self.starts_in_reasoning && reply.reasoning.is_none() {
            reply.text.insert_str(0, THINK);
        }
        Ok(reply)
    }
}
