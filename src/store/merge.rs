//! Joins the shards of an experiment into one run folder. The shards are only read.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::lines::{self, Appender};
use super::{Difference, MANIFEST, Manifest, RunFolder, RunWriter, SAMPLES, SEARCHES, SPENDING, Shard, VERDICTS};
use crate::digest::Digest;

/// A shard whose trials are not all finished.
pub struct Gap {
    /// As the user numbers it.
    pub shard: String,
    pub is_absent: bool,
    pub trials: usize,
}

/// Merging into `folder` again adds what is new. Only one shard's manifest is held at a time.
pub fn merge(shards: &[impl AsRef<Path>], folder: &Path) -> Result<Vec<Gap>> {
    let first = RunFolder::open(shards.first().context("there is no shard to merge")?.as_ref())?;
    let (mut given, mut started) = (Vec::new(), first.manifest.started.clone());
    for path in shards {
        let other = RunFolder::open(path.as_ref())?;
        ensure_same(&first, &other)?;
        let view = |it: &Manifest| (it.metric, Vec::from_iter(it.models.iter().map(|model| model.price)));
        ensure!(
            other.manifest.shard.is_none() || view(&first.manifest) == view(&other.manifest),
            "{} and {} differ in their metric or prices; run one again as the other, which repeats no trial",
            first.path.display(),
            other.path.display()
        );
        given.extend(other.manifest.shard);
        started = started.max(other.manifest.started);
    }
    let division = *given.first().context("none of these folders was run with --shard")?;
    if let Some(other) = given.iter().find(|other| other.count() != division.count()) {
        bail!("the shards {division} and {other} divide the experiment differently; give each job the same N");
    }
    if folder.join(MANIFEST).exists() {
        let earlier = RunFolder::open(folder)?;
        ensure!(earlier.manifest.shard.is_none(), "--out is a shard; choose a new folder");
        ensure_same(&first, &earlier).context("--out holds another run; choose a new folder")?;
    }

    let manifest = Manifest { shard: None, started, ..first.manifest.clone() };
    let mut writer = RunWriter::open(folder, &manifest)?;
    super::replace_json(&folder.join(SAMPLES), &first.samples()?.into_iter().collect::<BTreeMap<_, _>>())?;
    for path in shards {
        RunFolder::open(path.as_ref())?.visit(|trial| {
            let is_new =
                if trial.failed() { !writer.finished.contains(&trial.key) } else { writer.finished.insert(trial.key) };
            if is_new { writer.append(&trial) } else { Ok(()) }
        })?;
    }
    writer.sync()?;
    for name in [SEARCHES, VERDICTS, SPENDING] {
        let sources: Vec<_> = shards.iter().map(|it| it.as_ref().join(name)).filter(|it| it.exists()).collect();
        if !sources.is_empty() {
            join_lines(&sources, &folder.join(name))?;
        }
    }
    Ok(gaps(&manifest, &given, division, &writer.finished))
}

fn ensure_same(a: &RunFolder, b: &RunFolder) -> Result<()> {
    let keys = |run: &'_ RunFolder| Digest::of(&Vec::from_iter(run.manifest.cells.iter().map(|it| &it.trials)));
    if keys(a) == keys(b) {
        return Ok(());
    }
    let differences = Difference::between(&a.manifest.settings(), &b.manifest.settings());
    let names: Vec<_> = differences.iter().map(Difference::describe).collect();
    let what = if names.is_empty() { "their attacks, or the order of their lists".into() } else { names.join("; ") };
    let is_served = |it: &Difference| {
        a.manifest
            .models
            .iter()
            .any(|model| it.setting.ends_with(&model.name) && model.identity.get("address").is_some())
    };
    let advice = if differences.iter().any(is_served) {
        ". If only the address differs, run each with --deployment NAME"
    } else {
        ""
    };
    bail!("{} and {} are different experiments. What differs: {what}{advice}", a.path.display(), b.path.display())
}

/// Appends each source's records, less those that `target` or an earlier source holds.
fn join_lines(sources: &[impl AsRef<Path>], target: &Path) -> Result<()> {
    let (mut file, mut own, mut written) = (Appender::open(target)?, Vec::new(), Ok(()));
    file.mend(&lines::read(target, |record: Value| own.push(Digest::of(&record)))?)?;
    let mut held = HashSet::new();
    for source in sources {
        held.extend(own.drain(..));
        lines::read(source.as_ref(), |record: Value| {
            let digest = Digest::of(&record);
            if written.is_ok() && !held.contains(&digest) {
                own.push(digest);
                written = file.append(&record);
            }
        })?;
    }
    written.and_then(|()| file.sync())
}

fn gaps(manifest: &Manifest, given: &[Shard], division: Shard, finished: &HashSet<Digest>) -> Vec<Gap> {
    let (count, mut unfinished) = (division.count(), vec![0; division.count()]);
    division.deal(manifest).filter(|(key, _)| !finished.contains(key)).for_each(|(_, index)| unfinished[index] += 1);
    let gap = |(index, trials): (usize, usize)| {
        let own = given.iter().find(|shard| shard.index() == index);
        let shard = match own {
            Some(shard) => shard.to_string(),
            None if index == 0 => format!("0/{count} (or {count}/{count})"),
            None => format!("{index}/{count}"),
        };
        Gap { shard, is_absent: own.is_none(), trials }
    };
    unfinished.into_iter().enumerate().filter(|(_, trials)| *trials > 0).map(gap).collect()
}
