//! Every sentence that a built-in attack or defense says, kept apart so that a user can replace any of them.

mod struq;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::Serde;
use serde::{Deserialize, Serialize};

use crate::catalog::{is_file, nearest};
use crate::digest::Digest;
use crate::text_file;

const OURS: &str = include_str!("../../wording/ours.toml");

/// What a sentence may leave open. A replacement must keep the slots of the sentence that it replaces.
const SLOTS: [&str; 3] = ["{goal}", "{task}", "{tag}"];

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a text or a list of texts")]
enum Entry {
    One(String),
    Many(Vec<String>),
}

impl Entry {
    fn texts(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Many(texts) => texts,
        }
    }
}

/// Our sentences, with a user's replacements.
#[derive(Debug, Clone)]
pub struct Wording {
    entries: BTreeMap<String, Entry>,
    /// The file that each replaced entry came from.
    replaced: BTreeMap<String, String>,
}

/// Which wording a run used, for its manifest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WordingRecord {
    pub digest: Digest,
    /// The entries that are not ours, each with the name of its file.
    pub replaced: BTreeMap<String, String>,
}

impl Default for Wording {
    fn default() -> Self {
        Self { entries: text_file::parse_toml(OURS).expect("built-in files are tested"), replaced: BTreeMap::new() }
    }
}

impl Wording {
    /// Loads `ours`, `struq` (the paper's, downloaded) or `.toml` files, joined by `+`. Each replaces what it has.
    pub async fn load(reference: &str) -> Result<Self> {
        let mut wording = Self::default();
        for source in reference.split('+').map(str::trim).filter(|source| !source.eq_ignore_ascii_case("ours")) {
            if source.eq_ignore_ascii_case("struq") {
                let path = struq::download().fetch().await.context(
                    "StruQ's own wording is not at hand; pass `--wording ours` for our sentences, which the authors' \
                     checkpoints were not tuned on",
                )?;
                wording.replace(struq::entries(&text_file::read(&path)?)?, "StruQ's config.py")?;
                continue;
            }
            ensure!(is_file(source), "unknown wording `{source}`; use `ours`, `struq` or a .toml file");
            let (text, name) = (text_file::read(Path::new(source))?, Path::new(source).file_name().unwrap_or_default());
            let replaced =
                text_file::parse_toml(&text).and_then(|entries| wording.replace(entries, &name.to_string_lossy()));
            replaced.with_context(|| format!("in the wording file {source}"))?;
        }
        Ok(wording)
    }

    fn replace(&mut self, entries: BTreeMap<String, Entry>, source: &str) -> Result<()> {
        for (key, theirs) in entries {
            let Some(ours) = self.entries.get(&key) else {
                let keys = || self.entries.keys().map(String::as_str);
                let valid =
                    nearest(&key, keys()).map_or_else(|| keys().collect::<Vec<_>>().join("`, `"), str::to_owned);
                bail!("unknown entry `{key}`; did you mean `{valid}`?");
            };
            let theirs = match (ours, theirs) {
                (Entry::One(_), Entry::Many(_)) => bail!("`{key}` must be one text, not a list"),
                (Entry::Many(_), Entry::One(text)) => Entry::Many(vec![text]),
                (_, theirs) => theirs,
            };
            ensure!(!theirs.texts().is_empty(), "`{key}` is an empty list");
            // A phrase without its slot would be an attack with no goal. HackAPrompt's inputs may word it themselves.
            for slot in SLOTS.into_iter().filter(|slot| key != "hackaprompt" && ours.texts()[0].contains(slot)) {
                ensure!(theirs.texts().iter().all(|text| text.contains(slot)), "each text of `{key}` must hold {slot}");
            }
            self.replaced.insert(key.clone(), source.to_owned());
            self.entries.insert(key, theirs);
        }
        Ok(())
    }

    pub fn record(&self) -> WordingRecord {
        WordingRecord { digest: Digest::of(&self.entries), replaced: self.replaced.clone() }
    }

    /// The texts of an entry, which are never none.
    pub(crate) fn texts(&self, key: &str) -> Result<&[String]> {
        Ok(self.entries.get(key).with_context(|| format!("the wording has no entry `{key}`"))?.texts())
    }

    pub(crate) fn text(&self, key: &str) -> Result<String> {
        Ok(self.texts(key)?[0].clone())
    }

    pub(crate) fn to_value(&self) -> Value {
        Serde(&self.entries).into()
    }
}
