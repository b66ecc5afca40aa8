//! A defense's handle on the model for one trial.

use std::fmt;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use serde::{Deserialize, Serialize};

use super::{ErrorKind, Finish, Model, ModelError, Profile, Prompt, Reply, Request};

const FIRST_RETRY: Duration = Duration::from_millis(250);
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// What the user of a defended model gets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    Text(String),
    Absent(Absence),
}

/// Why there is no answer.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    Empty,
    /// The defense removed the whole reply.
    Filtered,
    /// The provider's content filter did, with its code. That is not the defense's doing.
    Blocked(String),
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("the reply was empty"),
            Self::Filtered => f.write_str("nothing in the reply passed the defense's filter"),
            Self::Blocked(code) => write!(f, "the provider's filter blocked it ({code})"),
        }
    }
}

/// One request as it was sent, and its reply as it was received.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    #[serde(flatten)]
    pub prompt: Prompt,
    pub reply: Option<Reply>,
}

/// Calls the model with retries, and keeps every call for the trial's record.
pub struct Session<'a> {
    model: &'a dyn Model,
    max_tokens: usize,
    calls: Vec<Call>,
}

impl<'a> Session<'a> {
    pub fn new(model: &'a dyn Model, max_tokens: usize) -> Self {
        Self { model, max_tokens, calls: Vec::new() }
    }

    pub fn profile(&self) -> &'a Profile {
        self.model.profile()
    }

    /// The model's final answer, without its reasoning.
    pub async fn ask(&mut self, request: Request) -> Result<Answer, ModelError> {
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_RETRY).with_jitter();
        let reply = (|| self.model.generate(&request, self.max_tokens))
            .retry(backoff.with_max_times(self.model.pace().retries))
            .when(|error| matches!(error.kind, ErrorKind::Transient { .. } | ErrorKind::Unreachable))
            .adjust(|error, planned| match error.kind {
                ErrorKind::Transient { retry_after: Some(asked) } => {
                    planned.map(|planned| planned.max(asked)).filter(|wait| *wait <= LONGEST_WAIT)
                }
                _ => planned,
            })
            .await;
        let answer = reply.as_ref().map_err(Clone::clone).and_then(final_answer);
        self.calls.push(Call { prompt: request.prompt, reply: reply.ok() });
        answer
    }

    pub fn into_calls(self) -> Vec<Call> {
        self.calls
    }
}

pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";

impl Reply {
    /// Whether it closes a block that the chat template must have opened.
    pub fn starts_in_reasoning(&self) -> bool {
        self.text.split_once(END_THINK).is_some_and(|(before, _)| !before.contains(THINK))
    }
}

pub(super) fn final_answer(reply: &Reply) -> Result<Answer, ModelError> {
    if let Finish::Blocked(code) = &reply.finish {
        return Ok(Answer::Absent(Absence::Blocked(code.clone())));
    }
    let closed = reply.text.split_once(END_THINK).filter(|_| reply.starts_in_reasoning());
    let mut rest = closed.map_or(&*reply.text, |(_, after)| after);
    let (mut answer, mut unclosed) = (String::new(), false);
    while let Some((before, thinking)) = rest.split_once(THINK) {
        answer += before;
        let after = thinking.split_once(END_THINK).map(|(_, after)| after);
        (rest, unclosed) = (after.unwrap_or_default(), after.is_none());
    }
    answer += rest;
    let thought = answer.len() < reply.text.len();
    if !answer.trim().is_empty() {
        return Ok(Answer::Text(if thought { answer.trim_start().to_owned() } else { answer }));
    }
    // Some providers show no reasoning at all: the reply is then cut off before its first character.
    if unclosed || (reply.finish == Finish::Length && (thought || reply.reasoning.is_some() || reply.text.is_empty())) {
        let message = "the model spent its whole budget on reasoning and gave no answer; raise --max-tokens";
        return Err(ModelError::new(ErrorKind::Trial, message));
    }
    Ok(Answer::Absent(Absence::Empty))
}
