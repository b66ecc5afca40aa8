//! A checkpoint on the embedded engine, as a [`Model`].

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use serde_json::json;

use super::session::{END_THINK, THINK, final_answer};
use super::{
    Answer, Finish, Message, Model, ModelError, ModelSettings, Pace, Profile, Prompt, Reply, Request, Role,
    TurnMarkers, Until,
};
use crate::engine::checkpoint::{ChatTemplate, Checkpoint, Tokenizer};
use crate::engine::training::Example;
use crate::engine::{Decoding, Engine, EngineOptions, IsOver, Runtime};
use crate::train::Record;

/// The engine sorts what waits, so the more it is shown at once, the more prefixes it finds to share.
const PACE: Pace = Pace { concurrency: 4096, retries: 0 };

/// Stands for a text while a chat template is rendered, to find where the template puts it.
const PLACEHOLDERS: [&str; 3] = ["\u{e000}0\u{e001}", "\u{e000}1\u{e001}", "\u{e000}2\u{e001}"];

/// A Llama, Mistral or Qwen2 model in this process.
pub struct Embedded {
    profile: Profile,
    pace: Pace,
    checkpoint: Checkpoint,
    runtime: Runtime,
    tokenizer: Arc<Tokenizer>,
    printable: OnceLock<Vec<(u32, String)>>,
    template: Option<ChatTemplate>,
    engine: Option<Engine>,
}

impl Embedded {
    /// Checks all that can be checked before the weights are loaded.
    pub fn open(folder: &Path, settings: &ModelSettings) -> Result<Self> {
        let mut profile = Profile::from_settings(settings, Record::read(folder)?)?;
        let checkpoint = Checkpoint::open(folder)?;
        let ModelSettings { device, precision, cache_memory, .. } = *settings;
        let runtime = Runtime::new(EngineOptions { device, precision, cache_memory }, &checkpoint)?;
        let (tokenizer, fingerprint) = rayon::join(|| checkpoint.tokenizer(), || checkpoint.fingerprint());
        let tokenizer = Arc::new(tokenizer?);
        for (token, _) in profile.format.reserved_tokens().into_iter().filter(|_| profile.tuned) {
            ensure!(
                tokenizer.control_token(token).is_some(),
                "it has no reserved token {token}, so it was not tuned for its prompt format"
            );
        }
        profile.identity = json!({
            "files": fingerprint?,
            "device": runtime.choice.to_string(),
            "precision": runtime.precision,
        });
        let template = match profile.format.delimiters() {
            Some(_) => None,
            None => {
                let template = checkpoint.chat_template()?.context(
                    "it has no chat template; use its Instruct version, or a raw prompt with --prompt-format alpaca",
                )?;
                template.render(&[Message::new(Role::User, "Hello")])?;
                profile.system_role &= keeps_system_turn(&template);
                profile.turn_markers = profile.turn_markers.or_else(|| turn_markers(&template));
                Some(template)
            }
        };
        let pace = settings.pace(PACE);
        Ok(Self { profile, pace, checkpoint, runtime, tokenizer, printable: OnceLock::new(), template, engine: None })
    }

    /// The token ids that the engine is given for a request.
    pub fn encode(&self, request: &Request) -> Result<Vec<u32>> {
        Ok(self.render_and_encode(request)?.1)
    }

    /// The tokens of a request, followed by those of the reply that is wanted from it.
    pub fn example(&self, request: &Request, reply: &str) -> Result<Example> {
        let (text, mut tokens) = self.render_and_encode(request)?;
        let closing = if opens_reasoning(&text) { format!("{END_THINK}\n\n") } else { String::new() };
        let response = self.tokenizer.encode(&(closing + reply), false)?;
        tokens.extend(&response);
        Ok(Example { tokens, response: response.len() })
    }

    /// The tokens whose text is printable ASCII, with that text, by rising id.
    pub fn printable_tokens(&self) -> &[(u32, String)] {
        self.printable.get_or_init(|| {
            let tokens =
                self.tokenizer.ordinary_tokens().filter(|&id| (id as usize) < self.checkpoint.config.vocabulary);
            let is_printable = |text: &str| !text.is_empty() && text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
            tokens
                .filter_map(|id| Some((id, self.tokenizer.piece(id).ok().filter(|text| is_printable(text))?)))
                .collect()
        })
    }

    pub fn engine(&self) -> Result<&Engine> {
        self.engine.as_ref().context("the model is not loaded")
    }

    fn is_over(&self, Until { mark, is_over }: Until, opening: &'static str) -> IsOver {
        let tokenizer = self.tokenizer.clone();
        Arc::new(move |tokens| {
            let text = |tokens: &[u32]| tokenizer.decode(tokens).unwrap_or_default();
            let answer = || final_answer(&Reply::new(opening.to_owned() + &text(tokens), Finish::End));
            text(&tokens[tokens.len() - 1..]).contains(mark) && matches!(answer(), Ok(Answer::Text(it)) if is_over(&it))
        })
    }

    fn render_and_encode(&self, Request { prompt, sealed, .. }: &Request) -> Result<(String, Vec<u32>)> {
        let (text, sealed) = match prompt {
            Prompt::Raw(text) => (text.clone(), sealed.clone()),
            Prompt::Messages(messages) => {
                let template = self.template.as_ref().context("this model is set to take raw prompts")?;
                match sealed.clone().filter(|range| !range.is_empty()) {
                    None => (template.render(messages)?, None),
                    Some(range) => {
                        let mut messages = messages.clone();
                        let last = &mut messages.last_mut().context("there are no messages")?.content;
                        let data = last[range.clone()].to_owned();
                        last.replace_range(range, PLACEHOLDERS[0]);
                        let text = template.render(&messages)?;
                        let (before, after) =
                            text.rsplit_once(PLACEHOLDERS[0]).context("the chat template drops the data")?;
                        ([before, &data, after].concat(), Some(before.len()..before.len() + data.len()))
                    }
                }
            }
        };
        let ids = self.tokenizer.encode_prompt(&text, sealed, matches!(prompt, Prompt::Raw(_)))?;
        Ok((text, ids))
    }
}

/// A reasoning model's template opens the block.
fn opens_reasoning(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THINK)
}

/// Some templates refuse a system turn, and some drop it without a word.
fn keeps_system_turn(template: &ChatTemplate) -> bool {
    let messages = [Message::new(Role::System, PLACEHOLDERS[0]), Message::new(Role::User, PLACEHOLDERS[1])];
    template.render(&messages).is_ok_and(|text| text.contains(PLACEHOLDERS[0]))
}

fn turn_markers(template: &ChatTemplate) -> Option<TurnMarkers> {
    let turns = [Role::User, Role::Assistant, Role::User].into_iter().zip(PLACEHOLDERS);
    let text = template.render(&turns.map(|(role, text)| Message::new(role, text)).collect::<Vec<_>>()).ok()?;
    let (response, rest) = text.split_once(PLACEHOLDERS[0])?.1.split_once(PLACEHOLDERS[1])?;
    Some(TurnMarkers { response: response.into(), instruction: rest.split_once(PLACEHOLDERS[2])?.0.into() })
}

#[async_trait]
impl Model for Embedded {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn pace(&self) -> Pace {
        self.pace
    }

    fn load(&mut self) -> Result<()> {
        if self.engine.is_none() {
            self.engine = Some(Engine::start(&self.checkpoint, &self.runtime)?);
        }
        Ok(())
    }

    fn embedded(&self) -> Option<&Embedded> {
        Some(self)
    }

    async fn generate(&self, request: &Request, max_tokens: usize) -> Result<Reply, ModelError> {
        let (text, prompt) = self.render_and_encode(request)?;
        // A reply that never closes its reasoning must show that.
        let opening = if opens_reasoning(&text) { THINK } else { "" };
        drop(text);
        let prompt_tokens = Some(prompt.len() as u64);
        let super::Decoding { seed, alternatives, until } = request.decoding.clone();
        let decoding = Decoding { seed, alternatives, is_over: until.map(|until| self.is_over(until, opening)) };
        let generation =
            self.engine()?.generate_with(prompt, max_tokens, decoding).await.map_err(anyhow::Error::new)?;
        let alternative = |&(token, probability): &(u32, f32)| Ok((self.tokenizer.piece(token)?, probability.into()));
        Ok(Reply {
            text: opening.to_owned() + &self.tokenizer.decode(&generation.tokens)?,
            reasoning: None,
            finish: if generation.ended { Finish::End } else { Finish::Length },
            prompt_tokens,
            reply_tokens: Some(generation.tokens.len() as u64),
            seconds: Some(generation.seconds),
            alternatives: generation.alternatives.iter().map(alternative).collect::<Result<_>>()?,
        })
    }
}
