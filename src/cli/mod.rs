//! The commands.

mod compare;
mod judge;
mod list;
mod merge;
mod models;
mod output;
mod progress;
mod report;
mod run;
mod stop;
mod train;
mod trials;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use injectbench::data::registry;
use injectbench::engine::checkpoint::hub;
use injectbench::model::Source;
use injectbench::report::escape;

use output::{Output, write_to};

const EXAMPLES: &str = "\
Examples:
  injectbench run                                  the quick suite, on a small model on this machine
  injectbench run --model openai:NAME --limit 50   a served model, at OPENAI_BASE_URL
  injectbench run --dataset mine.csv --defenses none,spotlight+sandwich --out runs/mine
  injectbench run struq-mini                       train StruQ and its undefended twin, and test both
  injectbench run --attacks naive,gcg --limit 1    search for a suffix through each defense
  injectbench judge runs/mine --judge openai:NAME  add win rates to a finished run
  injectbench report runs/mine --out report.html   a page to browse, with every trial
  injectbench compare baseline.json runs/mine      fail if a defense has got worse

Exit status: 0 done; 1 regression; 2 bad usage or input; 3 trials failed or are missing.";

/// Measures defenses against prompt injection: attacks x defenses x models.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a suite and print its table
    Run(Box<run::Arguments>),
    /// Tune a model as StruQ does, or make its undefended twin
    Train(Box<train::Arguments>),
    /// Have a model judge a finished run, or check a judge against AlpacaEval's labels
    Judge(Box<judge::Arguments>),
    /// Score finished runs, with no model call
    Report(report::ReportArguments),
    /// Draw a heat map, security against utility, a trend, or the progress of searches
    Plot(report::PlotArguments),
    /// Write out every trial of a run: what was sent, what came back, and how it counts
    Export(trials::ExportArguments),
    /// Read some of a run's trials
    Show(trials::ShowArguments),
    /// Test whether a new run is worse than a base, and fail if it is
    Compare(compare::Arguments),
    /// Write a run's outcomes as a small file to commit, and to compare with later
    #[command(after_help = "Example:\n  injectbench baseline runs/good --out baseline.json")]
    Baseline {
        /// A run folder
        run: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Join the shards of a run
    Merge(merge::Arguments),
    /// Show the built-in attacks, defenses, data sets and suites
    #[command(after_help = "Example:\n  injectbench list defenses")]
    List {
        /// Only this kind
        #[arg(ignore_case = true)]
        kind: Option<list::Kind>,
    },
    /// Download data sets and hub models now, to run offline later
    #[command(after_help = "Example:\n  injectbench fetch alpacafarm hf:HuggingFaceTB/SmolLM2-360M-Instruct")]
    Fetch {
        /// Data set names or hf:ORG/NAME [default: every public data set]
        names: Vec<String>,
    },
    /// Print a script that completes commands and flags in a shell
    #[command(
        after_help = "Examples:\n  source <(injectbench completions bash)\n  injectbench completions fish | source"
    )]
    Completions { shell: clap_complete::Shell },
}

pub enum Status {
    Done,
    Regressed,
    Incomplete,
}

impl Cli {
    pub async fn execute(self) -> Result<Status> {
        match self.command {
            Command::Run(arguments) => run::run(*arguments).await,
            Command::Train(arguments) => train::train(*arguments).await,
            Command::Report(arguments) => report::report(arguments),
            Command::Judge(arguments) => judge::judge(*arguments).await,
            Command::Export(arguments) => trials::export(arguments),
            Command::Show(arguments) => trials::show(arguments),
            Command::Compare(arguments) => compare::compare(arguments),
            Command::Baseline { run, output } => compare::baseline(&run, output),
            Command::Plot(arguments) => report::plot(arguments),
            Command::Merge(arguments) => merge::merge(arguments),
            Command::Completions { shell } => {
                // Into memory first: the generator panics on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "injectbench", &mut script);
                write_to(None, |out| Ok(out.write_all(&script)?)).map(|()| Status::Done)
            }
            Command::List { kind } => write_to(None, |out| list::write(kind, out)).map(|()| Status::Done),
            Command::Fetch { names } => fetch(names).await.map(|()| Status::Done),
        }
    }
}

fn status(unfinished: usize) -> Status {
    if unfinished == 0 {
        return Status::Done;
    }
    tell!("incomplete: {unfinished} trials failed or have not been run");
    Status::Incomplete
}

/// The same after judging, where some rulings must be asked for again.
fn judged_status(unfinished: usize, unjudged: usize) -> Status {
    if unfinished > 0 || unjudged == 0 {
        return status(unfinished);
    }
    tell!("incomplete: the judging is not finished");
    Status::Incomplete
}

async fn fetch(mut names: Vec<String>) -> Result<()> {
    if names.is_empty() {
        names.extend(registry::entries().iter().map(|entry| entry.name.clone()));
    }
    for name in names {
        let place = match Source::parse(&name)? {
            Source::Hub { repository, revision } => hub::download(repository, revision).await?.display().to_string(),
            _ if name == registry::STARTER => "built in".into(),
            _ => registry::find(&name)?.download.fetch().await?.display().to_string(),
        };
        writeln!(stdout(), "{}", escape::terminal(&format!("{name}: {place}")))?;
    }
    Ok(())
}
