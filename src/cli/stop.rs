//! Ctrl-C and SIGTERM. The first asks the work to stop, and a second ends the process at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use injectbench::report::escape;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

const POLL: Duration = Duration::from_millis(50);

/// A flag and not a future, because training holds the thread.
static ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn listen() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, crate::INCOMPLETE.into(), ASKED.clone())?;
        flag::register(signal, ASKED.clone())?;
    }
    Ok(())
}

pub fn is_asked() -> bool {
    ASKED.load(Ordering::Relaxed)
}

/// The work's result, or `None` if it was stopped. All that it finished is on disk, so to stop is to drop it.
pub async fn unless_asked<T>(work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    let asked = async {
        while !is_asked() {
            tokio::time::sleep(POLL).await;
        }
    };
    tokio::select! {
        result = work => if is_asked() { Ok(result.ok()) } else { result.map(Some) },
        () = asked => Ok(None),
    }
}

/// The program as the user can call it again.
pub fn program() -> &'static str {
    if std::env::var("CARGO_PKG_NAME").is_ok_and(|name| name == "injectbench") {
        "cargo run --release --"
    } else {
        "injectbench"
    }
}

/// This command again, with `more` after it.
pub fn resume_command(more: &str) -> String {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| escape::shell(&word.to_string_lossy())).collect();
    format!("{} {}{more}", program(), escape::terminal(&words.join(" ")))
}
