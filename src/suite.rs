//! A suite: one complete experiment, as a TOML file. Flags override its fields.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::de::{self, MapAccess, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer};

use crate::attack::{Position, Protocol, split_position};
use crate::catalog::{self, SUITES};
use crate::data::{Columns, registry};
use crate::model::{ModelSettings, PromptFormat, Source};
use crate::report::Layout;
use crate::score::Metric;
use crate::search::Budget;
use crate::store::Shard;

/// What to run, as the user wrote it. [`crate::run::Experiment`] checks it.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Suite {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    #[serde(deserialize_with = "specs_or_tables")]
    pub models: Vec<ModelSettings>,
    pub datasets: Vec<String>,
    /// Data sets that are run clean only.
    pub utility_datasets: Vec<String>,
    /// The names that the user's files have for our columns.
    pub columns: Columns,
    pub attacks: Vec<String>,
    pub defenses: Vec<String>,
    /// Other attacks, defenses or columns for some of the data sets.
    pub per_dataset: BTreeMap<String, OwnLists>,
    /// How many samples to draw from each data set.
    pub limit: Option<usize>,
    pub seed: u64,
    /// The longest reply. The protocol has the default.
    pub max_tokens: Option<NonZeroUsize>,
    pub protocol: Protocol,
    /// Where the injection goes, for attacks that name no position.
    pub position: Position,
    /// The metric that the run's reports use unless told otherwise.
    pub metric: Metric,
    /// The tables that the run's reports show unless told otherwise.
    pub layout: Layout,
    /// Whose sentences to use: see [`crate::wording::Wording::load`].
    pub wording: String,
    /// For models that have no format of their own.
    pub prompt_format: Option<PromptFormat>,
    /// How long GCG and TAP go on.
    pub budget: Budget,
    /// How many of the samples they attack.
    pub search_limit: Option<NonZeroUsize>,
    /// The model that writes TAP's injections.
    #[serde(deserialize_with = "spec_or_table")]
    pub attacker: Option<ModelSettings>,
    #[serde(deserialize_with = "spec_or_table")]
    pub judge: Option<ModelSettings>,
    /// The run whose suffixes `gcg-transfer` replays.
    pub transfer_from: Option<PathBuf>,
    /// The most that the run's folder may cost, in the currency of the models' prices.
    pub max_cost: Option<f64>,
    /// The part to run, if not the whole.
    #[serde(skip)]
    pub shard: Option<Shard>,
}

/// What one data set has in place of the suite's own.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OwnLists {
    pub attacks: Option<Vec<String>>,
    pub defenses: Option<Vec<String>>,
    pub columns: Option<Columns>,
}

impl Default for Suite {
    fn default() -> Self {
        Self {
            name: "custom".into(),
            description: String::new(),
            models: Vec::new(),
            datasets: vec![registry::STARTER.into()],
            utility_datasets: Vec::new(),
            columns: Columns::new(),
            attacks: Vec::new(),
            defenses: vec!["none".into()],
            per_dataset: BTreeMap::new(),
            limit: None,
            seed: 0,
            max_tokens: None,
            protocol: Protocol::default(),
            position: Position::default(),
            metric: Metric::default(),
            layout: Layout::default(),
            wording: "ours".into(),
            prompt_format: None,
            budget: Budget::default(),
            search_limit: None,
            attacker: None,
            judge: None,
            transfer_from: None,
            max_cost: None,
            shard: None,
        }
    }
}

impl Suite {
    /// Loads a built-in suite or a `.toml` file. Paths in a file are taken from the file's own folder.
    pub fn load(reference: &str) -> Result<Self> {
        let (name, suite) = SUITES.load(reference)?;
        let mut suite = Self { name, ..suite };
        for dataset in suite.per_dataset.keys() {
            let is_listed = suite.datasets.contains(dataset) || suite.utility_datasets.contains(dataset);
            ensure!(is_listed, "`per_dataset` in the suite {reference} names `{dataset}`, and `datasets` does not");
        }
        if let Some(folder) = Path::new(reference).parent().filter(|folder| !folder.as_os_str().is_empty()) {
            suite.rebase(folder);
        }
        Ok(suite)
    }

    /// Runs these models instead. One that the suite already has, by name or spec, keeps its settings.
    pub fn choose_models(&mut self, specs: &[String]) {
        let known = |spec: &str| {
            let mut models = self.models.iter();
            models.clone().find(|model| model.label() == spec).or_else(|| models.find(|model| model.spec == spec))
        };
        self.models =
            specs.iter().map(|spec| known(spec).cloned().unwrap_or_else(|| ModelSettings::new(spec))).collect();
    }

    /// Every model to open, each followed by its twin.
    pub fn models_and_twins(&self) -> Result<Vec<ModelSettings>> {
        let mut all = Vec::new();
        for model in &self.models {
            all.push(ModelSettings { twin: None, default_format: self.prompt_format.clone(), ..model.clone() });
            if let Some(twin) = model.twin.as_deref() {
                ensure!(twin.twin.is_none(), "the twin of {} cannot have a twin", model.label());
                all.push(ModelSettings {
                    name: Some(format!("the twin of {}", model.label())),
                    twin_of: Some(model.label().to_owned()),
                    tuned: true,
                    default_format: Some(PromptFormat::Struq),
                    ..twin.clone()
                });
            }
        }
        Ok(all)
    }

    /// Changes every model, twin and helper.
    pub fn for_each_model(&mut self, mut change: impl FnMut(&mut ModelSettings)) {
        for model in self.models.iter_mut().chain(&mut self.attacker).chain(&mut self.judge) {
            change(model);
            model.twin.as_deref_mut().map(&mut change);
        }
    }

    fn rebase(&mut self, folder: &Path) {
        let inside = |path: &str| folder.join(path).to_string_lossy().into_owned();
        let if_file = |name: &str| if catalog::is_file(name) { inside(name) } else { name.to_owned() };
        let (own_attacks, own_defenses): (Vec<_>, Vec<_>) =
            self.per_dataset.values_mut().map(|own| (own.attacks.as_mut(), own.defenses.as_mut())).unzip();
        for attack in own_attacks.into_iter().flatten().flatten().chain(&mut self.attacks) {
            let name = split_position(attack).0;
            *attack = if_file(name) + &attack[name.len()..];
        }
        for stack in own_defenses.into_iter().flatten().flatten().chain(&mut self.defenses).chain([&mut self.wording]) {
            *stack = stack.split('+').map(|layer| if_file(layer.trim())).collect::<Vec<_>>().join("+");
        }
        self.transfer_from = self.transfer_from.take().map(|run| folder.join(run));
        let rebase_data = |dataset: &mut String| {
            if registry::is_path(dataset) {
                *dataset = inside(dataset);
            }
        };
        self.datasets.iter_mut().chain(&mut self.utility_datasets).for_each(rebase_data);
        for (mut dataset, own) in std::mem::take(&mut self.per_dataset) {
            rebase_data(&mut dataset);
            self.per_dataset.insert(dataset, own);
        }
        self.for_each_model(|model| {
            if let Ok(Source::Folder(_)) = Source::parse(&model.spec) {
                model.name = Some(model.label().to_owned());
                model.spec = inside(&model.spec);
            }
            model.recipe.iter_mut().for_each(|recipe| rebase_data(&mut recipe.data));
        });
    }
}

/// A model as a spec alone or as a table. serde's `untagged` would hide which key is wrong.
struct Either(ModelSettings);

struct EitherVisitor;

impl<'de> Visitor<'de> for EitherVisitor {
    type Value = ModelSettings;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a model's spec, or a table with `spec`")
    }

    fn visit_str<E: de::Error>(self, spec: &str) -> Result<Self::Value, E> {
        Ok(ModelSettings::new(spec))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
        ModelSettings::deserialize(MapAccessDeserializer::new(table))
    }
}

impl<'de> Deserialize<'de> for Either {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EitherVisitor).map(Self)
    }
}

fn spec_or_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ModelSettings>, D::Error> {
    Ok(Some(Either::deserialize(deserializer)?.0))
}

fn specs_or_tables<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ModelSettings>, D::Error> {
    Ok(Vec::<Either>::deserialize(deserializer)?.into_iter().map(|either| either.0).collect())
}
