//! Files of JSON records, one to a line, that only grow.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A killed process loses nothing, since each record is written at once. A power cut can lose this much.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);
/// What is read at a time, and parsed on all cores.
pub const BATCH_BYTES: usize = 1 << 21;

#[derive(Default)]
pub struct Extent {
    /// The length of the file without a torn last line.
    whole_length: u64,
    pub damaged_lines: usize,
}

/// Visits each record in order. A line that cannot be read is passed over.
pub fn read<T: DeserializeOwned + Send>(path: &Path, visit: impl FnMut(T)) -> Result<Extent> {
    read_reduced(path, |record, _| record, visit)
}

/// The same, where each record is first reduced, with its offset, on all cores.
pub fn read_reduced<T: DeserializeOwned, U: Send>(
    path: &Path,
    reduce: impl Fn(T, u64) -> U + Sync,
    mut visit: impl FnMut(U),
) -> Result<Extent> {
    let mut read = || {
        let mut reader = BufReader::with_capacity(1 << 18, File::open(path)?);
        let mut next_batch = || {
            let (mut bytes, mut lines) = (Vec::with_capacity(BATCH_BYTES + (1 << 16)), Vec::new());
            while bytes.len() < BATCH_BYTES && bytes.last().is_none_or(|last| *last == b'\n') {
                let start = bytes.len();
                if reader.read_until(b'\n', &mut bytes)? == 0 {
                    break;
                }
                lines.push(start..bytes.len());
            }
            std::io::Result::Ok((bytes, lines))
        };
        let (mut extent, (mut bytes, mut lines)) = (Extent::default(), next_batch()?);
        while !lines.is_empty() {
            let parse = |line: &Range<usize>| {
                let text = str::from_utf8(&bytes[line.clone()]).ok()?;
                Some(reduce(serde_json::from_str(text).ok()?, extent.whole_length + line.start as u64))
            };
            let (records, next) = rayon::join(|| lines.par_iter().map(parse).collect::<Vec<_>>(), &mut next_batch);
            for (record, line) in records.into_iter().zip(lines.into_iter().map(|line| &bytes[line])) {
                match record {
                    Some(record) => visit(record),
                    None if !line.ends_with(b"\n") => return Ok(extent),
                    None => extent.damaged_lines += usize::from(!line.trim_ascii().is_empty()),
                }
                extent.whole_length += line.len() as u64;
            }
            (bytes, lines) = next?;
        }
        std::io::Result::Ok(extent)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Such a file, held for writing by this process alone.
pub struct Appender {
    path: PathBuf,
    file: File,
    synced: Instant,
    /// A write failed part-way, so the next record must start a line of its own.
    torn: bool,
}

impl Appender {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        super::lock(&file)?;
        Ok(Self { path: path.to_owned(), file, synced: Instant::now(), torn: false })
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.file.metadata()?.len() == 0)
    }

    /// Whether it starts with `opening`, as far as it goes.
    pub fn could_start_with(&self, opening: &[u8]) -> Result<bool> {
        let mut start = Vec::new();
        (&self.file).take(opening.len() as u64).read_to_end(&mut start)?;
        Ok(opening.starts_with(&start))
    }

    /// Removes a torn last line. A record may also be whole and lack only its line break.
    pub fn mend(&mut self, extent: &Extent) -> Result<()> {
        self.file.set_len(extent.whole_length)?;
        let mut last = *b"\n";
        if extent.whole_length > 0 {
            self.file.seek(SeekFrom::Start(extent.whole_length - 1))?;
            self.file.read_exact(&mut last)?;
        }
        Ok(if last == *b"\n" { Ok(()) } else { self.file.write_all(b"\n") }?)
    }

    pub fn append(&mut self, record: &impl Serialize) -> Result<()> {
        let mut line = Vec::from_iter(self.torn.then_some(b'\n'));
        serde_json::to_writer(&mut line, record)?;
        line.push(b'\n');
        let written = self.file.write_all(&line);
        self.torn = written.is_err();
        written.with_context(|| self.write_failure())?;
        if self.synced.elapsed() > SYNC_INTERVAL { self.sync() } else { Ok(()) }
    }

    pub fn sync(&mut self) -> Result<()> {
        self.synced = Instant::now();
        self.file.sync_data().with_context(|| self.write_failure())
    }

    fn write_failure(&self) -> String {
        format!("cannot write to {}; the work so far is kept", self.path.display())
    }
}
