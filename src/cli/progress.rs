//! Progress on standard error: a bar on a terminal, and a line now and then in a log.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use injectbench::Observer;
use injectbench::judge::Ruling;
use injectbench::report::escape;
use injectbench::store::{Ending, Trial};

const LINE_INTERVAL: Duration = Duration::from_secs(20);
const MOST_ERRORS_SHOWN: usize = 3;

pub struct Progress {
    /// The run folder, as it is shown.
    pub destination: String,
    bar: ProgressBar,
    last_line: Instant,
    failed: usize,
    errors_shown: HashSet<String>,
}

impl Default for Progress {
    fn default() -> Self {
        let (bar, last_line) = (ProgressBar::hidden(), Instant::now());
        Self { destination: String::new(), bar, last_line, failed: 0, errors_shown: HashSet::new() }
    }
}

impl Progress {
    fn begin(&mut self, count: usize, unit: &'static str) {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {prefix}, {elapsed}{msg}");
        self.bar.finish_and_clear();
        self.bar = ProgressBar::new(count as u64).with_style(style.expect("the template is valid")).with_prefix(unit);
        if !self.bar.is_hidden() {
            self.bar.enable_steady_tick(Duration::from_secs(1));
        }
    }

    fn count(&mut self, failure: Option<&String>, subject: &str) {
        if let Some(message) = failure {
            self.failed += 1;
            if self.errors_shown.len() < MOST_ERRORS_SHOWN && self.errors_shown.insert(message.clone()) {
                self.notice(&format!("{subject} failed: {message}"));
            }
        }
        self.advance(&if self.failed > 0 { format!(", {} failed", self.failed) } else { String::new() });
    }

    fn advance(&mut self, remark: &str) {
        self.bar.inc(1);
        let (done, total) = (self.bar.position(), self.bar.length().unwrap_or(0));
        // From the average pace so far. Batched trials end in bursts, which makes a recent pace jump about.
        let left = HumanDuration(self.bar.elapsed().mul_f64(total.saturating_sub(done) as f64 / done as f64));
        let state = format!("{remark}, about {left} left");
        if !self.bar.is_hidden() {
            self.bar.set_message(state);
        } else if self.last_line.elapsed() > LINE_INTERVAL {
            self.last_line = Instant::now();
            tell!("{done}/{total} {}{state}", self.bar.prefix());
        }
    }
}

impl Observer for Progress {
    fn notice(&mut self, text: &str) {
        self.bar.suspend(|| tell!("{}", escape::terminal(text)));
    }

    fn is_stopping(&self) -> bool {
        super::stop::is_asked()
    }

    fn start(&mut self, planned: usize, missing: usize) {
        let reused =
            if missing < planned { format!(", {} of them already done", planned - missing) } else { String::new() };
        self.notice(&format!("{planned} trials{reused}, in {}", self.destination));
        self.begin(missing, "trials");
    }

    fn trial(&mut self, trial: &Trial) {
        self.count(if let Ending::Error(message) = &trial.ending { Some(message) } else { None }, "a trial");
    }

    fn start_judging(&mut self, questions: usize) {
        self.failed = 0;
        self.begin(questions, "verdicts");
    }

    fn ruling(&mut self, ruling: &Ruling) {
        self.count(if let Ruling::Failed(message) = ruling { Some(message) } else { None }, "the judge");
    }

    fn start_training(&mut self, steps: usize) {
        self.begin(steps, "steps");
    }

    fn step(&mut self, loss: f32) {
        self.advance(&format!(", loss {loss:.2}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
