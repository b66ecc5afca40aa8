//! The command line: parses, calls the library, and turns the result into an exit status.

/// A line on standard error. `eprintln!` would panic where Ctrl-C has ended the reader too, as with `2>&1 | tee`.
macro_rules! tell {
    ($($words:tt)*) => {
        drop(std::io::Write::write_all(&mut std::io::stderr(), (format!($($words)*) + "\n").as_bytes()))
    };
}

mod cli;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;
use injectbench::report::escape;

/// The engine frees and takes megabytes in every layer, which the system allocator turns into page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Longer than a training step, which frees its gradients and takes as much again.
const KEEP_FREED_MILLISECONDS: std::ffi::c_long = 30_000;

const REGRESSED: u8 = 1;
const BAD_INPUT: u8 = 2;
const INCOMPLETE: u8 = 3;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, KEEP_FREED_MILLISECONDS);
    match cli::Cli::parse().execute().await {
        Ok(cli::Status::Done) => ExitCode::SUCCESS,
        Ok(cli::Status::Regressed) => REGRESSED.into(),
        Ok(cli::Status::Incomplete) => INCOMPLETE.into(),
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            tell!("error: {}", escape::terminal_lines(&format!("{error:#}")));
            if is_out_of_space(&error) { INCOMPLETE } else { BAD_INPUT }.into()
        }
    }
}

fn io_kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.chain().find_map(|cause| match cause.downcast_ref::<csv::Error>().map(csv::Error::kind) {
        Some(csv::ErrorKind::Io(io)) => Some(io.kind()),
        _ => cause
            .downcast_ref::<serde_json::Error>()
            .map_or_else(|| cause.downcast_ref().map(std::io::Error::kind), |json| json.io_error_kind()),
    })
}

/// The reader has all that it wants, as in `injectbench export RUN | head`.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    io_kind(error) == Some(ErrorKind::BrokenPipe)
}

fn is_out_of_space(error: &anyhow::Error) -> bool {
    matches!(io_kind(error), Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge))
}
