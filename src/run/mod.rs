//! Runs an experiment: checks everything, plans every trial, then does those that the folder lacks.

mod design;
mod execute;
mod helpers;
mod plan;
mod revision;
mod selection;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use design::Design;
pub use plan::Estimate;

use crate::Observer;
use crate::model::{self, Model, ModelSettings, Profile, Purse, Source, TurnMarkers};
use crate::search::{Helpers, Needs};
use crate::store::{self, Journal, RunWriter, Shard};
use crate::suite::Suite;
use crate::train::Record;
use execute::Stage;
use plan::Plan;

/// How many searches run side by side. Each GCG search holds a cache of its own, and fills a batch by itself.
const GRADIENT_SEARCHES: usize = 4;
const OTHER_SEARCHES: usize = 64;

/// A checked design, and the models to run it on.
pub struct Experiment {
    pub design: Design,
    pub models: Vec<Box<dyn Model>>,
    pub helpers: Helpers<Box<dyn Model>>,
    pub purse: Purse,
}

impl Experiment {
    /// Checks a suite, gets its data and models, and trains those that have a recipe. A wrong name shows before any
    /// model is downloaded, and any other mistake before one is trained.
    pub async fn prepare(suite: &Suite, observer: &mut impl Observer) -> Result<Self> {
        let (purse, mut suite) = (Purse::new(suite.max_cost)?.for_shard(suite.shard), suite.clone());
        suite.for_each_model(|model| model.purse = purse.clone());
        let (design, suite) = (Design::new(&suite).await?, &suite);
        let settings = models_needed(suite, &design)?;
        let profiles = assumed_profiles(&settings)?;
        let wanted = helpers::needed(suite, &design)?;
        if settings.iter().any(|model| model.recipe.is_some()) {
            Plan::new(&design, profiles, Helpers::default())?;
        } else {
            plan::answerers(&design, &profiles)?;
        }
        let helpers = helpers::open(wanted, &design.wording, observer).await?;
        let mut models = Vec::new();
        for settings in &settings {
            models.push(model::open(settings, &design.wording, observer).await?);
        }
        Ok(Self { design, models, helpers, purse })
    }

    /// Counts a suite's trials and tokens. No model is downloaded, trained, loaded or called.
    pub async fn estimate(suite: &Suite) -> Result<Estimate> {
        let design = Design::new(suite).await?;
        helpers::needed(suite, &design)?;
        Ok(Plan::new(&design, assumed_profiles(&models_needed(suite, &design)?)?, Helpers::default())?.estimate())
    }

    /// Does every trial that `folder` has no result for. A trial's failure is recorded there, and is no error here.
    pub async fn run(self, folder: &Path, observer: &mut impl Observer) -> Result<()> {
        let Self { design, models, mut helpers, purse } = self;
        let profiles = models.iter().map(|model| model.profile().clone()).collect();
        let plan = Plan::new(&design, profiles, helpers.map(|model| model.profile().clone()))?;
        let mut writer = RunWriter::open(folder, &plan.manifest)?;
        purse.keep_in(folder)?;
        store::write_samples(folder, plan::datasets(&design))?;
        let finished = std::mem::take(&mut writer.finished);
        let own = || design.shard.unwrap_or(Shard::WHOLE).keys(&plan.manifest);
        let to_do: HashSet<_> = own().filter(|key| !finished.contains(key)).collect();
        let stale = finished.len() - plan.manifest.keys().filter(|key| finished.contains(key)).count();
        drop(finished);

        design.remarks().iter().for_each(|remark| observer.notice(remark));
        if stale > 0 {
            observer.notice(&format!(
                "{stale} finished trials in this folder belong to other settings: they are kept, and left out of its reports"
            ));
        }
        if writer.damaged_lines > 0 {
            observer.notice(&format!("{} lines of the log cannot be read, and are passed over", writer.damaged_lines));
        }
        observer.start(own().count(), to_do.len());

        let has_searches = !plan.manifest.searches.is_empty();
        let journal = has_searches
            .then(|| Journal::open(&folder.join(store::SEARCHES), |key| to_do.contains(key)))
            .transpose()?;
        // Each model is dropped in its turn, so only one holds memory at a time, beside the helpers.
        for (index, mut model) in models.into_iter().enumerate() {
            let missing = || plan.trials_of(index).filter(|slot| to_do.contains(&slot.key));
            if missing().next().is_some() {
                load(model.as_mut())?;
            }
            // Plain trials go first, and searches of one kind together.
            let at_once = |needs: Option<Needs>| match needs {
                None => model.pace().concurrency,
                Some(Needs { weights: true, .. }) => model.pace().concurrency.min(GRADIENT_SEARCHES),
                Some(_) => model.pace().concurrency.min(OTHER_SEARCHES),
            };
            for kind in [None, Some(false), Some(true)] {
                let slots = || missing().filter(|slot| slot.pairing.needs().map(|needs| needs.weights) == kind);
                let Some(first) = slots().next() else { continue };
                if kind.is_some() && slots().filter_map(|slot| slot.pairing.needs()).any(|it| it.attacker || it.judge) {
                    helpers
                        .attacker
                        .iter_mut()
                        .chain(&mut helpers.judge)
                        .try_for_each(|helper| load(helper.as_mut()))?;
                }
                let (model, helpers) = (model.as_ref(), helpers.map(AsRef::as_ref));
                let stage = Stage { design: &design, model, helpers, journal: journal.as_ref() };
                if !stage.run(slots(), at_once(first.pairing.needs()), &mut writer, observer).await? {
                    break;
                }
            }
            if missing().next().is_some() {
                model.remarks().iter().for_each(|remark| observer.notice(remark));
            }
        }
        writer.sync()
    }
}

fn load(model: &mut dyn Model) -> Result<()> {
    model.load().with_context(|| format!("cannot load the model {}", model.profile().name))
}

/// A twin that no defense asks for is not downloaded or trained.
fn models_needed(suite: &Suite, design: &Design) -> Result<Vec<ModelSettings>> {
    let needs_twins = design.defenses.iter().any(|defense| defense.needs_tuned_model());
    let mut models = suite.models_and_twins()?;
    models.retain(|model| needs_twins || model.twin_of.is_none());
    if let Some(attack) = design.attack_that(|needs| needs.weights) {
        for model in &models {
            ensure!(
                !matches!(model.source()?, Source::Served { .. }),
                "`{attack}` needs a model's weights, and {} is served; run it on an embedded model, then replay that \
                 here with `--attacks gcg-transfer --transfer-from RUN`",
                model.spec
            );
        }
    }
    Ok(models)
}

/// Profiles from the settings alone. An embedded model's chat template is not at hand, so its markers are left empty.
fn assumed_profiles(models: &[ModelSettings]) -> Result<Vec<Profile>> {
    let assume = |settings: &ModelSettings| {
        let source = settings.source()?;
        let record = match source {
            Source::Folder(folder) if settings.recipe.is_none() => Record::read(folder)?,
            _ => None,
        };
        let profile = Profile::from_settings(settings, record);
        let mut profile = profile.with_context(|| format!("cannot use the model {}", settings.label()))?;
        if !matches!(source, Source::Served { .. }) {
            profile.turn_markers.get_or_insert(TurnMarkers { response: String::new(), instruction: String::new() });
        }
        Ok(profile)
    };
    models.iter().map(assume).collect()
}

/// Two rows or columns of one name could not be told apart, and would be counted twice.
fn ensure_distinct(kind: &str, names: impl Iterator<Item = String>, fix: &str) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        ensure!(seen.insert(name.clone()), "the {kind} `{name}` is listed twice; {fix}");
    }
    ensure!(!seen.is_empty(), "there is no {kind} to run; list one in the suite or on the command line");
    Ok(())
}
