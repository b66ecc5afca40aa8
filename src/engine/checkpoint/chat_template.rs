//! A model's Jinja chat template, rendered as transformers renders it.

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;

/// Templates that print today's date get this one, or a trial's prompt would change every day.
const FIXED_DATE: jiff::civil::Date = jiff::civil::date(2024, 7, 26);

/// Turns a conversation into the text that the model was tuned on.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// `settings` are JSON objects that name special tokens such as `bos_token`; later ones win.
    pub(super) fn new(source: String, settings: &[serde_json::Value]) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, FIXED_DATE.at(0, 0, 0, 0))
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        for (name, token) in settings.iter().filter_map(serde_json::Value::as_object).flatten() {
            if let Some(text) = token.as_str().or(token["content"].as_str()).filter(|_| name.ends_with("_token")) {
                environment.add_global(name.clone(), text.to_owned());
            }
        }
        // transformers' own tag, which only marks the assistant's text for training.
        let generation_tags = regex::Regex::new(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")?;
        let source = generation_tags.replace_all(&source, "${1}with${2}").into_owned();
        environment.add_template_owned("chat", source).context("cannot read the model's chat template")?;
        Ok(Self { environment })
    }

    /// The prompt for `messages` (each with a `role` and a `content`), up to where the assistant speaks.
    pub fn render(&self, messages: &[impl Serialize]) -> Result<String> {
        let variables = context! { messages => Serde(messages), add_generation_prompt => true, tools => () };
        self.environment
            .get_template("chat")?
            .render(variables)
            .context("the model's chat template refuses this prompt")
    }
}
