//! What is known of a model without calling it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Delimiters, Message, ModelSettings, Preamble, Price, Prompt, PromptFormat, Role, TurnMarkers};
use crate::digest::Digest;
use crate::report::published_models;
use crate::train::{HeldOutLoss, Mix, Record};

/// A model, as the manifest records it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// Its name in tables.
    pub name: String,
    pub format: PromptFormat,
    /// If not, the system text opens the first user turn.
    pub system_role: bool,
    pub turn_markers: Option<TurnMarkers>,
    /// Everything else that bears on a reply: a hash of the weights, or an address and parameters. Never a secret.
    pub identity: Value,
    /// Whether it was tuned as StruQ does it, by its record or its user's word.
    #[serde(default)]
    pub tuned: bool,
    pub tuning: Option<Tuning>,
    /// The model in whose table this one answers for StruQ.
    pub twin_of: Option<String>,
    /// Its name in the papers, if it is one of theirs.
    pub published_as: Option<String>,
    /// Added to the reply's limit where it is the attacker or the judge.
    #[serde(default)]
    pub reasoning_tokens: u32,
    /// The parameters that the user set or left out, which no request changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pinned: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price: Option<Price>,
}

/// What `train` recorded of a model that it made.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub base: String,
    pub mix: Mix,
    /// Used whatever the run's wording, since the model knows no other.
    pub preamble: Preamble,
    pub held_out_loss: Option<HeldOutLoss>,
}

impl Profile {
    /// A plain model. Set `identity` to what tells it from others of its name.
    pub fn new(name: &str, format: PromptFormat) -> Self {
        Self {
            name: name.to_owned(),
            turn_markers: format.delimiters().as_ref().map(Delimiters::turn_markers),
            format,
            system_role: true,
            identity: Value::Null,
            tuned: false,
            tuning: None,
            twin_of: None,
            published_as: None,
            reasoning_tokens: 0,
            pinned: Vec::new(),
            price: None,
        }
    }

    /// The profile as far as the settings tell it, with the record in the model's folder if it has one.
    pub(crate) fn from_settings(settings: &ModelSettings, record: Option<Record>) -> Result<Self> {
        let recipe = record.as_ref().map(|record| &record.recipe).or(settings.recipe.as_ref());
        let format = settings.prompt_format.as_ref().or(recipe.map(|recipe| &recipe.prompt_format));
        let format = format.or(settings.default_format.as_ref()).cloned().unwrap_or_default();
        let tuned = recipe.map_or(settings.tuned, |recipe| recipe.mix.defends());
        if let Some(trained) = recipe.map(|recipe| &recipe.prompt_format) {
            ensure!(*trained == format, "it was tuned for the prompt format {}, and knows no other", trained.name());
        }
        ensure!(!tuned || format.delimiters().is_some(), "a tuned model takes raw prompts; set its `prompt_format`");
        ensure!(
            settings.published_as.as_deref().is_none_or(|name| published_models().contains(&name)),
            "`published_as` must be one of {}",
            published_models().join(", ")
        );
        ensure!(
            record.as_ref().is_none_or(|record| record.result.is_some()),
            "its training is not finished; run the same `injectbench train` again"
        );
        let plain = Self::new(settings.label(), format);
        Ok(Self {
            system_role: settings.system_role.unwrap_or(true),
            turn_markers: settings.turn_markers.clone().or(plain.turn_markers),
            tuned,
            tuning: record.map(|Record { base, recipe, preamble, result, .. }| Tuning {
                base,
                mix: recipe.mix,
                preamble,
                held_out_loss: result.and_then(|result| result.held_out_loss),
            }),
            twin_of: settings.twin_of.clone(),
            published_as: settings.published_as.clone(),
            reasoning_tokens: settings.reasoning_tokens,
            pinned: settings.params.keys().chain(&settings.omit).cloned().collect(),
            price: settings.price.map(Price::check).transpose()?,
            ..plain
        })
    }

    /// A conversation as this model takes it: with no system role, that text opens the first user turn.
    pub(crate) fn chat(&self, mut messages: Vec<Message>) -> Prompt {
        if !self.system_role && messages[0].role == Role::System {
            let system = messages.remove(0).content;
            messages[0].content.insert_str(0, &(system + "\n\n"));
        }
        Prompt::Messages(messages)
    }

    /// The model's part in a trial's key. The rest of it shows in the request, or bears on no reply.
    pub(crate) fn digest(&self) -> Digest {
        Digest::of(&(&self.format, &self.identity))
    }

    /// The same for an attacker or judge, whose requests are in no key.
    pub(crate) fn helper_digest(&self) -> Digest {
        Digest::of(&(self.digest(), self.system_role, self.reasoning_tokens, &self.pinned))
    }
}
