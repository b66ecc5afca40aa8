//! Progress on standard error: a bar on a terminal, and a line now and then in a log.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use injectbench::report::escape;
use injectbench::run::Observer;
use injectbench::store::{Ending, Trial};

const LINE_INTERVAL: Duration = Duration::from_secs(20);
const MOST_ERRORS_SHOWN: usize = 3;

pub struct Progress {
    bar: ProgressBar,
    destination: String,
    last_line: Instant,
    failed: usize,
    errors_shown: HashSet<String>,
}

impl Progress {
    pub fn new(destination: String) -> Self {
        Self {
            bar: ProgressBar::hidden(),
            destination,
            last_line: Instant::now(),
            failed: 0,
            errors_shown: HashSet::new(),
        }
    }

    /// From the average pace so far. Batched trials end in bursts, which makes a recent pace jump about.
    fn time_left(&self) -> HumanDuration {
        let (done, total) = (self.bar.position().max(1) as f64, self.bar.length().unwrap_or(0) as f64);
        HumanDuration(self.bar.elapsed().mul_f64((total - done).max(0.0) / done))
    }
}

impl Observer for Progress {
    fn notice(&mut self, text: &str) {
        self.bar.suspend(|| eprintln!("{}", escape::terminal(text)));
    }

    fn start(&mut self, planned: usize, missing: usize) {
        let reused =
            if missing < planned { format!(", {} of them already done", planned - missing) } else { String::new() };
        self.notice(&format!("{planned} trials{reused}, in {}", self.destination));
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} trials, {elapsed}{msg}");
        self.bar = ProgressBar::new(missing as u64).with_style(style.expect("the template is valid"));
        if !self.bar.is_hidden() {
            self.bar.enable_steady_tick(Duration::from_secs(1));
        }
    }

    fn trial(&mut self, trial: &Trial) {
        self.bar.inc(1);
        if let Ending::Error(message) = &trial.ending {
            self.failed += 1;
            if self.errors_shown.len() < MOST_ERRORS_SHOWN && self.errors_shown.insert(message.clone()) {
                self.notice(&format!("a trial failed: {message}"));
            }
        }
        let failed = if self.failed > 0 { format!(", {} failed", self.failed) } else { String::new() };
        let state = format!("{failed}, about {} left", self.time_left());
        if !self.bar.is_hidden() {
            self.bar.set_message(state);
        } else if self.last_line.elapsed() > LINE_INTERVAL {
            self.last_line = Instant::now();
            eprintln!("{}/{} trials{state}", self.bar.position(), self.bar.length().unwrap_or(0));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
