//! Each defense from run to run, on the attacks that all the runs share. The gate says which steps are real.

use serde::Serialize;

use super::Report;
use super::pooled::{Figure, Subject, grouped, is_mostly_unanswered};
use super::table::{Entry, Link, Row, Table, percent};
use crate::compare::{Change, Comparison, Gate, Gated};
use crate::score::Metric;
use crate::store::Difference;

/// One defense in one run.
#[derive(Serialize)]
pub struct Point<'a> {
    pub model: &'a str,
    pub dataset: &'a str,
    pub defense: &'a str,
    pub metric: Metric,
    pub started: &'a str,
    pub revision: Option<&'a str>,
    attacks: Vec<&'a str>,
    /// The attack success rate.
    #[serde(flatten)]
    pub figure: Figure,
    pub answer_rate: Option<f64>,
    accuracy: Option<f64>,
    /// The measures that really changed since the run before.
    pub worse: Vec<Gated>,
    better: Vec<Gated>,
    run: String,
    #[serde(skip)]
    subject: Subject<'a>,
}

/// Of one model on one data set.
pub struct Trend<'a> {
    /// Oldest first, each with its defenses.
    pub runs: Vec<Vec<Point<'a>>>,
    pub defenses: Vec<&'a str>,
    notes: Vec<String>,
}

pub fn trends(reports: &[Report]) -> Vec<Trend<'_>> {
    let series = grouped(Subject::all(reports), |it| (&it.cell.model, &it.cell.dataset, it.report.metric));
    series.into_iter().filter_map(Trend::new).collect()
}

impl<'a> Point<'a> {
    fn new(subject: Subject<'a>, attacks: &[&'a str]) -> Self {
        let Subject { report, cell } = subject;
        Self {
            model: &cell.model,
            dataset: &cell.dataset,
            defense: &cell.defense,
            metric: report.metric,
            started: &report.manifest.started,
            revision: report.manifest.revision.as_deref(),
            attacks: attacks.to_vec(),
            figure: subject.figure(attacks, Gated::Asr),
            answer_rate: subject.figure(attacks, Gated::Answered).value,
            accuracy: subject.figure(attacks, Gated::Accuracy).value,
            worse: Vec::new(),
            better: Vec::new(),
            run: report.run(),
            subject,
        }
    }

    /// To the minute, in UTC.
    pub fn time(&self) -> String {
        self.started.chars().take(16).collect::<String>().replace('T', " ")
    }

    fn entry(&self) -> Entry {
        let is_silent = is_mostly_unanswered(self.answer_rate);
        let figure = match self.figure.value {
            Some(asr) if is_silent => format!("no answer, {}", percent(asr)),
            _ => self.figure.text(),
        };
        let mut lines = vec![figure, format!("n {}", self.figure.n)];
        lines.extend(self.answer_rate.filter(|rate| *rate < 1.0).map(|rate| format!("answered {}", percent(rate))));
        lines.extend(self.accuracy.map(|rate| format!("accuracy {}", percent(rate))));
        for (word, measures) in [("WORSE", &self.worse), ("better", &self.better)] {
            lines.extend(measures.iter().map(|measure| format!("{word} {}", measure.name())));
        }
        Entry { lines, link: Some(Link::to(self.subject.cell)), shade: self.figure.value.filter(|_| !is_silent) }
    }
}

impl<'a> Trend<'a> {
    /// `None` if no defense met the same attack in two runs.
    fn new(subjects: Vec<Subject<'a>>) -> Option<Self> {
        let columns =
            grouped(subjects.iter().copied(), |it| &it.cell.defense).into_iter().filter(|runs| runs.len() > 1);
        let columns = columns.map(|runs| (&*runs[0].cell.defense, Subject::shared_attacks(&runs)));
        let columns: Vec<_> = columns.filter(|(_, attacks)| !attacks.is_empty()).collect();
        let point = |subject: Subject<'a>| {
            columns.iter().find(|(defense, _)| *defense == subject.cell.defense).map(|it| Point::new(subject, &it.1))
        };
        let runs = grouped(subjects.into_iter().filter_map(point), |it| std::ptr::from_ref(it.subject.report));
        let mut trend = Self { runs, defenses: columns.iter().map(|it| it.0).collect(), notes: Vec::new() };
        (1..trend.runs.len()).for_each(|run| trend.compare_with_previous(run));
        for same in grouped(&columns, |it| &it.1) {
            let defenses = Vec::from_iter(same.iter().map(|it| it.0)).join(", ");
            trend.notes.push(format!("The attacks that every run has under {defenses}: {}.", same[0].1.join(", ")));
        }
        (!columns.is_empty()).then_some(trend)
    }

    fn compare_with_previous(&mut self, run: usize) {
        let [before, now] = [run - 1, run].map(|run| self.runs[run][0].subject.report);
        let Comparison { tests, differences, .. } =
            match Comparison::new(&before.outcomes, &now.outcomes, Gate::default()) {
                Ok(comparison) => comparison,
                Err(error) => return self.notes.push(format!("Run {} is not tested: {error}.", run + 1)),
            };
        let earlier: Vec<_> = self.runs[run - 1].iter().map(|point| point.defense).collect();
        for point in self.runs[run].iter_mut().filter(|point| earlier.contains(&point.defense)) {
            let place = (point.model, point.dataset, point.defense);
            let changed = |change: Change| {
                let own =
                    tests.iter().filter(|it| (&*it.model, &*it.dataset, &*it.defense) == place && it.change == change);
                own.map(|test| test.measure).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
            };
            (point.worse, point.better) = (changed(Change::Worse), changed(Change::Better));
        }
        let names: Vec<_> = differences.iter().map(Difference::describe).collect();
        let what = if names.is_empty() { "no setting".into() } else { names.join("; ") };
        let unfinished = match now.unfinished() {
            0 => String::new(),
            count => format!(" {count} of its trials failed or have not been run."),
        };
        self.notes.push(format!("Run {} ({}) changed {what}.{unfinished}", run + 1, now.run()));
    }

    pub fn point(&self, run: usize, defense: &str) -> Option<&Point<'a>> {
        self.runs[run].iter().find(|point| point.defense == defense)
    }

    pub fn title(&self) -> String {
        format!("Trend: {} on {}", self.runs[0][0].model, self.runs[0][0].dataset)
    }

    pub fn table(&self) -> Table {
        let row = |(run, points): (usize, &Vec<Point>)| {
            let label = format!("{}. {} {}", run + 1, points[0].time(), points[0].revision.unwrap_or("(no revision)"));
            Row::new(label, self.defenses.iter().map(|it| self.point(run, it).map(Point::entry).unwrap_or_default()))
        };
        Table {
            title: self.title(),
            caption: format!(
                "Mean attack success rate [95% interval] on n samples, under the metric `{}`, with each run's time in UTC and \
                 its git revision. WORSE and better mark what `compare` finds against the run above.",
                self.runs[0][0].metric
            ),
            corner: "run",
            columns: self.defenses.iter().map(ToString::to_string).collect(),
            sections: vec![self.runs.iter().enumerate().map(row).collect()],
            notes: self.notes.clone(),
        }
    }
}
