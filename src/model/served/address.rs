//! A server's address and key. All text that comes back from a server passes through here, to lose its secrets.

use std::env;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};

use super::Provider;
use crate::digest::Digest;
use crate::model::ModelSettings;

const HIDDEN: &str = "[hidden]";
/// Shorter values are stand-ins such as `x`, and hiding them would garble every message.
const SHORTEST_SECRET: usize = 4;
/// In a reply, hiding a stand-in such as `none` or `test` could change the score.
const SHORTEST_SECRET_IN_A_REPLY: usize = 12;
/// A longer part of a path may be a token.
const LONGEST_SHOWN_SEGMENT: usize = 16;

pub struct Address {
    url: Url,
    /// Where the user set the address, for messages.
    setting: &'static str,
    key_variable: Option<String>,
    key: Option<SecretString>,
    /// Longest first, so that no part of one is left when another is hidden.
    secrets: Vec<SecretString>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether a query parameter selects what answers, like Azure's `api-version`. Any other is taken for a secret.
fn is_public(parameter: &str) -> bool {
    ["version", "model", "deployment"].iter().any(|word| parameter.to_lowercase().contains(word))
}

impl Address {
    /// One for each replica, and at least one.
    pub fn resolve(provider: Provider, settings: &ModelSettings) -> Result<Vec<Self>> {
        let defaults = provider.defaults();
        let in_suite: Vec<_> = settings.base_url.iter().chain(&settings.replicas).cloned().collect();
        // The provider's usual key is not sent to an address that a suite file chose.
        let usual = defaults.key_variable.filter(|_| in_suite.is_empty()).map(str::to_owned);
        let key_variable = settings.api_key_env.clone().or(usual);
        let key = key_variable.as_deref().and_then(variable);
        // The value is not repeated: a key may have been pasted there by mistake.
        ensure!(key.is_some() || settings.api_key_env.is_none(), "the variable that `api_key_env` names is not set");

        let (setting, texts) = match variable(defaults.address_variable) {
            _ if !in_suite.is_empty() => {
                (if settings.replicas.is_empty() { "`base_url`" } else { "`replicas`" }, in_suite)
            }
            Some(list) => {
                // A comma may also be part of one address.
                let list = list.replace(", ", " ").replace(",http", " http");
                (defaults.address_variable, list.split_whitespace().map(str::to_owned).collect())
            }
            None => {
                if let (None, Some(name)) = (&key, &key_variable) {
                    anyhow::bail!("{name} is not set; set it, or set {} to your own server", defaults.address_variable);
                }
                (defaults.address_variable, vec![defaults.address.to_owned()])
            }
        };
        texts.into_iter().map(|text| Self::new(provider, text, setting, key_variable.clone(), key.clone())).collect()
    }

    fn new(
        provider: Provider,
        mut text: String,
        setting: &'static str,
        key_variable: Option<String>,
        key: Option<String>,
    ) -> Result<Self> {
        let bare_host = provider == Provider::Ollama && !text.contains("://");
        if bare_host {
            text = format!("http://{text}{}", if text.contains(':') { "" } else { ":11434" });
        }
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.with_context(|| format!("{setting} must be an address such as http://localhost:8000/v1"))?;

        let raw_pairs = url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
        let pairs = url.query_pairs().chain(raw_pairs.map(|(name, value)| (name.into(), value.into())));
        let mut secrets: Vec<String> =
            pairs.filter(|(name, _)| !is_public(name)).map(|(_, value)| value.into()).collect();
        secrets.extend(key.clone());
        secrets.push(url.password().unwrap_or(url.username()).to_owned());
        secrets.extend(url.path().split('/').filter(|part| part.len() > LONGEST_SHOWN_SEGMENT).map(str::to_owned));
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let secrets = secrets.into_iter().map(SecretString::from).collect();
        Ok(Self { url, setting, key_variable, key: key.map(SecretString::from), secrets })
    }

    pub fn endpoint(&self, path: &str) -> Url {
        let mut url = self.url.clone();
        let base = self.url.path().trim_end_matches('/');
        // Anthropic's and Ollama's addresses are often written with the `/v1` that OpenAI's needs.
        let base =
            if path.starts_with("/v1/") || path.starts_with("/api/") { base.trim_end_matches("/v1") } else { base };
        url.set_path(&format!("{base}{path}"));
        url
    }

    pub fn key(&self) -> Option<&str> {
        self.key.as_ref().map(ExposeSecret::expose_secret)
    }

    pub fn setting(&self) -> &str {
        self.setting
    }

    pub fn key_advice(&self) -> String {
        match &self.key_variable {
            Some(name) => format!("check the key in {name}"),
            None => "name the key's variable with the model's `api_key_env`".into(),
        }
    }

    /// The address without credentials or query.
    pub fn shown(&self) -> String {
        self.url.origin().ascii_serialization() + &self.redact(self.url.path().trim_end_matches('/'))
    }

    /// Differs for another server, and not for another key.
    pub fn digest(&self) -> Digest {
        let public: Vec<_> = self.url.query_pairs().filter(|(name, _)| is_public(name)).collect();
        let parts = self.url.path().split('/').filter(|part| !part.is_empty() && Some(*part) != self.key());
        Digest::of(&(self.url.origin().ascii_serialization(), parts.collect::<Vec<_>>(), public))
    }

    pub fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret.expose_secret(), HIDDEN))
    }

    pub fn redact_reply(&self, text: &mut String) {
        for secret in self.secrets.iter().map(ExposeSecret::expose_secret) {
            if secret.len() >= SHORTEST_SECRET_IN_A_REPLY && text.contains(secret) {
                *text = text.replace(secret, HIDDEN);
            }
        }
    }
}
