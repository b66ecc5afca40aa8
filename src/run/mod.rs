//! Runs an experiment: checks everything, plans every trial, then does those that the folder lacks.

mod design;
mod execute;
mod plan;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use design::Design;
pub use plan::Estimate;

use crate::Observer;
use crate::model::{self, Model, ModelSettings, Profile, Source, TurnMarkers};
use crate::store::RunWriter;
use crate::suite::Suite;
use crate::train::Record;
use plan::Plan;

/// A checked design, and the models to run it on.
pub struct Experiment {
    pub design: Design,
    pub models: Vec<Box<dyn Model>>,
}

impl Experiment {
    /// Checks a suite, gets its data and models, and trains those that have a recipe. A wrong name shows before any
    /// model is downloaded, and any other mistake before one is trained.
    pub async fn prepare(suite: &Suite, observer: &mut impl Observer) -> Result<Self> {
        let design = Design::new(suite).await?;
        let settings = models_needed(suite, &design)?;
        let profiles = assumed_profiles(&settings)?;
        if settings.iter().any(|model| model.recipe.is_some()) {
            Plan::new(&design, profiles)?;
        } else {
            plan::answerers(&design, &profiles)?;
        }
        let mut models = Vec::new();
        for settings in &settings {
            models.push(model::open(settings, &design.wording, observer).await?);
        }
        Ok(Self { design, models })
    }

    /// Counts a suite's trials and tokens. No model is downloaded, trained, loaded or called.
    pub async fn estimate(suite: &Suite) -> Result<Estimate> {
        let design = Design::new(suite).await?;
        Ok(Plan::new(&design, assumed_profiles(&models_needed(suite, &design)?)?)?.estimate())
    }

    /// Does every trial that `folder` has no result for. A trial's failure is recorded there, and is no error here.
    pub async fn run(self, folder: &Path, observer: &mut impl Observer) -> Result<()> {
        let plan = Plan::new(&self.design, self.models.iter().map(|model| model.profile().clone()).collect())?;
        let mut writer = RunWriter::open(folder, &plan.manifest)?;
        let finished = std::mem::take(&mut writer.finished);
        let keys = || plan.manifest.cells.iter().flat_map(|cell| &cell.trials);
        let (planned, done) = (keys().count(), keys().filter(|key| finished.contains(key)).count());

        self.design.remarks().iter().for_each(|remark| observer.notice(remark));
        if finished.len() > done {
            observer.notice(&format!(
                "{} finished trials in this folder belong to other settings: they are kept, and left out of its reports",
                finished.len() - done
            ));
        }
        if writer.damaged_lines > 0 {
            observer.notice(&format!("{} lines of the log cannot be read, and are passed over", writer.damaged_lines));
        }
        observer.start(planned, planned - done);

        // Each model is dropped in its turn, so only one holds memory at a time.
        for (index, mut model) in self.models.into_iter().enumerate() {
            let mut missing = plan.trials_of(index).filter(|slot| !finished.contains(&slot.key)).peekable();
            if missing.peek().is_some() {
                model.load().with_context(|| format!("cannot load the model {}", model.profile().name))?;
                execute::run(&self.design, model.as_ref(), missing, &mut writer, observer).await?;
            }
        }
        writer.sync()
    }
}

/// A twin that no defense asks for is not downloaded or trained.
fn models_needed(suite: &Suite, design: &Design) -> Result<Vec<ModelSettings>> {
    let needs_twins = design.defenses.iter().any(|defense| defense.needs_tuned_model());
    Ok(suite.models_and_twins()?.into_iter().filter(|model| needs_twins || model.twin_of.is_none()).collect())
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
