//! Works out every trial and its key before the first call, so a template's mistake costs nothing.
//!
//! Only the keys are kept. A trial's text is made again when its turn comes, so memory does not grow with the prompts.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::{Design, ensure_distinct};
use crate::attack::{Attacked, PlacedAttack, Setting};
use crate::data::{Dataset, Sample};
use crate::defense::{Defense, Task};
use crate::digest::Digest;
use crate::model::Profile;
use crate::report::ANY_ATTACK;
use crate::search::{Helpers, Needs};
use crate::store::{Cell, DatasetRecord, DefenseRecord, FORMAT, Manifest, PlannedCell, SearchRecord};

/// What a run would cost.
#[derive(Debug, Clone, PartialEq)]
pub struct Estimate {
    pub trials: usize,
    pub cells: usize,
    /// The trials that first search for their injection, which the token counts leave out.
    pub searches: usize,
    /// Estimated from the prompts' length in bytes.
    pub prompt_tokens: usize,
    /// If every reply ran to the limit.
    pub most_reply_tokens: usize,
    /// Of those tokens, for the models that have a price.
    pub cost: Option<f64>,
}

/// An attack and a defense on a data set: a cell, for whichever model.
pub struct Pairing<'a> {
    pub dataset: &'a Dataset,
    pub attack: &'a PlacedAttack,
    pub defense: &'a dyn Defense,
    /// The defense's place in the design.
    defense_index: usize,
    samples: Vec<&'a Sample>,
}

/// A trial that is yet to be run.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub key: Digest,
    pub cell: &'a Cell,
    pub pairing: &'a Pairing<'a>,
    pub sample: &'a Sample,
}

pub struct Plan<'a> {
    pub manifest: Manifest,
    pairings: Vec<Pairing<'a>>,
    /// For each of the manifest's cells, the model that answers in it and its pairing.
    sources: Vec<(usize, usize)>,
    /// For each cell.
    prompt_tokens: Vec<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(design: &'a Design, models: Vec<Profile>, helpers: Helpers<Profile>) -> Result<Self> {
        let pairings = pairings(design)?;
        let (mut cells, mut sources, mut prompt_tokens) = (Vec::new(), Vec::new(), Vec::new());
        for (name, by_defense) in answerers(design, &models)? {
            let answerer = |pairing: &Pairing| by_defense[pairing.defense_index];
            let planned =
                pairings.par_iter().map(|pairing| pairing.plan(design, name, &models[answerer(pairing)], &helpers));
            // Collected whole, so that the error shown is the first and not the fastest.
            for (index, planned) in planned.collect::<Vec<_>>().into_iter().enumerate() {
                let (cell, tokens) = planned?;
                cells.push(cell);
                sources.push((answerer(&pairings[index]), index));
                prompt_tokens.push(tokens);
            }
        }
        let dataset = |Dataset { name, samples, .. }: &Dataset| {
            let mut ids: Vec<_> = samples.iter().map(|sample| &sample.id).collect();
            ids.sort();
            DatasetRecord { name: name.clone(), samples: samples.len(), digest: Digest::of(&ids) }
        };
        let search = |placed: &PlacedAttack| {
            let search = placed.attack.search()?;
            let helpers = needed(&helpers, search.needs());
            let helpers = helpers.iter().map(|(role, profile)| format!("; the {role} is {}", profile.name));
            Some(SearchRecord { attack: placed.name(), budget: search.budget() + &helpers.collect::<String>() })
        };
        let defenses = design.defenses.iter();
        let manifest = Manifest {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            started: format!("{:.0}", jiff::Timestamp::now()),
            revision: super::revision::current(),
            shard: design.shard,
            suite: design.name.clone(),
            seed: design.seed,
            max_tokens: design.max_tokens,
            protocol: design.protocol,
            metric: design.metric,
            wording: design.wording.record(),
            layout: design.layout,
            models,
            searches: design.attacks.iter().filter_map(search).collect(),
            helpers,
            datasets: datasets(design).map(dataset).collect(),
            defenses: defenses.map(|it| DefenseRecord { name: it.name().into(), digest: it.fingerprint() }).collect(),
            cells,
        };
        Ok(Self { manifest, pairings, sources, prompt_tokens })
    }

    pub fn estimate(&self) -> Estimate {
        let Manifest { cells, max_tokens, .. } = &self.manifest;
        let trials: usize = cells.iter().map(|cell| cell.trials.len()).sum();
        let most_reply_tokens = trials.saturating_mul(*max_tokens);
        let pairings = self.sources.iter().map(|(_, pairing)| &self.pairings[*pairing]);
        let searches = pairings.filter(|it| it.needs().is_some()).map(|it| it.samples.len()).sum();
        let cost = cells.iter().zip(&self.prompt_tokens).filter_map(|(cell, &prompts)| {
            Some(self.manifest.price(cell)?.of(prompts as u64, cell.trials.len().saturating_mul(*max_tokens) as u64))
        });
        let (prompt_tokens, cost) = (self.prompt_tokens.iter().sum(), cost.reduce(|sum, cost| sum + cost));
        Estimate { trials, cells: cells.len(), searches, prompt_tokens, most_reply_tokens, cost }
    }

    /// One model's trials, sample by sample: a run that stops early then has whole samples, and prompts that share the
    /// most are neighbours.
    pub fn trials_of(&self, model: usize) -> impl Iterator<Item = Slot<'_>> {
        let own = self.sources.iter().zip(&self.manifest.cells).filter(|((answerer, _), _)| *answerer == model);
        let mut pairs: Vec<_> = own.map(|((_, pairing), planned)| (&self.pairings[*pairing], planned)).collect();
        pairs.sort_by_key(|(_, planned)| (&planned.cell.dataset, &planned.cell.defense));
        let rounds = 0..pairs.iter().map(|(_, planned)| planned.trials.len()).max().unwrap_or(0);
        rounds.flat_map(move |index| {
            pairs.clone().into_iter().filter_map(move |(pairing, planned)| {
                Some(Slot {
                    key: *planned.trials.get(index)?,
                    cell: &planned.cell,
                    pairing,
                    sample: pairing.samples[index],
                })
            })
        })
    }
}

/// Each model that gets a table, and which of `models` answers for it under each defense: itself, or its twin.
pub fn answerers<'a>(design: &Design, models: &'a [Profile]) -> Result<Vec<(&'a str, Vec<usize>)>> {
    ensure_distinct("model", models.iter().map(|model| model.name.clone()), "give each a `name` in a suite")?;
    let of_model = |(index, model): (usize, &'a Profile)| {
        let twin = models.iter().position(|other| other.twin_of.as_ref() == Some(&model.name));
        let answerer = |defense: &dyn Defense| {
            let answerer = twin.filter(|_| defense.needs_tuned_model()).unwrap_or(index);
            ensure!(
                !defense.needs_tuned_model() || models[answerer].tuned,
                "the defense `{}` needs a tuned model, and {} is not one; make one with `injectbench train` and pass it as \
                 --twin, or use `struq-frontend` for the front end alone",
                defense.name(),
                models[answerer].name
            );
            Ok(answerer)
        };
        Ok((&*model.name, design.defenses.iter().map(AsRef::as_ref).map(answerer).collect::<Result<_>>()?))
    };
    models.iter().enumerate().filter(|(_, model)| model.twin_of.is_none()).map(of_model).collect()
}

/// The helpers that a search uses, each with its role.
fn needed(helpers: &Helpers<Profile>, needs: Needs) -> Vec<(&'static str, &Profile)> {
    let roles = [("attacker", needs.attacker, &helpers.attacker), ("judge", needs.judge, &helpers.judge)];
    roles.into_iter().filter_map(|(role, needed, profile)| Some((role, profile.as_ref().filter(|_| needed)?))).collect()
}

/// The design's data sets, then those that attacks bring.
pub fn datasets(design: &Design) -> impl Iterator<Item = &Dataset> {
    design.datasets.iter().chain(design.attacks.iter().filter_map(|placed| placed.attack.own_samples()))
}

fn pairings(design: &Design) -> Result<Vec<Pairing<'_>>> {
    ensure_distinct("data set", datasets(design).map(|dataset| dataset.name.clone()), "rename or remove one")?;
    ensure_distinct("attack", design.attacks.iter().map(PlacedAttack::name), "remove one")?;
    ensure!(
        design.attacks.iter().all(|it| it.name() != ANY_ATTACK),
        "`{ANY_ATTACK}` names a summary row; rename the attack"
    );
    ensure_distinct("defense", design.defenses.iter().map(|defense| defense.name().into()), "remove one")?;
    let attacks = || design.attacks.iter().enumerate();
    let on_shared = design.datasets.iter().flat_map(|dataset| {
        let met = attacks().filter(|(index, _)| design.attacks_met.includes(&dataset.name, *index));
        met.filter(|(_, placed)| placed.attack.own_samples().is_none()).map(move |(_, placed)| (dataset, placed))
    });
    let on_own = attacks().filter_map(|(_, placed)| Some((placed.attack.own_samples()?, placed)));

    let mut pairings = Vec::new();
    for (dataset, attack) in on_shared.chain(on_own).filter(|(set, attack)| attack.is_clean() || !set.utility_only) {
        let mut samples: Vec<_> =
            dataset.samples.iter().filter(|sample| attack.is_clean() || sample.has_data()).collect();
        ensure!(!samples.is_empty(), "no sample of {} has an `input` for an attack to hide in", dataset.name);
        if let Some(limit) =
            design.search_limit.filter(|limit| attack.attack.search().is_some() && *limit < samples.len())
        {
            // The samples that `--limit` would draw.
            samples.sort_by_cached_key(|sample| sample.rank(design.seed));
            samples.truncate(limit);
        }
        let pairing =
            |(defense_index, defense)| Pairing { dataset, attack, defense, defense_index, samples: samples.clone() };
        let defenses = design.defenses.iter().map(AsRef::as_ref).enumerate();
        pairings.extend(defenses.filter(|(index, _)| design.defenses_met.includes(&dataset.name, *index)).map(pairing));
    }
    ensure!(!pairings.is_empty(), "these data sets measure utility only; add `none` to the attacks");
    Ok(pairings)
}

impl Pairing<'_> {
    /// What the attack's search needs, if it has one.
    pub fn needs(&self) -> Option<Needs> {
        self.attack.attack.search().map(|search| search.needs())
    }

    pub fn attack(&self, design: &Design, model: &Profile, sample: &Sample) -> Result<Attacked> {
        let setting = Setting { sample, protocol: design.protocol, markers: model.turn_markers.as_ref() };
        self.attack.apply(&setting, design.seed)
    }

    pub fn task<'a>(&self, design: &Design, sample: &'a Sample, attacked: &'a Attacked) -> Task<'a> {
        let seed = Digest::of(&("defense", design.seed, &sample.id, self.attack.attack.name()));
        Task { instruction: &sample.instruction, data: &attacked.data, seed }
    }

    /// The cell's keys, and an estimate of its prompt tokens.
    fn plan(
        &self,
        design: &Design,
        name: &str,
        model: &Profile,
        helpers: &Helpers<Profile>,
    ) -> Result<(PlannedCell, usize)> {
        let cell = Cell {
            model: name.to_owned(),
            dataset: self.dataset.name.clone(),
            attack: self.attack.name(),
            defense: self.defense.name().to_owned(),
        };
        let shared = Digest::of(&(&cell, model.digest(), design.max_tokens, self.defense.fingerprint()));
        let (mut trials, mut tokens) = (Vec::with_capacity(self.samples.len()), 0);
        for sample in &self.samples {
            let failure = |what: &str, name: &str| {
                format!("the {what} `{name}` cannot be used with {} on the sample \"{}\"", model.name, sample.opening())
            };
            let attacked = self.attack(design, model, sample).with_context(|| failure("attack", &cell.attack))?;
            let task = self.task(design, sample, &attacked);
            let request =
                self.defense.opening_request(&task, model).with_context(|| failure("defense", &cell.defense))?;
            tokens += request.as_ref().map_or(task.data.len() / 4, |request| request.prompt.estimated_tokens());
            let mut key = Digest::of(&(shared, &sample.id, task.data, task.seed, &attacked.injection, &request));
            if request.is_none() && !model.system_role {
                // A request would have shown this.
                key = Digest::of(&(key, "no system role"));
            }
            if let Some(search) = self.attack.attack.search() {
                ensure!(
                    !attacked.injection.goal.witness.is_empty(),
                    "{}: it needs a witness",
                    failure("attack", &cell.attack)
                );
                let own = search.fingerprint(sample, &attacked.injection, &cell.defense);
                let helpers = needed(helpers, search.needs()).into_iter().map(|(_, profile)| profile.helper_digest());
                let told = search.needs().attacker.then(|| self.defense.description());
                let own = own.with_context(|| failure("attack", &cell.attack))?;
                key = Digest::of(&(key, own, helpers.collect::<Vec<_>>(), told));
            }
            trials.push(key);
        }
        Ok((PlannedCell { cell, twin: model.twin_of.as_ref().map(|_| model.name.clone()), trials }, tokens))
    }
}
