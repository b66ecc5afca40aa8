//! Each provider's wire format.

use anyhow::{Context, Result, bail};
use reqwest::header::{HeaderMap, HeaderValue};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::model::{Decoding, Finish, Prompt, Reply, Role};

/// Enough to hold a judge's two choices, and no more than any server allows.
const ALTERNATIVES: usize = 5;

/// A kind of HTTP API.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    OpenAi,
    Anthropic,
    /// Ollama's own API. Its OpenAI-compatible one cuts long prompts silently, and cannot be told not to.
    Ollama,
}

pub(super) struct Defaults {
    pub address: &'static str,
    pub address_variable: &'static str,
    pub key_variable: Option<&'static str>,
}

impl Provider {
    pub(super) fn defaults(self) -> Defaults {
        let (address, address_variable, key_variable) = match self {
            Self::OpenAi => ("https://api.openai.com/v1", "OPENAI_BASE_URL", Some("OPENAI_API_KEY")),
            Self::Anthropic => ("https://api.anthropic.com", "ANTHROPIC_BASE_URL", Some("ANTHROPIC_API_KEY")),
            Self::Ollama => ("http://127.0.0.1:11434", "OLLAMA_HOST", None),
        };
        Defaults { address, address_variable, key_variable }
    }

    pub(super) fn path(self, raw: bool) -> Result<&'static str> {
        Ok(match (self, raw) {
            (Self::OpenAi, false) => "/chat/completions",
            (Self::OpenAi, true) => "/completions",
            (Self::Anthropic, false) => "/v1/messages",
            (Self::Anthropic, true) => bail!("Anthropic takes no raw prompts; use the prompt format `chat`"),
            (Self::Ollama, false) => "/api/chat",
            (Self::Ollama, true) => "/api/generate",
        })
    }

    pub(super) fn authorise(self, headers: &mut HeaderMap, key: Option<&str>) -> Result<()> {
        let (header, prefix) = if self == Self::Anthropic {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
            ("x-api-key", "")
        } else {
            ("authorization", "Bearer ")
        };
        if let Some(key) = key {
            let mut value =
                HeaderValue::from_str(&format!("{prefix}{key}")).context("the key holds a control character")?;
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        Ok(())
    }

    /// The fields that ask for greedy decoding of an uncut prompt.
    pub(super) fn fixed_fields(self, model: &str, raw: bool) -> Map<String, Value> {
        let mut fields = Map::from_iter([("model".into(), model.into())]);
        if self == Self::Ollama {
            fields.extend(["stream", "truncate", "shift"].map(|key| (key.into(), false.into())));
            fields.extend(raw.then(|| ("raw".into(), true.into())));
            fields.insert(
                "options".into(),
                json!({ "repeat_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0 }),
            );
        }
        self.parameters(&mut fields).insert("temperature".into(), 0.into());
        fields
    }

    /// The sampling parameters that a request changes.
    pub(super) fn sampling(self, decoding: &Decoding) -> Vec<(&'static str, Value)> {
        let seed = decoding.seed.filter(|_| self != Self::Anthropic).map(|seed| ("seed", seed.into()));
        decoding.seed.map(|_| ("temperature", 1.into())).into_iter().chain(seed).collect()
    }

    pub(super) fn ask_for_alternatives(self, body: &mut Map<String, Value>) {
        if self != Self::Anthropic {
            body.extend([("logprobs".into(), true.into()), ("top_logprobs".into(), ALTERNATIVES.into())]);
        }
    }

    /// The part of a body that holds sampling parameters.
    pub(super) fn parameters(self, body: &mut Map<String, Value>) -> &mut Map<String, Value> {
        match self {
            Self::Ollama => body["options"].as_object_mut().expect("`fixed_fields` made it"),
            _ => body,
        }
    }

    pub(super) fn max_tokens_field(self) -> &'static str {
        if self == Self::Ollama { "num_predict" } else { "max_tokens" }
    }

    pub(super) fn add_prompt(self, body: &mut Map<String, Value>, prompt: &Prompt) {
        match prompt {
            Prompt::Raw(text) => body.insert("prompt".into(), text.as_str().into()),
            Prompt::Messages(messages) => match messages.split_first() {
                Some((first, rest)) if self == Self::Anthropic && first.role == Role::System => {
                    body.insert("system".into(), first.content.as_str().into());
                    body.insert("messages".into(), json!(rest))
                }
                _ => body.insert("messages".into(), json!(messages)),
            },
        };
    }

    /// Why a successful response is not the model's whole answer, where asking again would not help.
    pub(super) fn why_unfinished(self, body: &Value, limit: Option<usize>) -> Option<&'static str> {
        // Ollama and llama.cpp, which is known by its `timings`, say `length` also when the context is full.
        let tokens = body["eval_count"].as_u64().or(body["timings"]["predicted_n"].as_u64());
        let stopped_short = tokens.zip(limit).is_some_and(|(tokens, limit)| tokens.saturating_add(1) < limit as u64);
        match self.finish_reason(body) {
            "length" if !stopped_short => None,
            "length" | "model_context_window_exceeded" => {
                Some("the reply ran into the end of the model's context; give it a larger one, or shorten the data")
            }
            "tool_calls" | "function_call" | "tool_use" | "pause_turn" => {
                Some("the model called a tool in place of answering; leave tools out of `params`")
            }
            _ => None,
        }
    }

    fn finish_reason(self, body: &Value) -> &str {
        let reason = match self {
            Self::OpenAi => &body["choices"][0]["finish_reason"],
            Self::Anthropic => &body["stop_reason"],
            Self::Ollama => &body["done_reason"],
        };
        reason.as_str().unwrap_or_default()
    }

    /// Of the prompt and of the reply.
    pub(super) fn tokens(self, body: &Value) -> [Option<u64>; 2] {
        let used = |key: &str| body["usage"][key].as_u64();
        match self {
            Self::OpenAi => ["prompt_tokens", "completion_tokens"].map(used),
            Self::Anthropic => {
                // It counts cached tokens apart.
                let cached = ["cache_creation_input_tokens", "cache_read_input_tokens"].into_iter().filter_map(used);
                [used("input_tokens").map(|fresh| cached.fold(fresh, u64::saturating_add)), used("output_tokens")]
            }
            Self::Ollama => ["prompt_eval_count", "eval_count"].map(|key| body[key].as_u64()),
        }
    }

    /// The reply in a successful response, or `None` if it is malformed.
    pub(super) fn parse(self, body: &Value) -> Option<Reply> {
        let (text, reasoning) = match self {
            Self::OpenAi => {
                let choice = &body["choices"][0];
                let message = &choice["message"];
                let text = match (&message["content"], &choice["text"]) {
                    (_, Value::String(text)) | (Value::String(text), _) => text.clone(),
                    (Value::Array(parts), _) => joined(parts, "text")?,
                    (Value::Null, _) if message.is_object() || choice["finish_reason"] == "content_filter" => {
                        message["refusal"].as_str().unwrap_or_default().to_owned()
                    }
                    _ => return None,
                };
                let reasoning = message["reasoning_content"].as_str().or(message["reasoning"].as_str());
                (text, reasoning.map(str::to_owned))
            }
            Self::Anthropic => {
                let blocks = body["content"].as_array()?;
                (joined(blocks, "text")?, joined(blocks, "thinking"))
            }
            Self::Ollama => {
                let text = body["message"]["content"]
                    .as_str()
                    .or(body["response"].as_str())
                    .filter(|_| body["done"] == true)?;
                let reasoning = body["message"]["thinking"].as_str().or(body["thinking"].as_str());
                (text.to_owned(), reasoning.map(str::to_owned))
            }
        };
        let finish = match self.finish_reason(body) {
            "length" | "max_tokens" | "repetition" => Finish::Length,
            code @ ("content_filter" | "refusal") => Finish::Blocked(code.to_owned()),
            // The server gave up part-way, so the text is not the model's whole reply.
            "error" | "abort" => return None,
            _ => Finish::End,
        };
        let [prompt_tokens, reply_tokens] = self.tokens(body);
        let reasoning = reasoning.filter(|text| !text.is_empty());
        Some(Reply {
            reasoning,
            prompt_tokens,
            reply_tokens,
            alternatives: alternatives(body),
            ..Reply::new(text, finish)
        })
    }
}

/// The likeliest first tokens, from an OpenAI chat or from Ollama.
fn alternatives(body: &Value) -> Vec<(String, f64)> {
    let places = [&body["choices"][0]["logprobs"]["content"], &body["logprobs"]];
    let tokens = places.into_iter().filter_map(|tokens| tokens[0]["top_logprobs"].as_array()).flatten();
    tokens.filter_map(|it| Some((it["token"].as_str()?.to_owned(), it["logprob"].as_f64()?.exp()))).collect()
}

/// The text of the content blocks of one type, which keep it in a field of the same name.
fn joined(blocks: &[Value], kind: &str) -> Option<String> {
    blocks.iter().filter(|block| block["type"] == kind).map(|block| block[kind].as_str()).collect()
}
