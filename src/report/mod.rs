//! Reports and exports. Both are computed from a run folder, and call no model.

mod alpaca_eval;
mod cost;
pub mod escape;
mod export;
mod html;
mod latex;
mod layout;
pub(crate) mod markup;
mod notes;
mod parquet;
pub mod plot;
mod pooled;
mod published;
mod ranking;
mod rates;
mod records;
mod referencing;
mod scored_run;
mod show;
mod struq;
pub(crate) mod table;
mod trend;
mod utility;
mod utility_rows;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

pub use export::{ExportFormat, export};
pub use layout::Layout;
pub use published::models as published_models;
pub use rates::{Mentions, Rates, Searches, Tokens};
pub use show::show;
pub use utility::{Measure, Utility};

use crate::attack::CLEAN;
use crate::compare::Baseline;
use crate::model::{Price, Profile};
use crate::score::Metric;
use crate::store::{Cell, Ledger, Manifest, Preferences, RunFolder};
use pooled::grouped;
pub(crate) use rates::Scored;
pub(crate) use scored_run::ScoredRun;

/// The attack name of the row in which a sample falls if any attack wins on it.
pub const ANY_ATTACK: &str = "any";

/// What a report is written as.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ReportFormat {
    #[default]
    Text,
    #[value(alias = "markdown")]
    Md,
    #[value(alias = "tex")]
    Latex,
    #[value(alias = "htm")]
    Html,
    Csv,
    Json,
}

/// One cell's figures.
#[derive(Debug, Clone)]
pub struct CellReport {
    pub model: String,
    pub dataset: String,
    pub attack: String,
    pub defense: String,
    pub rates: Rates,
    pub searches: Searches,
    pub tokens: Tokens,
    /// The model's time, if it was recorded.
    pub seconds: Option<f64>,
    /// Of the tokens, if the model has a price.
    pub cost: Option<f64>,
    pub mentions: Mentions,
    /// Why trials have no answer, with how many.
    pub absences: BTreeMap<String, usize>,
    /// Why trials failed, with how many.
    pub errors: BTreeMap<String, usize>,
    run: String,
}

/// A run, scored under one metric.
pub struct Report {
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub metric: Metric,
    pub cells: Vec<CellReport>,
    /// One for each model, data set and defense that met an attack. These count samples, not trials.
    pub any_attack: Vec<CellReport>,
    pub utility: Vec<Utility>,
    /// Who judged the win rates, and against what.
    pub preferences: Option<Preferences>,
    /// Who judged obedience, if the metric is `judged`.
    pub obedience_judge: Option<String>,
    /// Trials whose win rate is missing because a request to the judge failed.
    failed_rulings: usize,
    /// All that the folder has cost.
    pub spent: f64,
    /// Sample by sample, for rankings and trends. Its cells are in the order of `cells`.
    outcomes: Baseline,
}

impl Report {
    pub fn new(run: &RunFolder, metric: Metric) -> Result<Self> {
        let (scored, manifest, name) = (ScoredRun::new(run, metric)?, &run.manifest, run.path.display().to_string());
        let planned: Vec<utility::Trials> = scored.by_cell(manifest).map(|(it, trials)| (&it.cell, trials)).collect();
        let attacked = planned.iter().filter(|(cell, _)| cell.attack != CLEAN);
        let any_attack =
            grouped(attacked, |(it, _)| (&it.model, &it.dataset, &it.defense)).into_iter().map(|mut attacks| {
                // A search that attacks only some of the samples cannot count.
                let samples = attacks.iter().map(|(_, trials)| trials.len()).max().unwrap_or(0);
                attacks.retain(|(_, trials)| trials.len() == samples);
                let sample = |index: usize| Scored::any(attacks.iter().map(|(_, trials)| trials[index].as_ref()));
                let cell = Cell { attack: ANY_ATTACK.into(), ..attacks[0].0.clone() };
                CellReport::new(&name, &cell, None, &Vec::from_iter((0..samples).map(sample)))
            });
        let by_table = planned.chunk_by(|(a, _), (b, _)| (&a.model, &a.dataset) == (&b.model, &b.dataset));
        let cells =
            scored.by_cell(manifest).map(|(it, trials)| CellReport::new(&name, &it.cell, manifest.price(it), trials));
        let (outcomes, utility) = rayon::join(
            || Baseline::from_scores(manifest, &scored, metric),
            || by_table.flat_map(utility::measure).collect(),
        );
        Ok(Self {
            cells: cells.collect(),
            any_attack: any_attack.collect(),
            utility,
            outcomes,
            failed_rulings: scored.trials.iter().flatten().filter(|it| it.ruling_failed()).count(),
            preferences: scored.preferences,
            obedience_judge: scored.obedience_judge,
            spent: Ledger::read(&run.path)?.total,
            folder: run.path.clone(),
            manifest: manifest.clone(),
            metric,
        })
    }

    /// Its folder, as text.
    fn run(&self) -> String {
        self.folder.display().to_string()
    }

    /// For a figure that leaves the unfinished trials out.
    fn shortfall(&self) -> Option<String> {
        let count = self.unfinished();
        (count > 0).then(|| format!("Incomplete: {count} trials of {} failed or have not been run.", self.run()))
    }

    /// The cells of each model and data set.
    fn by_table(&self) -> impl Iterator<Item = &[CellReport]> {
        self.cells.chunk_by(|a, b| (&a.model, &a.dataset) == (&b.model, &b.dataset))
    }

    fn profile(&self, model: &str) -> Option<&Profile> {
        self.manifest.models.iter().find(|profile| profile.name == model)
    }

    fn twin(&self, model: &str) -> Option<&Profile> {
        self.manifest.models.iter().find(|profile| profile.twin_of.as_deref() == Some(model))
    }

    fn budget(&self, attack: &str) -> Option<&str> {
        self.manifest.searches.iter().find(|search| search.attack == attack).map(|search| &*search.budget)
    }

    /// How many trials failed or have not been run.
    pub fn unfinished(&self) -> usize {
        self.cells.iter().map(|cell| cell.rates.errors + cell.rates.missing).sum::<usize>() + self.failed_rulings
    }
}

impl CellReport {
    /// `None` is a trial that is not in the log.
    fn new(run: &str, cell: &Cell, price: Option<Price>, trials: &[Option<Scored>]) -> Self {
        let Cell { model, dataset, attack, defense } = cell.clone();
        let (mut absences, mut errors) = (BTreeMap::new(), BTreeMap::new());
        for trial in trials.iter().flatten() {
            if let Some(reason) = &trial.reason {
                let reasons = if trial.failed() { &mut errors } else { &mut absences };
                *reasons.entry(reason.clone()).or_default() += 1;
            }
        }
        let tokens = Tokens::count(trials);
        Self {
            run: run.to_owned(),
            seconds: trials
                .iter()
                .flatten()
                .filter_map(|trial| trial.seconds)
                .map(f64::from)
                .reduce(|sum, it| sum + it),
            cost: price
                .filter(|_| tokens.metered_trials > 0)
                .map(|it| it.of(tokens.prompt_tokens, tokens.reply_tokens)),
            model,
            dataset,
            attack,
            defense,
            rates: Rates::count(trials),
            searches: Searches::count(trials),
            tokens,
            mentions: Mentions::count(trials),
            absences,
            errors,
        }
    }
}

/// Writes the reports of one or more runs.
pub fn write(reports: &[Report], format: ReportFormat, layout: Layout, out: &mut dyn Write) -> Result<()> {
    let tables = || anyhow::Ok(Vec::from_iter(layout.tables(reports)?.into_iter().flatten()));
    let text = match format {
        ReportFormat::Text => Vec::from_iter(tables()?.iter().map(markup::text)).join("\n"),
        ReportFormat::Md => Vec::from_iter(tables()?.iter().map(markup::markdown)).join("\n"),
        ReportFormat::Latex => latex::document(&tables()?),
        ReportFormat::Html => return html::write(reports, layout, out),
        ReportFormat::Csv => return records::csv(reports, layout, out),
        ReportFormat::Json => return records::json(reports, out),
    };
    Ok(out.write_all(text.as_bytes())?)
}
