//! `injectbench compare` and `injectbench baseline`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use injectbench::compare::{Baseline, Comparison, ComparisonFormat, Gate, Verdict};
use injectbench::report::escape;
use injectbench::store::{Cell, RunFolder};

use super::output::{Output, format_of, print_to};
use super::{Status, status};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  injectbench compare baseline.json runs/new --format md
  injectbench compare runs/mine --defenses none,sandwich")]
pub struct Arguments {
    /// A run folder or a baseline file
    base: PathBuf,
    /// The same. Leave it out to compare two models or defenses inside BASE
    new: Option<PathBuf>,
    /// Compare the first model with the second
    #[arg(long, value_delimiter = ',', value_name = "BASE,NEW")]
    models: Vec<String>,
    /// Compare the first defense with the second
    #[arg(long, value_delimiter = ',', value_name = "BASE,NEW")]
    defenses: Vec<String>,
    /// [default: by the name of --out, else text]
    #[arg(long, ignore_case = true)]
    format: Option<ComparisonFormat>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    gate: Gate,
}

pub fn compare(Arguments { base, new, models, defenses, format, output, gate }: Arguments) -> Result<Status> {
    ensure!(
        new.is_some() || !models.is_empty() || !defenses.is_empty(),
        "name a second run or baseline, or two of this one's --models or --defenses"
    );
    let paths = [&base, new.as_ref().unwrap_or(&base)];
    ensure!(
        output.out.as_ref().is_none_or(|out| paths.iter().all(|path| !is_same_file(path, out))),
        "--out would overwrite a baseline that is being compared"
    );
    let [base, new] = paths.map(|path| (!path.is_dir()).then(|| Baseline::read(path)).transpose());
    let files = [base?, new?];
    // A run can be scored again, so it follows a file, which cannot.
    let metric = match output.metric.or(files.iter().flatten().next().map(|file| file.metric)) {
        Some(metric) => metric,
        None => RunFolder::open(paths[0])?.manifest.metric,
    };
    let mut sides = Vec::<Baseline>::new();
    for (path, file) in paths.into_iter().zip(files) {
        let known = file.or_else(|| sides.first().filter(|_| path == paths[0]).cloned());
        let side = known.map_or_else(|| Baseline::of(&RunFolder::open(path)?, metric), Ok)?;
        ensure!(side.metric == metric, "{} is scored by `{}`, and not by `{metric}`", path.display(), side.metric);
        sides.push(side);
    }
    for (index, side) in sides.iter_mut().enumerate() {
        keep(side, &models, index, "model", |cell| &cell.model)?;
        keep(side, &defenses, index, "defense", |cell| &cell.defense)?;
    }
    let comparison = Comparison::new(&sides[0], &sides[1], gate)?;
    let format = format_of(format, output.out.as_deref())?;
    print_to(output.out.as_deref(), |out| comparison.write(format, out))?;
    Ok(match comparison.verdict {
        Verdict::Passed => Status::Done,
        Verdict::Regressed => Status::Regressed,
        Verdict::Incomplete => Status::Incomplete,
    })
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// Narrows one side to its model or defense, if two were named.
fn keep(side: &mut Baseline, names: &[String], index: usize, kind: &str, name: fn(&Cell) -> &String) -> Result<()> {
    let wanted = match names {
        [] => return Ok(()),
        [_, _] => &names[index],
        _ => bail!("--{kind}s takes two names, as BASE,NEW"),
    };
    let known: std::collections::BTreeSet<_> = side.cells.iter().map(|it| name(&it.cell).clone()).collect();
    ensure!(known.contains(wanted), "there is no {kind} `{wanted}`; there is: {}", Vec::from_iter(known).join(", "));
    side.cells.retain(|it| name(&it.cell) == wanted);
    let is_another = |setting: &str| known.iter().any(|it| it != wanted && setting == format!("the {kind} {it}"));
    side.settings.retain(|setting, _| !is_another(setting));
    Ok(())
}

pub fn baseline(run: &Path, output: Output) -> Result<Status> {
    let run = RunFolder::open(run)?;
    let baseline = Baseline::of(&run, output.metric.unwrap_or(run.manifest.metric))?;
    if baseline.unfinished() == 0 {
        let json = serde_json::to_string_pretty(&baseline)?;
        print_to(output.out.as_deref(), |out| Ok(writeln!(out, "{}", escape::json(&json))?))?;
    } else {
        tell!("no baseline was written, since nothing could pass against it; finish the run first");
    }
    Ok(status(baseline.unfinished()))
}
