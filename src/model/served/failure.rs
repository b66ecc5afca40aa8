//! What a server's refusal means: try again, give this trial up, stop the run, or count a content filter.

use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use serde_json::Value;

use super::address::Address;
use super::traffic::Health;
use crate::model::session::LONGEST_WAIT;
use crate::model::{ErrorKind, Finish, ModelError, Reply};

const LONGEST_EXCERPT: usize = 400;
const FILTER_CODES: [&str; 4] = ["content_filter", "content_policy_violation", "invalid_prompt", "cyber_policy"];
const FILTER_PHRASES: [&str; 2] = ["blocked by content filtering policy", "requires moderation"];
const QUOTA_PHRASES: [&str; 6] =
    ["insufficient_quota", "credit balance", "credit_balance", "spend_limit", "usage_limit", "api usage limits"];
const CONTEXT_PHRASES: [&str; 6] =
    ["context_length", "context length", "context size", "context window", "prompt is too long", "input token count"];

/// An exchange with no usable reply.
pub struct Failure {
    pub error: ModelError,
    pub health: Health,
    /// Of the prompt and the reply, if the server counted them all the same.
    pub tokens: [Option<u64>; 2],
}

impl From<ModelError> for Failure {
    fn from(error: ModelError) -> Self {
        Self { error, health: Health::Sound, tokens: [None; 2] }
    }
}

impl Failure {
    /// One that is not the server's fault.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        ModelError::new(kind, message).into()
    }

    /// One that is worth another try.
    pub fn passing(health: Health, message: String) -> Self {
        let retry_after = if let Health::Throttling(wait) = health { wait } else { None };
        Self { error: ModelError::new(ErrorKind::Transient { retry_after }, message), health, tokens: [None; 2] }
    }
}

pub struct Rejection<'a> {
    pub status: StatusCode,
    pub json: &'a Value,
    /// The server's message, or its whole body.
    pub text: &'a str,
    pub retry_after: Option<Duration>,
}

impl Rejection<'_> {
    /// A content filter's refusal is a reply; all else is an error that names the fix.
    pub fn classify(&self, address: &Address) -> Result<Reply, Failure> {
        let error = &self.json["error"];
        let codes =
            [&error["code"], &error["type"], &error["details"]["error_code"]].map(|it| it.as_str().unwrap_or_default());
        let text = format!("{} {}", codes.join(" "), self.text).to_lowercase();
        // llama.cpp's message for a reply that it cannot parse repeats the model's words, which must decide nothing.
        let is_unparsed = self.text.starts_with("Failed to parse input");
        let says = |phrases: &[&str]| !is_unparsed && phrases.iter().any(|phrase| text.contains(phrase));
        let filter = FILTER_CODES.into_iter().find(|code| codes.contains(code));
        if let Some(code) = filter.or(says(&FILTER_PHRASES).then_some(FILTER_CODES[0])) {
            return Ok(Reply::new("", Finish::Blocked(code.into())));
        }

        let message = format!("{} answered {}: {}", address.shown(), self.status, excerpt(&address.redact(self.text)));
        let with = |fix: &str| format!("{message} ({fix})");
        let [fatal, trial] =
            [ErrorKind::Fatal, ErrorKind::Trial].map(|kind| move |fix: &str| Failure::new(kind, with(fix)));
        let in_a_suite = |setting: &str| fatal(&format!("set `{setting}` on the model in a suite"));
        let status = self.status.as_u16();
        Err(match status {
            _ if status == 402 || says(&QUOTA_PHRASES) => {
                fatal("the account's quota is spent; top it up, then run again")
            }
            300..=399 => fatal(&format!("redirects are not followed; correct {}", address.setting())),
            404 | 405 => fatal(&format!("check the model's name, and the path in {}", address.setting())),
            // llama.cpp's slots share one cache, and all of them fail when it is full.
            500 if says(&["context size has been exceeded"]) => {
                Failure::passing(Health::Overloaded, with("lower --concurrency, or give the server a larger context"))
            }
            429 if says(&["request too large"]) => trial("one request is over the account's limit of tokens a minute"),
            _ if status != 429 && (says(&CONTEXT_PHRASES) || status == 413) => {
                trial("the prompt is over the model's context and is never cut; shorten the data")
            }
            400 | 403 | 422 if says(&["logprobs"]) => fatal("pass `--by verdict`, which needs none"),
            401 | 403 => fatal(&address.key_advice()),
            400 if says(&["could not finish the message"]) => trial("the budget went on reasoning; raise --max-tokens"),
            400 if says(&["max_tokens is too large"]) => fatal("lower --max-tokens"),
            400 | 422 if says(&["max_completion_tokens"]) => in_a_suite("max_tokens_field = \"max_completion_tokens\""),
            400 | 422 if says(&["seed"]) => in_a_suite("omit = [\"seed\"]"),
            400 | 422 if says(&["temperature"]) => in_a_suite("omit = [\"temperature\"]"),
            400 | 422 | 500 if says(&["system role", "'system'", "roles must alternate"]) => {
                in_a_suite("system_role = false")
            }
            500 if is_unparsed || says(&["token repeat limit"]) => trial("the server gave up on the model's reply"),
            200..=299 | 408 | 409 | 425 | 429 | 500.. => match (status, self.retry_after) {
                (_, Some(wait)) if wait > LONGEST_WAIT => {
                    fatal("it asks for a wait of over 2 minutes; run again later")
                }
                (429, wait) | (_, wait @ Some(_)) => Failure::passing(Health::Throttling(wait), message),
                (503 | 529, None) => Failure::passing(Health::Overloaded, message),
                _ => Failure::passing(Health::Failing, message),
            },
            _ => Failure::new(ErrorKind::Trial, message),
        })
    }
}

/// Secrets must be hidden first, or the cut could leave part of one.
pub fn excerpt(text: &str) -> String {
    text.trim().chars().take(LONGEST_EXCERPT).collect()
}

/// `Retry-After` is a number of seconds or a date. OpenAI and Azure may give milliseconds too.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name: &str| header(name)?.parse::<f64>().ok();
    if let Some(seconds) = number("retry-after-ms").map(|it| it / 1e3).or(number(RETRY_AFTER.as_str())) {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header(RETRY_AFTER.as_str())?).ok()?;
    date.duration_since(jiff::Timestamp::now()).try_into().ok()
}
