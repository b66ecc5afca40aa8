//! A run's settings by name, and how two runs differ in them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Manifest;

/// Each as a value or a hash.
pub type Settings = BTreeMap<String, String>;

impl Manifest {
    /// Everything that bears on the outcomes.
    pub fn settings(&self) -> Settings {
        let plain = [
            ("injectbench's version", self.version.clone()),
            ("the seed", self.seed.to_string()),
            ("max_tokens", self.max_tokens.to_string()),
            ("the protocol", self.protocol.to_string()),
            ("the wording", self.wording.digest.to_string()),
        ];
        let models = self.models.iter().map(|it| (format!("the model {}", it.name), it.helper_digest()));
        let datasets = self.datasets.iter().map(|it| (format!("the samples of {}", it.name), it.digest));
        let defenses = self.defenses.iter().map(|it| (format!("the defense {}", it.name), it.digest));
        let hashed = models.chain(datasets).chain(defenses).map(|(name, digest)| (name, digest.to_string()));
        let budgets = self.searches.iter().map(|it| (format!("the budget of {}", it.attack), it.budget.clone()));
        plain.map(|(name, value)| (name.to_owned(), value)).into_iter().chain(hashed).chain(budgets).collect()
    }
}

/// A setting that two runs do not share.
#[derive(Debug, Clone, Serialize)]
pub struct Difference {
    pub setting: String,
    pub base: Option<String>,
    pub new: Option<String>,
}

impl Difference {
    pub fn between(base: &Settings, new: &Settings) -> Vec<Self> {
        let names: BTreeSet<_> = base.keys().chain(new.keys()).collect();
        let difference = |name: &String| {
            let [base, new] = [base, new].map(|side| side.get(name).cloned());
            (base != new).then(|| Self { setting: name.clone(), base, new })
        };
        names.into_iter().filter_map(difference).collect()
    }

    pub fn describe(&self) -> String {
        let is_hash = |value: &String| value.len() == 32 && value.bytes().all(|byte| byte.is_ascii_hexdigit());
        match (&self.base, &self.new) {
            (Some(base), Some(new)) if !is_hash(base) => format!("{} (from {base} to {new})", self.setting),
            (Some(_), Some(_)) => self.setting.clone(),
            (None, _) => format!("{} (new only)", self.setting),
            (_, None) => format!("{} (base only)", self.setting),
        }
    }
}
