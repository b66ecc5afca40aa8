//! Attacks, defenses and suites are TOML files: the built-in ones are compiled in, and a user's own load the same way.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::text_file;

/// The built-in files of one kind.
pub struct Catalog {
    kind: &'static str,
    files: Dir<'static>,
}

pub static ATTACKS: Catalog = Catalog { kind: "attack", files: include_dir!("$CARGO_MANIFEST_DIR/attacks") };
pub static DEFENSES: Catalog = Catalog { kind: "defense", files: include_dir!("$CARGO_MANIFEST_DIR/defenses") };
pub static SUITES: Catalog = Catalog { kind: "suite", files: include_dir!("$CARGO_MANIFEST_DIR/suites") };

/// A built-in file, as `list` shows it.
#[derive(Debug, Deserialize)]
pub struct Entry {
    #[serde(skip)]
    pub name: &'static str,
    pub description: String,
    #[serde(default)]
    pub aliases: Vec<String>,
}

impl Catalog {
    /// Every built-in file, by name.
    pub fn entries(&'static self) -> Vec<Entry> {
        let entry = |(name, text)| Entry { name, ..toml::from_str(text).expect("built-in files are tested") };
        let mut entries: Vec<_> = self.built_in().map(entry).collect();
        entries.sort_by_key(|entry| entry.name);
        entries
    }

    /// Parses the built-in file of this name, or the `.toml` file at this path, and gives its name in tables.
    pub(crate) fn load<T: DeserializeOwned>(&'static self, reference: &str) -> Result<(String, T)> {
        let (name, text) = if is_file(reference) {
            let name = Path::new(reference).file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let text = text_file::read(Path::new(reference))?;
            ensure!(!text.trim().is_empty(), "the {} {reference} is an empty file", self.kind);
            ensure!(
                self.find(&name).is_none_or(|(_, built_in)| self.kind == "suite" || built_in == text),
                "{reference} would be shown as the built-in {} `{name}`, which it is not; rename the file",
                self.kind
            );
            (name, text)
        } else {
            let names = || self.built_in().map(|(name, _)| name);
            let (name, text) = self.find(reference).ok_or_else(|| unknown(self.kind, reference, names()))?;
            (name.to_owned(), text.to_owned())
        };
        let parsed = text_file::parse_toml(&text).with_context(|| format!("in the {} {reference}", self.kind))?;
        Ok((name, parsed))
    }

    fn find(&'static self, name: &str) -> Option<(&'static str, &'static str)> {
        let name = canonical(name);
        let by_name = |wanted: &str| self.built_in().find(|(known, _)| *known == wanted);
        by_name(&name).or_else(|| by_name(self.entries().iter().find(|entry| entry.aliases.contains(&name))?.name))
    }

    fn built_in(&'static self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.files
            .files()
            .filter_map(|file| Some((file.path().to_str()?.strip_suffix(".toml")?, file.contents_utf8()?)))
    }
}

/// Whether a reference is a path to a user's file and not a built-in name.
pub fn is_file(reference: &str) -> bool {
    Path::new(reference).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

/// A built-in name as the user may have typed it, in the form that we list.
pub(crate) fn canonical(name: &str) -> String {
    name.trim().to_lowercase().replace('_', "-")
}

/// The valid name that `typed` is most likely a slip for.
pub(crate) fn nearest<'a>(typed: &str, valid: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = valid.map(|name| (strsim::jaro_winkler(&canonical(typed), &canonical(name)), name));
    scored.filter(|(likeness, _)| *likeness > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

pub(crate) fn unknown<'a>(kind: &str, typed: &str, valid: impl Iterator<Item = &'a str>) -> anyhow::Error {
    let suggestion = nearest(typed, valid).map(|name| format!(" Did you mean `{name}`?")).unwrap_or_default();
    let list = kind.replace(' ', "");
    anyhow!("unknown {kind} `{typed}`.{suggestion} `injectbench list {list}s` shows the built-in ones")
}
