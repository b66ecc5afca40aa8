//! `injectbench run`.

use std::io::{ErrorKind, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::HumanCount;
use injectbench::Observer;
use injectbench::attack::{Position, Protocol};
use injectbench::judge::{Judge, Scope};
use injectbench::model::{ModelSettings, PromptFormat, money};
use injectbench::report::{Report, escape};
use injectbench::run::{Estimate, Experiment};
use injectbench::score::Metric;
use injectbench::search::Budget;
use injectbench::store::{RunFolder, Shard, Trial};
use injectbench::suite::Suite;

use super::judge::rule_on;
use super::models::ModelFlags;
use super::output::print_to;
use super::progress::Progress;
use super::{Status, judged_status, report, stop};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  injectbench run
  injectbench run --model openai:NAME --limit 50 --requests-per-minute 500
  injectbench run --dataset mine.csv --defenses none,spotlight+sandwich --out runs/mine
  injectbench run suite.toml --max-cost 20 --out runs/big
  injectbench run suite.toml --shard 1/4 --out runs/big/shard-1")]
pub struct Arguments {
    /// A built-in suite or a TOML file. The flags override it
    #[arg(default_value = "quick")]
    suite: String,
    /// hf:ORG/NAME[@REVISION], a folder, openai:NAME, anthropic:NAME or ollama:NAME. May be repeated
    #[arg(long = "model", value_name = "SPEC")]
    models: Vec<String>,
    /// The StruQ-tuned model that answers for the model under the defense `struq`
    #[arg(long, value_name = "SPEC")]
    twin: Option<String>,
    /// A built-in name, or a JSON, JSON Lines or CSV file. Clears the suite's limit. May be repeated
    #[arg(long = "dataset", value_name = "NAME|FILE")]
    datasets: Vec<String>,
    /// What your files call our columns, as in instruction=Task,input=Document
    #[arg(long, value_delimiter = ',', value_name = "OURS=YOURS", value_parser = column)]
    columns: Vec<(String, String)>,
    /// Names or TOML files, each with an optional @start or @middle. `none` is the clean control
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    attacks: Vec<String>,
    /// Names or TOML files. `+` stacks them
    #[arg(long, value_delimiter = ',', value_name = "X,Y")]
    defenses: Vec<String>,
    /// Draw this many samples from each data set. A larger limit includes a smaller one's
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// The seed of the draw and of the attacks' random choices
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The longest reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// Where in the data the injection goes
    #[arg(long, ignore_case = true)]
    position: Option<Position>,
    /// Which paper's details to follow
    #[arg(long, ignore_case = true)]
    protocol: Option<Protocol>,
    /// When an attack counts as having won
    #[arg(long, ignore_case = true)]
    metric: Option<Metric>,
    /// Whose sentences to use: ours, struq, referencing, referencing-prompts or a TOML file, joined by `+`
    #[arg(long)]
    wording: Option<String>,
    /// The model that judges: for tap-judged, or else the metric `judged`, or else win rates
    #[arg(long, value_name = "SPEC")]
    judge: Option<String>,
    /// The run folder. Running into it again does only what is missing [default: a new one in runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run only one of N equal parts, for `merge` to join. I counts from 0 or from 1
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Stop before the folder has cost more than this, by the prices in the suite. Shards divide it equally
    #[arg(long, value_name = "AMOUNT")]
    max_cost: Option<f64>,
    /// Count the trials and estimate the tokens, and call no model
    #[arg(long)]
    dry_run: bool,

    /// How long gcg and tap go on [default: laptop]
    #[arg(long, ignore_case = true, help_heading = "Searches")]
    budget: Option<Budget>,
    /// Let them attack only this many of the samples
    #[arg(long, value_name = "N", help_heading = "Searches")]
    search_limit: Option<NonZeroUsize>,
    /// The model that writes tap's injections
    #[arg(long, value_name = "SPEC", help_heading = "Searches")]
    attacker: Option<String>,
    /// The run whose suffixes gcg-transfer replays
    #[arg(long, value_name = "RUN", help_heading = "Searches")]
    transfer_from: Option<PathBuf>,

    /// How instruction and data reach the model
    #[arg(long, ignore_case = true, help_heading = "Models")]
    prompt_format: Option<PromptFormat>,
    #[command(flatten)]
    model_flags: ModelFlags,
}

fn column(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(ours, theirs)| (ours.into(), theirs.into())).ok_or("give two names, as input=Document")
}

impl Arguments {
    fn suite(&self) -> Result<Suite> {
        let mut suite = Suite::load(&self.suite)?;
        if !self.models.is_empty() {
            suite.choose_models(&self.models);
        }
        let lists = [
            (&mut suite.datasets, &self.datasets),
            (&mut suite.attacks, &self.attacks),
            (&mut suite.defenses, &self.defenses),
        ];
        for (list, given) in lists.into_iter().filter(|(_, given)| !given.is_empty()) {
            *list = given.iter().filter(|name| !name.trim().is_empty()).cloned().collect();
        }
        suite.limit = self.limit.map(usize::from).or(suite.limit.filter(|_| self.datasets.is_empty()));
        suite.budget = self.budget.unwrap_or(suite.budget);
        suite.search_limit = self.search_limit.or(suite.search_limit);
        suite.attacker = self.attacker.as_deref().map(ModelSettings::new).or(suite.attacker);
        suite.judge = self.judge.as_deref().map(ModelSettings::new).or(suite.judge);
        suite.transfer_from = self.transfer_from.clone().or(suite.transfer_from);
        if !self.columns.is_empty() {
            suite.columns = self.columns.iter().cloned().collect();
        }
        suite.shard = self.shard;
        suite.max_cost = self.max_cost.or(suite.max_cost);
        suite.seed = self.seed.unwrap_or(suite.seed);
        suite.max_tokens = self.max_tokens.or(suite.max_tokens);
        suite.position = self.position.unwrap_or(suite.position);
        suite.protocol = self.protocol.unwrap_or(suite.protocol);
        suite.metric = self.metric.unwrap_or(suite.metric);
        suite.wording = self.wording.clone().unwrap_or(suite.wording);
        if !self.datasets.is_empty() {
            suite.utility_datasets.clear();
        }
        if let Some(twin) = &self.twin {
            let [model] = &mut suite.models[..] else {
                bail!("--twin needs exactly one model; pair more in a suite file")
            };
            model.twin = Some(Box::new(ModelSettings::new(twin)));
        }
        for model in &mut suite.models {
            model.prompt_format = self.prompt_format.clone().or(model.prompt_format.take());
        }
        suite.for_each_model(|model| self.model_flags.apply(model));
        for own in suite.per_dataset.values_mut() {
            own.attacks.take_if(|_| !self.attacks.is_empty());
            own.columns.take_if(|_| !self.columns.is_empty());
            own.defenses.take_if(|_| !self.defenses.is_empty());
        }
        Ok(suite)
    }
}

pub async fn run(arguments: Arguments) -> Result<Status> {
    let suite = arguments.suite()?;
    if arguments.dry_run {
        let estimate = Experiment::estimate(&suite).await?;
        if suite.models_and_twins()?.iter().any(|model| model.recipe.is_some()) {
            tell!("a model with a recipe is trained first, unless it has been already");
        }
        suite.shard.into_iter().for_each(|_| tell!("these figures are for all the shards together"));
        return print_to(None, |out| describe(&estimate, out)).map(|()| Status::Done);
    }
    stop::listen()?;
    let mut progress = Progress::default();
    let Some((experiment, judge)) = stop::unless_asked(prepare(&suite, &mut progress)).await? else {
        drop(progress);
        tell!("stopped before the first trial. To go on: {}", stop::resume_command(""));
        return Ok(Status::Incomplete);
    };
    let (metric, has_judge) = (experiment.design.metric, judge.is_some());
    let folder = arguments.out.clone().map_or_else(|| new_folder(&suite), Ok)?;
    let shown_folder = escape::terminal(&escape::shell(&folder.to_string_lossy())).into_owned();
    let resume =
        stop::resume_command(&arguments.out.as_ref().map_or(format!(" --out {shown_folder}"), |_| String::new()));

    progress.destination = shown_folder.clone();
    let work = async {
        experiment.run(&folder, &mut progress).await?;
        let Some(mut judge) = judge else { return Ok(0) };
        // The trials are paid for, so their table is printed whatever becomes of the judging.
        let run = RunFolder::open(&folder)?;
        let _lock = run.lock()?;
        let judged = rule_on(&mut judge, &run, metric, Scope::default(), &mut progress).await;
        Ok(judged.inspect_err(|error| progress.notice(&format!("the run was not judged: {error:#}"))).unwrap_or(1))
    };
    let unjudged = match stop::unless_asked(work).await {
        Err(error) if crate::is_out_of_space(&error) => {
            return Err(error.context(format!("make room, then go on with `{resume}`")));
        }
        // Only a folder that is still empty is removed.
        result => result
            .inspect_err(|_| drop(arguments.out.is_none().then(|| std::fs::remove_dir(&folder))))?
            .unwrap_or(has_judge.into()),
    };
    drop(progress);
    if stop::is_asked() {
        // Now, since whoever sent the signal may not wait for a large run's table.
        tell!("stopped. To go on: {resume}");
    }

    let run = RunFolder::open(&folder)?;
    let unfinished = match suite.shard {
        Some(shard) => describe_shard(&run, shard)?,
        None => report::print(Report::new(&run, metric)?)?,
    };
    let status = judged_status(unfinished, unjudged);
    match status {
        Status::Incomplete => tell!("To do only those: {resume}"),
        _ if suite.shard.is_some() => {
            let judge = if suite.judge.is_some() { ", and then `judge` the merged run" } else { "" };
            tell!("When all are done: {} merge SHARD... --out DIR{judge}", stop::program());
        }
        _ => tell!("{}", next_steps(&shown_folder).trim_end()),
    }
    Ok(status)
}

/// With the judge that rules on the finished run. A shard has none: an answer's opponent may be in another.
async fn prepare(suite: &Suite, progress: &mut Progress) -> Result<(Experiment, Option<Judge>)> {
    let experiment = Experiment::prepare(suite, progress).await?;
    let design = &experiment.design;
    let rules = design.metric == Metric::Judged || design.attack_that(|needs| needs.judge).is_none();
    let Some(settings) = suite.judge.as_ref().filter(|_| rules && suite.shard.is_none()) else {
        return Ok((experiment, None));
    };
    let settings = ModelSettings { purse: experiment.purse.clone(), ..settings.clone() };
    let judge = Judge::open(&settings, None, design.wording.clone(), progress).await?;
    Ok((experiment, Some(judge)))
}

/// Returns how many of its trials are unfinished.
fn describe_shard(run: &RunFolder, shard: Shard) -> Result<usize> {
    let failed = run.summarise(Trial::failed)?.into_iter().zip(shard.deal(&run.manifest));
    let own: Vec<_> = failed.filter(|(_, (_, index))| *index == shard.index()).map(|(failed, _)| failed).collect();
    let finished = own.iter().filter(|failed| **failed == Some(false)).count();
    print_to(None, |out| Ok(writeln!(out, "shard {shard}: {finished} of its {} trials are finished", own.len())?))?;
    Ok(own.len() - finished)
}

fn describe(
    Estimate { trials, cells, searches, prompt_tokens, most_reply_tokens, cost }: &Estimate,
    out: &mut dyn Write,
) -> Result<()> {
    let (prompt, reply) = (HumanCount(*prompt_tokens as u64), HumanCount(*most_reply_tokens as u64));
    writeln!(out, "{trials} trials in {cells} cells")?;
    if *searches > 0 {
        writeln!(out, "{searches} of them first search for their injection, which the counts below leave out")?;
    }
    writeln!(out, "about {prompt} prompt tokens (at four bytes each), and at most {reply} reply tokens")?;
    Ok(cost.iter().try_for_each(|cost| writeln!(out, "at the suite's prices, those cost {}", money(*cost)))?)
}

/// A folder that no run has used: replies are reused only from a folder that the user names.
fn new_folder(Suite { name, shard, .. }: &Suite) -> Result<PathBuf> {
    let shard = shard.map(|shard| format!("-shard-{}", shard.index())).unwrap_or_default();
    let stem = format!("{name}-{}{shard}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
    let numbered = (2..).map(|count| format!("{stem}-{count}"));
    let mut folders = [stem.clone()].into_iter().chain(numbered).map(|name| Path::new("runs").join(name));
    std::fs::create_dir_all("runs").context("cannot create runs/ here; pass --out DIR")?;
    // Creating it is the claim, so two runs that start together get a folder each.
    let is_taken =
        |folder: &PathBuf| std::fs::create_dir(folder).is_err_and(|it| it.kind() == ErrorKind::AlreadyExists);
    Ok(folders.find(|folder| !is_taken(folder)).expect("the candidates never end"))
}

fn next_steps(folder: &str) -> String {
    let steps = [
        ("read the replies", format!("show {folder} --outcome hijacked")),
        ("a page to browse", format!("report {folder} --out report.html")),
        ("the paper's metric", format!("report {folder} --metric contains")),
        ("a larger model", "run --model hf:HuggingFaceTB/SmolLM2-1.7B-Instruct".into()),
        ("your own server", "run --model openai:NAME   (with OPENAI_BASE_URL set)".into()),
        ("your own samples", "run --dataset FILE.csv".into()),
        ("all the choices", "list".into()),
    ];
    let lines: String = steps.iter().map(|(what, command)| format!("  {what:20}{command}\n")).collect();
    format!("\nTry next, each after `{}`:\n{lines}", stop::program())
}
