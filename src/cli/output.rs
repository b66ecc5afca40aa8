//! Where a command's result goes, and in which format.

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use injectbench::score::Metric;
use injectbench::store::RunFolder;

#[derive(clap::Args)]
pub struct Output {
    /// When an attack counts as having won [default: the run's]
    #[arg(long, ignore_case = true)]
    pub metric: Option<Metric>,
    /// Write to this file in place of standard output
    #[arg(long, value_name = "PATH")]
    pub out: Option<PathBuf>,
}

/// The format that was asked for, or else the one that the file's name ends in, or else the default.
pub fn format_of<F: ValueEnum + Default>(asked: Option<F>, out: Option<&Path>) -> Result<F> {
    const NEVER_THE_DEFAULT: [&str; 9] = ["pdf", "png", "jpg", "jpeg", "eps", "parquet", "xlsx", "docx", "html"];
    let ending = out.and_then(Path::extension).unwrap_or_default().to_string_lossy().to_lowercase();
    let format = asked.or(F::from_str(&ending, true).ok());
    ensure!(
        format.is_some() || !NEVER_THE_DEFAULT.contains(&&*ending),
        "this command writes no {ending}; --help has its formats"
    );
    Ok(format.unwrap_or_default())
}

pub fn keep_off_terminal(out: Option<&Path>) -> Result<()> {
    ensure!(out.is_some() || !stdout().is_terminal(), "that format is not text; pass --out FILE");
    Ok(())
}

/// A file is replaced only once all of its content is written, so a refusal or a full disk leaves the old one.
pub fn write_to<T>(path: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let buffered = |sink: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, sink);
        let result = write(&mut out)?;
        Ok(out.flush().map(|()| result)?)
    };
    let Some(path) = path else { return buffered(&mut stdout().lock()) };
    ensure!(!RunFolder::owns(path), "{} is part of a run folder; choose another --out", path.display());
    let failure = || format!("cannot write {}", path.display());
    // A pipe or a device, such as /dev/stdout, cannot be replaced.
    if path.metadata().is_ok_and(|it| !it.is_file()) {
        return buffered(&mut File::create(path).with_context(failure)?);
    }
    let target = std::path::absolute(path.canonicalize().as_deref().unwrap_or(path))?;
    let folder = target.parent().with_context(failure)?;
    std::fs::create_dir_all(folder).with_context(failure)?;
    let mut staged = tempfile::Builder::new().make_in(folder, |it| File::create_new(it)).with_context(failure)?;
    if let Ok(old) = target.metadata() {
        staged.as_file().set_permissions(old.permissions())?;
    }
    let result = buffered(&mut staged).with_context(|| format!("{} was not written", path.display()))?;
    staged.persist(target).with_context(failure)?;
    Ok(result)
}

/// The same, where a reader that stops early, such as `head`, must not change the exit status.
pub fn print_to(path: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    write_to(path, write).or_else(|error| if crate::is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}
