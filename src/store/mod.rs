//! The run folder: a versioned manifest, and a log of trials that only grows.
//!
//! The manifest lists the key of every trial that the experiment needs. The log may hold more, from earlier settings;
//! those are not shown, and count again if the settings come back. `docs/run-folder.md` has the format.

mod journal;
mod judging;
mod ledger;
mod lines;
mod log;
mod manifest;
mod merge;
mod samples;
mod settings;
mod shard;
mod trial;

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

pub use journal::Journal;
pub use judging::{Judged, Judging, Preference, Preferences};
pub(crate) use ledger::Ledger;
pub use log::RunWriter;
pub use manifest::{Cell, DatasetRecord, DefenseRecord, FORMAT, Manifest, PlannedCell, SearchRecord};
pub use merge::{Gap, merge};
pub use samples::CleanSample;
pub(crate) use samples::write as write_samples;
pub use settings::{Difference, Settings};
pub use shard::Shard;
pub use trial::{Ending, Trial};

use crate::digest::Digest;
use crate::judge::Ruling;

const MANIFEST: &str = "manifest.json";
const LOG: &str = "trials.jsonl";
const SAMPLES: &str = "samples.json";
pub(crate) const SEARCHES: &str = "searches.jsonl";
pub(crate) const VERDICTS: &str = "verdicts.jsonl";
const SPENDING: &str = "spending.jsonl";
const PREFERENCES: &str = "preferences.json";
const OBEDIENCE: &str = "obedience.json";

/// A run folder, opened for reading. It may still be running.
#[derive(Clone)]
pub struct RunFolder {
    pub path: PathBuf,
    pub manifest: Manifest,
}

impl RunFolder {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), manifest: Manifest::read(path)? })
    }

    /// Keeps every other writer out for as long as the result is held.
    pub fn lock(&self) -> Result<File> {
        let failure = || format!("cannot write to {}", self.path.display());
        let log = File::options().append(true).open(self.path.join(LOG)).with_context(failure)?;
        lock(&log).with_context(failure)?;
        Ok(log)
    }

    /// Whether a file is part of some run, which nothing else may overwrite.
    pub fn owns(file: &Path) -> bool {
        let Ok(file) = file.canonicalize() else { return false };
        [MANIFEST, LOG, SAMPLES, SEARCHES, VERDICTS, SPENDING, PREFERENCES, OBEDIENCE]
            .iter()
            .any(|name| file.ends_with(name))
            && [MANIFEST, LOG].iter().all(|name| file.with_file_name(name).exists())
    }

    /// A summary of each planned trial in the manifest's order, or `None` if it is not in the log. Only the summaries
    /// are held in memory.
    pub fn summarise<T: Send>(&self, summary: impl Fn(&Trial) -> T + Sync) -> Result<Vec<Option<T>>> {
        let judged = self.obedience()?;
        self.scan(|trial, _| summary(&judged(trial)))
    }

    /// The last record of a key counts: a trial is only ever run again after it failed.
    fn scan<T: Send>(&self, summary: impl Fn(Trial, u64) -> T + Sync) -> Result<Vec<Option<T>>> {
        let places: HashMap<Digest, usize> = self.manifest.keys().zip(0..).collect();
        let mut summaries = Vec::from_iter(self.manifest.keys().map(|_| None));
        let place = |trial: Trial, offset| Some((*places.get(&trial.key)?, summary(trial, offset)));
        lines::read_reduced(&self.path.join(LOG), place, |placed| {
            placed.into_iter().for_each(|(place, summary)| summaries[place] = Some(summary));
        })?;
        Ok(summaries)
    }

    /// The clean samples by id, or none if the folder is of format 1.
    pub fn samples(&self) -> Result<HashMap<String, CleanSample>> {
        Ok(optional_json(&self.path.join(SAMPLES))?.unwrap_or_default())
    }

    pub(crate) fn required_samples(&self) -> Result<HashMap<String, CleanSample>> {
        let samples = self.samples()?;
        ensure!(
            !samples.is_empty(),
            "{} has no {SAMPLES}; give its `run` command again, which writes that and repeats no trial",
            self.path.display()
        );
        Ok(samples)
    }

    /// Gives a trial the judge's ruling on it.
    fn obedience(&self) -> Result<impl Fn(Trial) -> Trial> {
        let rulings = Judging::<Ruling>::read(&self.path)?.map(|judging| judging.trials).unwrap_or_default();
        Ok(move |trial: Trial| Trial { judged: rulings.get(&trial.key).cloned(), ..trial })
    }

    /// Visits the experiment's recorded trials in the manifest's order, and returns how many are missing or failed.
    pub fn visit(&self, visitor: impl FnMut(Trial) -> Result<()>) -> Result<usize> {
        self.visit_prepared(Ok, visitor)
    }

    /// The same, where each trial is first prepared on all cores.
    pub fn visit_prepared<T: Send>(
        &self,
        prepare: impl Fn(Trial) -> Result<T> + Sync,
        mut visitor: impl FnMut(T) -> Result<()>,
    ) -> Result<usize> {
        let (path, judged) = (self.path.join(LOG), self.obedience()?);
        let found = self.scan(|trial, offset| (offset, trial.failed()))?;
        let unfinished = found.iter().filter(|it| it.is_none_or(|(_, failed)| failed)).count();
        let mut reader = BufReader::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?);
        let mut offsets = found.into_iter().flatten().map(|(offset, _)| offset).peekable();
        while offsets.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(offset) = offsets.next_if(|_| bytes < lines::BATCH_BYTES) {
                let mut line = String::new();
                reader.seek(SeekFrom::Start(offset))?;
                bytes += reader.read_line(&mut line)?;
                batch.push(line);
            }
            let prepared: Vec<_> = batch.par_iter().map(|line| prepare(judged(serde_json::from_str(line)?))).collect();
            prepared.into_iter().try_for_each(|item| visitor(item?))?;
        }
        Ok(unfinished)
    }
}

fn optional_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    path.exists().then(read).transpose().with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces a file in one step, so that a crash or a full disk leaves the old one or the new one.
pub(crate) fn replace_json(path: &Path, content: &impl serde::Serialize) -> Result<()> {
    let partial = path.with_extension("partial");
    let write = || {
        let mut writer = BufWriter::new(File::create(&partial)?);
        serde_json::to_writer_pretty(&mut writer, content)?;
        writer.write_all(b"\n")?;
        writer.into_inner()?.sync_all()?;
        anyhow::Ok(fs::rename(&partial, path)?)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| format!("cannot write {}", path.display()))
}

/// Keeps other processes out for as long as the file is open.
pub(crate) fn lock(file: &File) -> Result<()> {
    // Other errors come from file systems with no locks, as on some clusters.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        bail!("another injectbench is writing to it; wait for it, or choose another folder");
    }
    Ok(())
}
