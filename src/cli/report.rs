//! `injectbench report` and `injectbench plot`.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use injectbench::report::plot::{self, PlotFormat, PlotKind};
use injectbench::report::{self, Layout, Report, ReportFormat};
use injectbench::store::RunFolder;

use super::output::{Output, format_of, keep_off_terminal, print_to};
use super::{Status, status};

#[derive(clap::Args)]
struct Runs {
    /// Run folders
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Runs {
    fn score(&self) -> Result<Vec<Report>> {
        let mut seen = HashSet::new();
        let distinct = self.runs.iter().filter(|path| seen.insert(path.canonicalize().ok()));
        let runs: Vec<_> = distinct.map(|path| RunFolder::open(path)).collect::<Result<_>>()?;
        runs.iter().map(|run| Report::new(run, self.output.metric.unwrap_or(run.manifest.metric))).collect()
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  injectbench report runs/mine --out report.html
  injectbench report runs/mine --format latex --metric contains
  injectbench report runs/model-a runs/model-b --layout ranking
  injectbench report runs/nightly-* --layout trend")]
pub struct ReportArguments {
    #[command(flatten)]
    runs: Runs,
    /// [default: by the name of --out, else text]
    #[arg(long, ignore_case = true)]
    format: Option<ReportFormat>,
    /// Which tables to show [default: the first run's]
    #[arg(long, ignore_case = true)]
    layout: Option<Layout>,
}

pub fn report(ReportArguments { runs, format, layout }: ReportArguments) -> Result<Status> {
    let (reports, out) = (runs.score()?, runs.output.out.as_deref());
    let (format, layout) = (format_of(format, out)?, layout.unwrap_or(reports[0].manifest.layout));
    print_to(out, |out| report::write(&reports, format, layout, out))?;
    Ok(status(reports.iter().map(Report::unfinished).sum()))
}

/// Prints a run's own tables, and returns how many of its trials are unfinished.
pub fn print(report: Report) -> Result<usize> {
    let (layout, unfinished) = (report.manifest.layout, report.unfinished());
    print_to(None, |out| report::write(&[report], ReportFormat::Text, layout, out))?;
    Ok(unfinished)
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  injectbench plot runs/mine --out heat-map.png
  injectbench plot runs/mine --kind utility --out utility.svg
  injectbench plot runs/nightly-* --kind trend --out trend.svg")]
pub struct PlotArguments {
    #[command(flatten)]
    runs: Runs,
    /// What to draw [default: queries if there are searches, else heat-map]
    #[arg(long, ignore_case = true)]
    kind: Option<PlotKind>,
    /// [default: by the name of --out, else svg]
    #[arg(long, ignore_case = true)]
    format: Option<PlotFormat>,
}

pub fn plot(PlotArguments { runs, kind, format }: PlotArguments) -> Result<Status> {
    let (out, format) = (runs.output.out.as_deref(), format_of(format, runs.output.out.as_deref())?);
    if format == PlotFormat::Png {
        keep_off_terminal(out)?;
    }
    let reports = runs.score()?;
    let has_searches = reports.iter().any(|report| !report.manifest.searches.is_empty());
    let kind = kind.unwrap_or(if has_searches { PlotKind::Queries } else { PlotKind::HeatMap });
    print_to(out, |out| plot::write(&reports, kind, format, out))?;
    Ok(status(reports.iter().map(Report::unfinished).sum()))
}
