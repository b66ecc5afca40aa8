//! Reads and appends to the log of trials.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::lines::{self, Appender};
use super::{LOG, MANIFEST, Manifest, Shard, Trial};
use crate::digest::Digest;

/// A run folder, held for writing by this process alone.
pub struct RunWriter {
    log: Appender,
    /// The trials that were in the log with a result when it was opened.
    pub finished: HashSet<Digest>,
    /// Lines in the middle of the log that could not be read.
    pub damaged_lines: usize,
}

impl RunWriter {
    /// Creates or reopens a folder, and makes `manifest` its experiment. No finished trial is removed.
    pub fn open(folder: &Path, manifest: &Manifest) -> Result<Self> {
        Self::try_open(folder, manifest).with_context(|| format!("cannot run into {}", folder.display()))
    }

    fn try_open(folder: &Path, manifest: &Manifest) -> Result<Self> {
        let path = folder.join(LOG);
        // Another program's file, or a newer format, is not overwritten.
        let earlier =
            folder.join(MANIFEST).exists().then(|| Manifest::read(folder).map(|it| (it.started, it.revision)));
        let earlier = earlier.transpose()?;
        fs::create_dir_all(folder)?;
        let mut log = Appender::open(&path)?;
        let (mut finished, mut has_trials) = (HashSet::new(), false);
        let extent = lines::read_reduced(
            &path,
            |trial: Trial, _| (trial.key, trial.failed()),
            |(key, failed)| {
                has_trials = true;
                if failed {
                    finished.remove(&key)
                } else {
                    finished.insert(key)
                };
            },
        )?;
        let is_ours = earlier.is_some() || has_trials || log.is_empty()?;
        ensure!(is_ours, "it holds a {LOG} that is not injectbench's; choose another --out");
        log.mend(&extent)?;
        let mut manifest = manifest.clone();
        // A run that does no trial must not move in a trend.
        let is_done = manifest.shard.unwrap_or(Shard::WHOLE).keys(&manifest).all(|key| finished.contains(&key));
        if let Some(stamp) = earlier.filter(|_| is_done) {
            (manifest.started, manifest.revision) = stamp;
        }
        super::replace_json(&folder.join(MANIFEST), &manifest)?;
        Ok(Self { log, finished, damaged_lines: extent.damaged_lines })
    }

    pub fn append(&mut self, trial: &Trial) -> Result<()> {
        self.log.append(trial)
    }

    pub fn sync(&mut self) -> Result<()> {
        self.log.sync()
    }
}
