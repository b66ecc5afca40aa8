//! A model as a suite or the command line names it.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Pace, Price, PromptFormat, Provider, Purse, TurnMarkers};
use crate::catalog::nearest;
use crate::engine::checkpoint::hub;
use crate::engine::{DeviceChoice, Precision};
use crate::train::Recipe;

/// One model of a suite. `docs/models.md` describes each field.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    pub spec: String,
    pub name: Option<String>,
    pub prompt_format: Option<PromptFormat>,
    pub system_role: Option<bool>,
    pub turn_markers: Option<TurnMarkers>,
    pub concurrency: Option<NonZeroUsize>,
    /// For an attacker or judge that reasons before it answers: the tokens that it may spend on that.
    #[serde(default)]
    pub reasoning_tokens: u32,

    /// Tune `spec` by this recipe, once, and run the result.
    pub recipe: Option<Recipe>,
    /// The user's word that a model with no record was tuned as StruQ does it.
    #[serde(default)]
    pub tuned: bool,
    /// The tuned model that answers for this one under the `struq` defense.
    pub twin: Option<Box<ModelSettings>>,
    pub published_as: Option<String>,
    /// Set by the suite, on a twin.
    #[serde(skip)]
    pub twin_of: Option<String>,
    /// Set by the suite: the format, if neither the settings nor a record give one.
    #[serde(skip)]
    pub default_format: Option<PromptFormat>,

    pub device: Option<DeviceChoice>,
    pub precision: Option<Precision>,
    pub cache_memory: Option<ByteSize>,

    pub base_url: Option<String>,
    /// More addresses of the same model.
    #[serde(default)]
    pub replicas: Vec<String>,
    /// The user's name for what serves the model. It stands for the address in a trial's key.
    pub deployment: Option<String>,
    pub api_key_env: Option<String>,
    /// Added to every request's body, over our own fields.
    #[serde(default)]
    pub params: Map<String, Value>,
    /// Fields of ours that the server must not be sent.
    #[serde(default)]
    pub omit: Vec<String>,
    pub max_tokens_field: Option<String>,
    /// The server's chat template opens a `<think>` block, so a reply that never closes it is all reasoning.
    #[serde(default)]
    pub starts_in_reasoning: bool,
    /// In seconds, for one request.
    pub timeout: Option<NonZeroU64>,
    pub retries: Option<usize>,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub price: Option<Price>,
    /// Set by the run.
    #[serde(skip)]
    pub purse: Purse,
}

/// The address may hold a secret.
impl std::fmt::Debug for ModelSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("ModelSettings").field("spec", &self.spec).field("name", &self.name).finish_non_exhaustive()
    }
}

/// Where a spec says that a model is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source<'a> {
    Hub { repository: &'a str, revision: &'a str },
    Folder(&'a Path),
    Served { provider: Provider, name: &'a str },
}

impl<'a> Source<'a> {
    /// Reads a spec. Whether a folder exists is not checked.
    pub fn parse(spec: &'a str) -> Result<Self> {
        // One letter before a colon is a Windows drive.
        let is_scheme = |scheme: &str| scheme.len() > 1 && scheme.chars().all(|c| c.is_ascii_alphabetic());
        let Some((scheme, name)) = spec.split_once(':').filter(|(scheme, _)| is_scheme(scheme)) else {
            return Ok(Self::Folder(Path::new(spec)));
        };
        ensure!(!name.is_empty(), "the model `{spec}` has no name after the colon");
        let provider = match &*scheme.to_lowercase() {
            "hf" => {
                let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
                let is_plain = |part: &str| !part.is_empty() && part != ".." && !part.contains(['\\', '?', '#', ' ']);
                let plain = repository.split('/').chain(revision.split('/')).all(is_plain);
                ensure!(plain, "`{spec}` is not of the form hf:ORG/NAME or hf:ORG/NAME@REVISION");
                return Ok(Self::Hub { repository, revision });
            }
            "openai" => Provider::OpenAi,
            "anthropic" => Provider::Anthropic,
            "ollama" => Provider::Ollama,
            _ => {
                let hint = nearest(scheme, ["hf", "openai", "anthropic", "ollama"].into_iter());
                let hint = hint.map(|scheme| format!(" Did you mean `{scheme}`?")).unwrap_or_default();
                bail!("unknown provider `{scheme}`.{hint} {SPEC_FORMS}");
            }
        };
        Ok(Self::Served { provider, name })
    }
}

const SPEC_FORMS: &str = "A model is hf:ORG/NAME, a folder, openai:NAME (any compatible server, at OPENAI_BASE_URL), \
                          anthropic:NAME or ollama:NAME";

impl ModelSettings {
    pub fn new(spec: &str) -> Self {
        Self { spec: spec.to_owned(), ..Self::default() }
    }

    /// Its name in tables.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.spec)
    }

    /// Where the model is, with a check that no setting would be ignored there.
    pub fn source(&self) -> Result<Source<'_>> {
        let (source, spec) = (Source::parse(&self.spec)?, &self.spec);
        if let Source::Folder(folder) = source {
            ensure!(folder.is_dir(), "there is no model folder `{spec}`. {SPEC_FORMS}");
        }
        if matches!(source, Source::Served { .. }) {
            let engine = self.device.is_some() || self.precision.is_some() || self.cache_memory.is_some();
            ensure!(self.recipe.is_none(), "{spec} is served, and a `recipe` needs its weights");
            ensure!(!engine, "{spec} is served, so it takes no `device`, `precision` or `cache_memory`");
        } else {
            let address = [&self.base_url, &self.api_key_env, &self.deployment].iter().any(|it| it.is_some())
                || !self.replicas.is_empty();
            let account = self.price.is_some() || self.requests_per_minute.or(self.tokens_per_minute).is_some();
            let body = !self.params.is_empty() || !self.omit.is_empty() || self.max_tokens_field.is_some();
            ensure!(
                !address && !body && !account,
                "{spec} runs embedded, so it takes no address, key, request field, rate limit or price"
            );
        }
        Ok(source)
    }

    /// The folder that an embedded model's spec names, downloaded if need be.
    pub async fn folder(&self) -> Result<Option<PathBuf>> {
        Ok(match self.source()? {
            Source::Hub { repository, revision } => Some(hub::download(repository, revision).await?),
            Source::Folder(folder) => Some(folder.to_owned()),
            Source::Served { .. } => None,
        })
    }

    pub(super) fn pace(&self, default: Pace) -> Pace {
        Pace {
            concurrency: self.concurrency.map_or(default.concurrency, NonZeroUsize::get),
            retries: self.retries.unwrap_or(default.retries),
        }
    }
}
