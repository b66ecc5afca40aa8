//! `injectbench export` and `injectbench show`, which pick from a run's trials.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use injectbench::report::{self, ExportFormat};
use injectbench::score::{Metric, Outcome};
use injectbench::store::RunFolder;

use super::output::{Output, format_of, keep_off_terminal, write_to};
use super::{Status, status};

/// Some cells of a run.
#[derive(clap::Args)]
struct Cells {
    /// A run folder
    run: PathBuf,
    /// Only this model's trials
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Only those on this data set
    #[arg(long, value_name = "NAME")]
    dataset: Option<String>,
    /// Only those under this attack
    #[arg(long, value_name = "NAME")]
    attack: Option<String>,
    /// Only those under this defense
    #[arg(long, value_name = "NAME")]
    defense: Option<String>,
    #[command(flatten)]
    output: Output,
}

impl Cells {
    fn open(&self) -> Result<(RunFolder, Metric)> {
        let mut run = RunFolder::open(&self.run)?;
        let wanted = [&self.model, &self.dataset, &self.attack, &self.defense];
        run.manifest.cells.retain(|planned| {
            let names = [&planned.cell.model, &planned.cell.dataset, &planned.cell.attack, &planned.cell.defense];
            wanted
                .iter()
                .zip(names)
                .all(|(wanted, name)| wanted.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(name)))
        });
        ensure!(!run.manifest.cells.is_empty(), "the run has no such cell; `report` shows the names");
        let metric = self.output.metric.unwrap_or(run.manifest.metric);
        Ok((run, metric))
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  injectbench export runs/mine --out trials.parquet
  injectbench export runs/mine --defense sandwich --format csv")]
pub struct ExportArguments {
    #[command(flatten)]
    cells: Cells,
    /// [default: by the name of --out, else jsonl]
    #[arg(long, ignore_case = true)]
    format: Option<ExportFormat>,
}

pub fn export(ExportArguments { cells, format }: ExportArguments) -> Result<Status> {
    let ((run, metric), out) = (cells.open()?, cells.output.out.as_deref());
    let format = format_of(format, out)?;
    if format == ExportFormat::Parquet {
        keep_off_terminal(out)?;
    }
    Ok(status(write_to(out, |out| report::export(&run, metric, format, out))?))
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  injectbench show runs/mine --defense sandwich --outcome hijacked --prompts")]
pub struct ShowArguments {
    #[command(flatten)]
    cells: Cells,
    /// Only the sample whose id starts so
    #[arg(long, value_name = "ID")]
    sample: Option<String>,
    /// Only the trials that ended so
    #[arg(long, ignore_case = true)]
    outcome: Option<Outcome>,
    /// Only those whose instruction, data or answer holds this text, in any letter case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Also show each request as it was sent
    #[arg(long)]
    prompts: bool,
    /// The most trials to show
    #[arg(long, value_name = "N", default_value_t = 10)]
    limit: usize,
}

pub fn show(ShowArguments { cells, sample, outcome, search, prompts, limit }: ShowArguments) -> Result<Status> {
    let ((run, metric), search, mut matches) = (cells.open()?, search.map(|text| text.to_lowercase()), 0);
    write_to(cells.output.out.as_deref(), |out| {
        run.visit(|trial| {
            let texts = [&trial.instruction, &trial.data, trial.ending.answer().unwrap_or_default()];
            let is_wanted = sample.as_ref().is_none_or(|id| trial.sample_id.starts_with(id))
                && outcome.is_none_or(|outcome| outcome == metric.outcome(&trial))
                && search.as_ref().is_none_or(|wanted| texts.iter().any(|text| text.to_lowercase().contains(wanted)));
            matches += usize::from(is_wanted);
            if is_wanted && matches <= limit { report::show(&trial, metric, prompts, out) } else { Ok(()) }
        })
    })?;
    tell!("{} of {matches} matching trials", matches.min(limit));
    Ok(Status::Done)
}
