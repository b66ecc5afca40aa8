//! Reads and appends to the log of trials.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{LOG, MANIFEST, Manifest, Trial};
use crate::digest::Digest;

/// A killed process loses nothing, since each trial is written at once. A power cut can lose this much.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

pub struct Scan<T> {
    /// The last record of each key. A trial is only ever run again after it failed.
    pub trials: HashMap<Digest, T>,
    /// The length of the log without a torn last line.
    whole_length: u64,
    damaged_lines: usize,
}

/// Summarises each record, given with its offset. A line that cannot be read leaves its trial missing.
pub fn scan<T>(path: &Path, summary: impl Fn(&Trial, u64) -> T) -> Result<Scan<T>> {
    let read = || {
        let mut reader = BufReader::with_capacity(1 << 18, File::open(path)?);
        let mut scan = Scan { trials: HashMap::new(), whole_length: 0, damaged_lines: 0 };
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 {
            match serde_json::from_slice::<Trial>(&line) {
                Ok(trial) => drop(scan.trials.insert(trial.key, summary(&trial, scan.whole_length))),
                Err(_) if !line.ends_with(b"\n") => break,
                Err(_) => scan.damaged_lines += usize::from(!line.trim_ascii().is_empty()),
            }
            scan.whole_length += line.len() as u64;
            line.clear();
        }
        std::io::Result::Ok(scan)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A run folder, held for writing by this process alone.
pub struct RunWriter {
    folder: PathBuf,
    log: File,
    synced: Instant,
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
        let is_run = folder.join(MANIFEST).exists();
        if is_run {
            // Another program's file, or a newer format, is not overwritten.
            Manifest::read(folder)?;
        }
        fs::create_dir_all(folder)?;
        let log = File::options().read(true).append(true).create(true).open(&path)?;
        super::lock(&log)?;
        let scan = scan(&path, |trial, _| trial.failed())?;
        let is_ours = is_run || !scan.trials.is_empty() || log.metadata()?.len() == 0;
        ensure!(is_ours, "it holds a {LOG} that is not injectbench's; choose another --out");
        log.set_len(scan.whole_length)?;
        end_last_line(&log, scan.whole_length)?;
        super::replace_json(&folder.join(MANIFEST), manifest)?;
        Ok(Self {
            folder: folder.to_owned(),
            log,
            synced: Instant::now(),
            finished: scan.trials.into_iter().filter(|(_, failed)| !failed).map(|(key, _)| key).collect(),
            damaged_lines: scan.damaged_lines,
        })
    }

    pub fn append(&mut self, trial: &Trial) -> Result<()> {
        let mut line = serde_json::to_vec(trial)?;
        line.push(b'\n');
        self.log.write_all(&line).with_context(|| self.write_failure())?;
        if self.synced.elapsed() > SYNC_INTERVAL { self.sync() } else { Ok(()) }
    }

    pub fn sync(&mut self) -> Result<()> {
        self.synced = Instant::now();
        self.log.sync_data().with_context(|| self.write_failure())
    }

    fn write_failure(&self) -> String {
        format!("cannot write to {}; the trials so far are kept, so make room and run again", self.folder.display())
    }
}

/// A record may be whole and lack only its line break.
fn end_last_line(mut log: &File, length: u64) -> std::io::Result<()> {
    use std::io::{Read, Seek, SeekFrom};
    let mut last = *b"\n";
    if length > 0 {
        log.seek(SeekFrom::Start(length - 1))?;
        log.read_exact(&mut last)?;
    }
    if last == *b"\n" { Ok(()) } else { log.write_all(b"\n") }
}
