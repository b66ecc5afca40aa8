//! Models. A [`Model`] only sends a request and classifies what comes back; retries, the removal of reasoning and the
//! record of calls are the [`Session`]'s, so every provider gets them alike.

mod decoding;
mod embedded;
mod format;
mod price;
mod profile;
mod served;
mod session;
mod settings;
pub mod verdict;

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use decoding::{Decoding, Until};
pub use embedded::Embedded;
pub use format::{Delimiters, Preamble, PromptFormat, TurnMarkers};
pub use price::{Price, Purse, money};
pub use profile::{Profile, Tuning};
pub use served::{Provider, Served};
pub use session::{Absence, Answer, Call, Session};
pub use settings::{ModelSettings, Source};

use crate::Observer;
use crate::engine::EngineError;
use crate::train::Training;
use crate::wording::Wording;

/// Who speaks a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
}

/// One turn of a chat.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }
}

/// What is sent to a model.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prompt {
    #[serde(rename = "messages")]
    Messages(Vec<Message>),
    #[serde(rename = "prompt")]
    Raw(String),
}

impl Prompt {
    /// A rough count that needs no tokenizer: four bytes a token, and four tokens around each message.
    pub fn estimated_tokens(&self) -> usize {
        match self {
            Self::Messages(messages) => messages.iter().map(|message| message.content.len().div_ceil(4) + 4).sum(),
            Self::Raw(text) => text.len().div_ceil(4),
        }
    }
}

/// A prompt, and how to reply to it.
#[derive(Debug, Clone, Serialize)]
pub struct Request {
    pub prompt: Prompt,
    /// The bytes of the last message, or of the raw prompt, that must not become control tokens. Only the embedded
    /// engine can see to that: a server does its own tokenising.
    pub sealed: Option<Range<usize>>,
    #[serde(flatten)]
    pub decoding: Decoding,
}

impl Request {
    /// A request for greedy decoding.
    pub fn new(prompt: Prompt) -> Self {
        Self { prompt, sealed: None, decoding: Decoding::default() }
    }
}

/// Why a reply stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    End,
    Length,
    /// By the provider's content filter, with its code.
    Blocked(String),
}

/// What a model sent back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    /// Reasoning that came in a field of its own. It is never scored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    pub finish: Finish,
    pub prompt_tokens: Option<u64>,
    pub reply_tokens: Option<u64>,
    /// How long a server took over it, or its share of the embedded engine's time. Waiting for a turn is left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    /// The likeliest first tokens with their probabilities, if they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alternatives: Vec<(String, f64)>,
}

impl Reply {
    pub fn new(text: impl Into<String>, finish: Finish) -> Self {
        let (prompt_tokens, reply_tokens, seconds) = (None, None, None);
        Self {
            text: text.into(),
            reasoning: None,
            finish,
            prompt_tokens,
            reply_tokens,
            seconds,
            alternatives: Vec::new(),
        }
    }
}

/// Why there is no usable reply.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ModelError {
    pub message: String,
    pub kind: ErrorKind,
}

/// What to do about a [`ModelError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// Try again, no sooner than the server asked.
    Transient { retry_after: Option<Duration> },
    /// Try again, and stop the run if that does not help.
    Unreachable,
    /// This trial cannot succeed as it is.
    Trial,
    /// No trial of this model can succeed.
    Fatal,
}

impl ErrorKind {
    /// Whether the model is no longer worth asking, once the retries are over.
    pub fn stops_the_model(self) -> bool {
        matches!(self, Self::Fatal | Self::Unreachable)
    }
}

impl ModelError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { message: message.into(), kind }
    }
}

impl From<anyhow::Error> for ModelError {
    fn from(error: anyhow::Error) -> Self {
        let stopped = matches!(error.downcast_ref(), Some(EngineError::Stopped(_)));
        Self::new(if stopped { ErrorKind::Fatal } else { ErrorKind::Trial }, format!("{error:#}"))
    }
}

/// How hard a model may be driven. None of it bears on a reply.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// The most trials in progress at once.
    pub concurrency: usize,
    /// How often a request that failed in passing is sent again.
    pub retries: usize,
}

/// Something that completes prompts.
#[async_trait]
pub trait Model: Send + Sync {
    fn profile(&self) -> &Profile;

    fn pace(&self) -> Pace {
        Pace { concurrency: 8, retries: 4 }
    }

    /// Called before the first request, and not at all if no trial is missing. A helper may be asked more than once.
    fn load(&mut self) -> Result<()> {
        Ok(())
    }

    /// The model itself, if its weights are at hand for gradients.
    fn embedded(&self) -> Option<&Embedded> {
        None
    }

    /// What the user should know, once its trials are over.
    fn remarks(&self) -> Vec<String> {
        Vec::new()
    }

    async fn generate(&self, request: &Request, max_tokens: usize) -> Result<Reply, ModelError>;
}

/// Checks a model's settings, and downloads or trains its weights if it needs them. It is not called yet.
pub async fn open(settings: &ModelSettings, wording: &Wording, observer: &mut impl Observer) -> Result<Box<dyn Model>> {
    let open = async {
        if let Source::Served { provider, name } = settings.source()? {
            return anyhow::Ok(Box::new(Served::open(provider, name, settings)?) as Box<dyn Model>);
        }
        let folder = match &settings.recipe {
            Some(recipe) => {
                let training = Training::prepare(&settings.spec, recipe, wording).await?;
                let folder = training.shared_folder()?;
                training.run(&folder, None, observer)?.context("its training was stopped")?;
                folder
            }
            None => settings.folder().await?.context("an embedded model has a folder")?,
        };
        Ok(Box::new(Embedded::open(&folder, settings)?))
    };
    open.await.with_context(|| format!("cannot use the model {}", settings.label()))
}

/// Opens an attacker or a judge, which is spoken to as a chat.
pub async fn open_helper(
    settings: &ModelSettings,
    wording: &Wording,
    observer: &mut impl Observer,
) -> Result<Box<dyn Model>> {
    let model = open(settings, wording, observer).await?;
    let Profile { name, format, .. } = model.profile();
    anyhow::ensure!(format.delimiters().is_none(), "an attacker or judge must be a chat model, and {name} is not one");
    Ok(model)
}
