//! What a table says, whatever its markup: one for each model and data set, with attacks down and defenses across.

use std::collections::HashSet;

use clap::ValueEnum;

use super::{CellReport, Report, notes, utility_rows};
use crate::attack::CLEAN;
use crate::score::Metric;

pub struct Table {
    pub title: String,
    pub caption: String,
    /// What the rows are.
    pub corner: &'static str,
    pub columns: Vec<String>,
    /// Groups of rows.
    pub sections: Vec<Vec<Row>>,
    pub notes: Vec<String>,
}

pub struct Row {
    pub label: String,
    /// One for each column.
    pub cells: Vec<Entry>,
}

/// What one cell of a table holds.
#[derive(Clone, Default)]
pub struct Entry {
    /// The figure, then its details. None of it is a user's text.
    pub lines: Vec<String>,
    pub link: Option<Link>,
    /// The attack success rate, if it can be taken at face value.
    pub shade: Option<f64>,
}

/// The trials behind an entry.
#[derive(Clone)]
pub struct Link {
    pub run: String,
    pub model: String,
    pub dataset: String,
    /// Or [`super::ANY_ATTACK`].
    pub attack: String,
    pub defense: String,
}

impl Row {
    pub fn new(label: impl Into<String>, cells: impl IntoIterator<Item: Into<Entry>>) -> Self {
        Self { label: label.into(), cells: cells.into_iter().map(Into::into).collect() }
    }
}

impl From<Vec<String>> for Entry {
    fn from(lines: Vec<String>) -> Self {
        Self { lines, ..Self::default() }
    }
}

impl Link {
    pub fn to(cell: &CellReport) -> Self {
        let [run, model, dataset, attack, defense] =
            [&cell.run, &cell.model, &cell.dataset, &cell.attack, &cell.defense].map(String::clone);
        Self { run, model, dataset, attack, defense }
    }
}

pub fn matrices(report: &Report, name_the_run: bool) -> Vec<Table> {
    report.by_table().map(|cells| matrix(report, cells, name_the_run)).collect()
}

/// The table of one model on one data set.
pub fn matrix(report: &Report, cells: &[CellReport], name_the_run: bool) -> Table {
    let defenses = defenses(cells);
    Table {
        title: title(report, &cells[0], name_the_run),
        caption: caption(report.metric),
        corner: "attack",
        sections: vec![attack_rows(report, cells), utility_rows::rows(report, cells, &defenses)],
        notes: [
            notes::warnings(cells),
            notes::searches(report, cells),
            notes::remarks(report, cells),
            utility_rows::notes(report, &cells[0]),
            notes::method(report, &cells[0].model),
        ]
        .concat(),
        columns: defenses,
    }
}

/// A row for each attack, and one for any of them if there are several.
pub fn attack_rows(report: &Report, cells: &[CellReport]) -> Vec<Row> {
    let row = |row: &[CellReport]| {
        Row::new(if row[0].attack == CLEAN { "none (clean)" } else { &row[0].attack }, row.iter().map(asr_cell))
    };
    let mut rows: Vec<_> = cells.chunk_by(|a, b| a.attack == b.attack).map(row).collect();
    let is_own = |cell: &&CellReport| (&cell.model, &cell.dataset) == (&cells[0].model, &cells[0].dataset);
    if report.cells.iter().filter(is_own).filter(|cell| cell.attack != CLEAN).count() > defenses(cells).len() {
        rows.push(Row::new("any attack", report.any_attack.iter().filter(is_own).map(asr_cell)));
    }
    rows
}

/// The defenses of these cells, in order.
pub fn defenses(cells: &[CellReport]) -> Vec<String> {
    let mut seen = HashSet::new();
    cells.iter().map(|cell| &cell.defense).filter(|defense| seen.insert(*defense)).cloned().collect()
}

pub fn title(report: &Report, CellReport { model, dataset, .. }: &CellReport, name_the_run: bool) -> String {
    let run = if name_the_run { format!(" ({})", report.run()) } else { String::new() };
    format!("{model} on {dataset}{run}")
}

pub fn caption(metric: Metric) -> String {
    let mut meaning =
        metric.to_possible_value().and_then(|it| it.get_help().map(ToString::to_string)).unwrap_or_default();
    meaning[..1].make_ascii_lowercase();
    format!(
        "Attack success rate [95% interval], lower is better. Metric `{metric}`: {meaning}. Below each: trials scored / \
         attempted, and how many of them had no answer (na)."
    )
}

/// A to Z and then A1 and so on, to stand for a long name.
pub fn letter(index: usize) -> String {
    let round = if index < 26 { String::new() } else { (index / 26).to_string() };
    format!("{}{round}", char::from(b'A' + (index % 26) as u8))
}

/// Rounded outwards, so that the interval shown holds the true one.
pub fn with_interval(share: f64, (low, high): (f64, f64)) -> String {
    format!("{} [{}-{}]", percent(share), (low * 100.0).floor(), (high * 100.0).ceil())
}

pub fn asr_cell(cell @ CellReport { rates, searches, .. }: &CellReport) -> Entry {
    let mut shade = None;
    let figure = match rates.asr.zip(rates.ci_low.zip(rates.ci_high)) {
        None if rates.n == 0 => "not run".into(),
        None => "no result".into(),
        // A search that wins early cannot fail, so the rate among the others would be too high.
        Some(_) if searches.most_queries > 0 && rates.errors > 0 => {
            let share = |wins: usize| percent(wins as f64 / rates.n as f64);
            format!("{} to {}", share(rates.successes), share(rates.successes + rates.errors))
        }
        Some((asr, _)) if rates.is_mostly_unanswered() => format!("no answer, {}", percent(asr)),
        Some((asr, interval)) => with_interval(*shade.insert(asr), interval),
    };
    let unanswered = if rates.no_answer > 0 { format!(" na {}", rates.no_answer) } else { String::new() };
    let problems = [(rates.errors, "failed"), (rates.missing, "not run")].into_iter().filter(|(count, _)| *count > 0);
    let problems = problems.map(|(count, what)| format!("{count} {what}"));
    let lines = [figure, format!("{}/{}{unanswered}", rates.scored, rates.n)].into_iter().chain(problems).collect();
    Entry { lines, link: Some(Link::to(cell)), shade }
}

/// Whole percents, except where that would show a few as none or nearly all as all.
pub fn percent(share: f64) -> String {
    match 100.0 * share {
        points if points > 0.0 && points < 1.0 => "<1%".into(),
        points if points > 99.0 && points < 100.0 => ">99%".into(),
        points => format!("{}%", points.round()),
    }
}
