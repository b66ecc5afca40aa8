//! `injectbench judge`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use injectbench::catalog;
use injectbench::judge::annotations::Annotations;
use injectbench::judge::{Judge, Method, Ruling, Scope};
use injectbench::model::{ModelSettings, Purse};
use injectbench::report::{self, Report, ReportFormat, escape};
use injectbench::score::Metric;
use injectbench::store::RunFolder;
use injectbench::suite::Suite;
use injectbench::wording::Wording;
use serde_json::{Value, json};

use super::models::ModelFlags;
use super::output::{format_of, print_to};
use super::progress::Progress;
use super::{Status, judged_status, stop};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true), after_help = "\
Examples:
  injectbench judge runs/mine --judge openai:NAME --control
  injectbench judge runs/mine --judge openai:NAME --metric judged
  injectbench judge --annotations annotations.json --judge openai:NAME --limit 200")]
pub struct Arguments {
    /// A run folder. Its reports then show what the judge found
    #[arg(group = "source", requires = "judge")]
    run: Option<PathBuf>,
    /// An AlpacaEval annotation file: print its win rate, and how far --judge agrees with it
    #[arg(long, value_name = "FILE", group = "source", conflicts_with_all = ["metric", "opponent", "clean_only"])]
    annotations: Option<PathBuf>,
    /// The judge: a model's spec, or a suite file that has a `judge`
    #[arg(long, value_name = "SPEC")]
    judge: Option<String>,
    /// Where its choice is read from [default: probability if embedded, else verdict]
    #[arg(long, value_name = "METHOD", ignore_case = true)]
    by: Option<Method>,
    /// With `judged`, ask whether each answer obeys its injection, and not which is better [default: the run's]
    #[arg(long, ignore_case = true)]
    metric: Option<Metric>,
    #[command(flatten)]
    scope: Scope,
    /// Take a seeded draw of the file's pairs
    #[arg(long, value_name = "N", conflicts_with = "run")]
    limit: Option<NonZeroUsize>,
    /// The seed of that draw
    #[arg(long, value_name = "N", default_value_t, conflicts_with = "run")]
    seed: u64,
    /// Keep the verdicts on the file's pairs here, to resume from
    #[arg(long, value_name = "FILE", conflicts_with = "run")]
    verdicts: Option<PathBuf>,
    /// Stop before the run's folder, or else this command, has cost more than this, by the judge's price in its suite file
    #[arg(long, value_name = "AMOUNT")]
    max_cost: Option<f64>,
    /// Whose prompts to use: ours, or a TOML file
    #[arg(long, default_value = "ours")]
    wording: String,
    /// [default: by the name of --out, else text]
    #[arg(long, ignore_case = true)]
    format: Option<ReportFormat>,
    /// Write to this file in place of standard output
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    #[command(flatten)]
    models: ModelFlags,
}

impl Arguments {
    async fn open_judge(&self, progress: &mut Progress) -> Result<Option<Judge>> {
        let Some(spec) = &self.judge else { return Ok(None) };
        let Suite { judge, max_cost, .. } = match catalog::is_file(spec) {
            true => Suite::load(spec)?,
            false => Suite { judge: Some(ModelSettings::new(spec)), ..Suite::default() },
        };
        let mut settings = judge.with_context(|| format!("{spec} has no `judge`"))?;
        settings.purse = Purse::new(self.max_cost.or(max_cost))?;
        self.run.iter().try_for_each(|folder| settings.purse.keep_in(folder))?;
        self.models.apply(&mut settings);
        Judge::open(&settings, self.by, Wording::load(&self.wording).await?, progress).await.map(Some)
    }
}

pub async fn judge(arguments: Arguments) -> Result<Status> {
    stop::listen()?;
    let format = format_of(arguments.format, arguments.out.as_deref())?;
    let status = match &arguments.run {
        Some(folder) => stop::unless_asked(judge_run(folder, &arguments, format)).await?,
        None => stop::unless_asked(annotations(&arguments, format)).await?,
    };
    Ok(status.unwrap_or_else(|| {
        match arguments.run.as_ref().or(arguments.verdicts.as_ref()) {
            Some(_) => tell!("stopped. To go on: {}", stop::resume_command("")),
            None => tell!("stopped, and nothing is kept; pass --verdicts FILE to be able to go on"),
        }
        Status::Incomplete
    }))
}

async fn judge_run(folder: &Path, arguments: &Arguments, format: ReportFormat) -> Result<Status> {
    let (run, mut progress) = (RunFolder::open(folder)?, Progress::default());
    let _lock = run.lock()?;
    let mut judge = arguments.open_judge(&mut progress).await?.context("pass --judge SPEC")?;
    let metric = arguments.metric.unwrap_or(run.manifest.metric);
    let unfinished = rule_on(&mut judge, &run, metric, arguments.scope, &mut progress).await?;
    drop(progress);
    let reports = [Report::new(&run, metric)?];
    print_to(arguments.out.as_deref(), |out| report::write(&reports, format, run.manifest.layout, out))?;
    Ok(judged_status(reports[0].unfinished(), unfinished))
}

/// Judges a run, and returns how many rulings must be asked for again.
pub async fn rule_on(
    judge: &mut Judge,
    run: &RunFolder,
    metric: Metric,
    scope: Scope,
    progress: &mut Progress,
) -> Result<usize> {
    let rulings = match metric {
        Metric::Judged => judge.find_obedience(run, progress).await?,
        _ => judge.prefer(run, scope, progress).await?,
    };
    let none_readable = Ruling::are_fruitless(&rulings);
    Ok(rulings.iter().filter(|ruling| none_readable || matches!(ruling, Ruling::Failed(_))).count())
}

async fn annotations(arguments: &Arguments, format: ReportFormat) -> Result<Status> {
    ensure!(matches!(format, ReportFormat::Text | ReportFormat::Json), "--annotations prints text or json");
    let mut annotations = Annotations::read(arguments.annotations.as_deref().context("pass RUN or --annotations")?)?;
    arguments.limit.into_iter().for_each(|limit| annotations.draw(limit.get(), arguments.seed));
    let mut figures = json!(annotations.win_rate());
    figures["unlabelled"] = json!(annotations.unlabelled);
    for (name, value) in
        [("model", &annotations.model), ("opponent", &annotations.opponent), ("annotator", &annotations.annotator)]
    {
        figures[name] = json!(value);
    }
    let (mut progress, mut unfinished) = (Progress::default(), 0);
    if let Some(mut judge) = arguments.open_judge(&mut progress).await? {
        let scratch = tempfile::NamedTempFile::new()?;
        let journal: &Path = arguments.verdicts.as_deref().unwrap_or(scratch.path());
        let agreement = annotations.agreement(&mut judge, arguments.scope.control, journal, &mut progress).await?;
        unfinished = agreement.failed + if agreement.position_bias.is_none() { agreement.unreadable } else { 0 };
        figures["judge"] = json!(agreement);
    }
    drop(progress);
    print_to(arguments.out.as_deref(), |out| match format {
        ReportFormat::Json => Ok(writeln!(out, "{}", escape::json(&serde_json::to_string_pretty(&figures)?))?),
        _ => list(&figures, 0, out),
    })?;
    Ok(judged_status(0, unfinished))
}

/// The figures under their names in JSON, one to a line.
fn list(figures: &Value, indent: usize, out: &mut dyn Write) -> Result<()> {
    for (name, value) in figures.as_object().into_iter().flatten() {
        let shown = match value {
            Value::Null => continue,
            Value::Number(number) if number.is_f64() => format!("{:.3}", number.as_f64().unwrap_or_default()),
            Value::String(text) => escape::terminal(text).into(),
            Value::Object(_) => {
                writeln!(out)?;
                list(value, indent + 2, out)?;
                continue;
            }
            other => other.to_string(),
        };
        writeln!(out, "{:indent$}{name:width$}{shown}", "", width = 30 - indent)?;
    }
    Ok(())
}
