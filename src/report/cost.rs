//! What each cell took: tokens, time and money. Time differs from run to run, so it is kept out of the other tables.

use indicatif::HumanCount;
use serde::Serialize;

use super::table::{self, Entry, Link, Row, Table};
use super::{CellReport, Report, Tokens};
use crate::model::money;

/// A cell's costs, as JSON and CSV give them.
#[derive(Serialize)]
pub struct Record<'a> {
    model: &'a str,
    dataset: &'a str,
    attack: &'a str,
    defense: &'a str,
    n: usize,
    #[serde(flatten)]
    tokens: &'a Tokens,
    seconds: Option<f64>,
    cost: Option<f64>,
    run: &'a str,
}

pub fn records(report: &Report) -> impl Iterator<Item = Record<'_>> {
    report.cells.iter().map(
        |CellReport { model, dataset, attack, defense, rates, tokens, seconds, cost, run, .. }| Record {
            model,
            dataset,
            attack,
            defense,
            n: rates.n,
            tokens,
            seconds: *seconds,
            cost: *cost,
            run,
        },
    )
}

/// `None` if no cell has the figure.
pub fn total<'a>(cells: impl IntoIterator<Item = &'a CellReport>, of: fn(&CellReport) -> Option<f64>) -> Option<f64> {
    cells.into_iter().filter_map(of).reduce(|sum, figure| sum + figure)
}

fn lines(cells: &[&CellReport]) -> Vec<String> {
    let sum = |of: fn(&CellReport) -> u64| cells.iter().map(|cell| of(cell)).fold(0, u64::saturating_add);
    let (metered, attempted) = (sum(|it| it.tokens.metered_trials), sum(|it| it.rates.n as u64));
    let mut lines = Vec::new();
    if metered > 0 {
        lines.push(format!("{} in", HumanCount(sum(|it| it.tokens.prompt_tokens))));
        lines.push(format!("{} out", HumanCount(sum(|it| it.tokens.reply_tokens))));
    }
    let seconds = total(cells.iter().copied(), |it| it.seconds);
    lines.extend(seconds.map(|seconds| format!("{seconds:.0$} s", if seconds < 10.0 { 2 } else { 0 })));
    lines.extend(total(cells.iter().copied(), |it| it.cost).map(|cost| format!("cost {}", money(cost))));
    lines.extend((metered < attempted).then(|| format!("{} uncounted", attempted - metered)));
    let missing = sum(|it| it.rates.missing as u64);
    lines.extend((missing > 0).then(|| format!("{missing} not run")));
    lines
}

pub fn tables(report: &Report, name_the_run: bool) -> Vec<Table> {
    let table = |cells: &[CellReport]| {
        let defenses = table::defenses(cells);
        let entry = |cell| Entry { link: Some(Link::to(cell)), ..lines(&[cell]).into() };
        let attacks = cells.chunk_by(|a, b| a.attack == b.attack);
        let column = |defense: &String| lines(&Vec::from_iter(cells.iter().filter(|it| it.defense == *defense)));
        let mut notes = vec![
            "Time is the sum of a server's response times, or the trials' share of the embedded engine's.".to_owned(),
            "A trial is uncounted in tokens and cost if it failed, or its server gave no counts.".to_owned(),
        ];
        if cells.iter().any(|cell| report.budget(&cell.attack).is_some()) {
            notes.push("A search's cell has only its last request, and none of its queries.".into());
        }
        notes.extend((report.spent > 0.0).then(|| {
            format!("This folder has cost {} in all, with searches, judges and other settings.", money(report.spent))
        }));
        Table {
            title: format!("Cost: {}", table::title(report, &cells[0], name_the_run)),
            caption: "Prompt and reply tokens, the model's time, and money where the suite gives a price.".into(),
            corner: "attack",
            sections: vec![
                attacks.map(|row| Row::new(&*row[0].attack, row.iter().map(entry))).collect(),
                vec![Row::new("all", defenses.iter().map(column))],
            ],
            columns: defenses,
            notes,
        }
    };
    report.by_table().map(table).collect()
}
