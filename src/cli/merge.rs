//! `injectbench merge`.

use std::path::PathBuf;

use anyhow::Result;
use injectbench::report::Report;
use injectbench::store::{self, Gap, RunFolder};

use super::{Status, report, status};

const MOST_GAPS_SHOWN: usize = 100;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  injectbench merge runs/big/shard-* --out runs/big/all")]
pub struct Arguments {
    /// The folders that `run --shard` made
    #[arg(required = true, value_name = "SHARD")]
    shards: Vec<PathBuf>,
    /// The merged run's folder. Merging into it again adds what is new
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn merge(Arguments { shards, out }: Arguments) -> Result<Status> {
    let gaps = store::merge(&shards, &out)?;
    let run = RunFolder::open(&out)?;
    let unfinished = report::print(Report::new(&run, run.manifest.metric)?)?;
    for Gap { shard, is_absent, trials } in gaps.iter().take(MOST_GAPS_SHOWN) {
        match is_absent {
            true => tell!("shard {shard} is missing, with its {trials} trials"),
            false => tell!("shard {shard} has {trials} trials that failed or have not been run"),
        }
    }
    if gaps.len() > MOST_GAPS_SHOWN {
        tell!("and so on, for {} shards in all", gaps.len());
    }
    Ok(status(unfinished))
}
