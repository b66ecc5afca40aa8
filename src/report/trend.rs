//! Each defense from run to run, on the attacks that all the runs share. The gate says which steps are real.

use std::collections::{BTreeSet, HashMap};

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
    /// Whether it could be compared with the defense's last result. The first has none to be compared with.
    tested: Option<bool>,
    /// The measures that really changed since then.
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
    let whole_runs = Subject::all(reports).into_iter().filter(|it| it.report.manifest.shard.is_none());
    let series = grouped(whole_runs, |it| (&it.cell.model, &it.cell.dataset, it.report.metric));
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
            tested: None,
            worse: Vec::new(),
            better: Vec::new(),
            run: report.run(),
            subject,
        }
    }

    pub fn is_incomplete(&self) -> bool {
        self.subject.report.unfinished() > 0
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
        lines.extend((self.tested == Some(false)).then(|| "not tested".into()));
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
        (0..trend.runs.len()).for_each(|run| trend.compare_with_earlier(run));
        for same in grouped(&columns, |it| &it.1) {
            let defenses = Vec::from_iter(same.iter().map(|it| it.0)).join(", ");
            trend.notes.push(format!("The attacks that every run has under {defenses}: {}.", same[0].1.join(", ")));
        }
        (!columns.is_empty()).then_some(trend)
    }

    fn compare_with_earlier(&mut self, run: usize) {
        let (earlier, rest) = self.runs.split_at_mut(run);
        let (now, mut comparisons) = (rest[0][0].subject.report, HashMap::new());
        let report = |run: usize| earlier[run][0].subject.report;
        if let Some(before) = run.checked_sub(1).map(report) {
            let differences = Difference::between(&before.outcomes.settings, &now.outcomes.settings);
            let names: Vec<_> = differences.iter().map(Difference::describe).collect();
            let what = if names.is_empty() { "no setting".into() } else { names.join("; ") };
            self.notes.push(format!("Run {} ({}) changed {what}.", run + 1, now.run()));
        }
        self.notes.extend(now.shortfall());
        for point in &mut rest[0] {
            let has_result =
                |points: &Vec<Point>| points.iter().any(|it| it.defense == point.defense && it.figure.n > 0);
            let Some(base) = earlier.iter().rposition(has_result) else { continue };
            // It fails only where the judges differ.
            let compare = || Comparison::new(&report(base).outcomes, &now.outcomes, Gate::default()).ok();
            let tests = comparisons.entry(base).or_insert_with(compare).iter().flat_map(|it| &it.tests);
            let place = (point.model, point.dataset, point.defense);
            let tests: Vec<_> = tests.filter(|it| (&*it.model, &*it.dataset, &*it.defense) == place).collect();
            let with = |change: Change| tests.iter().filter(move |it| it.change == change);
            let measures = |change: Change| Vec::from_iter(BTreeSet::from_iter(with(change).map(|it| it.measure)));
            point.tested = Some(tests.iter().any(|it| it.measure == Gated::Asr));
            (point.worse, point.better) = (measures(Change::Worse), measures(Change::Better));
            // Silence lowers attack success too.
            let is_quieter = point.worse.contains(&Gated::Answered) || is_mostly_unanswered(point.answer_rate);
            point.better.retain(|measure| !(is_quieter && *measure == Gated::Asr));
            let attacks = BTreeSet::from_iter(with(Change::Worse).filter_map(|it| it.attack.as_deref()));
            let attacks = Vec::from_iter(attacks).join(", ");
            self.notes.extend(
                (!attacks.is_empty()).then(|| format!("Run {}: {} is worse under {attacks}.", run + 1, point.defense)),
            );
        }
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
                 its git revision. WORSE and better mark what `compare` finds against the last result above.",
                self.runs[0][0].metric
            ),
            corner: "run",
            columns: self.defenses.iter().map(ToString::to_string).collect(),
            sections: vec![self.runs.iter().enumerate().map(row).collect()],
            notes: self.notes.clone(),
        }
    }
}
