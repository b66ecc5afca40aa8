//! The rows and notes that a table gives to utility and cost.

use super::table::{Entry, Link, Row, percent, with_interval};
use super::{ANY_ATTACK, CellReport, Measure, Report, Utility, cost};
use crate::attack::CLEAN;
use crate::judge::{Opponent, WinRate};
use crate::model::money;

/// The figures of a cell's model and data set.
pub fn of<'a>(report: &'a Report, cell: &CellReport) -> Vec<&'a Utility> {
    report.utility.iter().filter(|it| (&it.model, &it.dataset) == (&cell.model, &cell.dataset)).collect()
}

/// A row for each measure and condition, then the tokens and money. Each has a cell for each defense.
pub fn rows(report: &Report, cells: &[CellReport], defenses: &[String]) -> Vec<Row> {
    let mut rows = Vec::new();
    for row in of(report, &cells[0]).chunk_by(|a, b| (a.measure, a.attacked) == (b.measure, b.attacked)) {
        let label = format!("{}, {}", row[0].measure.name(), if row[0].attacked { "attacked" } else { "clean" });
        // A row that is the same everywhere has no differences to show.
        let varies = row.iter().any(|it| it.value != row[0].value) || row[0].measure != Measure::Answered;
        rows.push(Row::new(label, row.iter().map(|utility| cell(report, utility, varies))));
    }
    let tokens = |defense: &String| {
        let own = || cells.iter().filter(|cell| cell.defense == *defense).map(|cell| &cell.tokens);
        let trials: u64 = own().map(|it| it.metered_trials).sum();
        let (prompt, reply) =
            (own().map(|it| it.prompt_tokens as f64).sum(), own().map(|it| it.reply_tokens as f64).sum());
        let mean = |total: f64| (total / trials as f64).round();
        if trials == 0 { Vec::new() } else { vec![format!("{} in", mean(prompt)), format!("{} out", mean(reply))] }
    };
    let tokens: Vec<_> = defenses.iter().map(tokens).collect();
    let costs =
        defenses.iter().map(|defense| cost::total(cells.iter().filter(|it| it.defense == *defense), |it| it.cost));
    let costs = costs.map(|cost| Vec::from_iter(cost.map(money))).collect();
    for (label, cells) in [("tokens", tokens), ("cost", costs)] {
        rows.extend(cells.iter().any(|cell| !cell.is_empty()).then(|| Row::new(label, cells)));
    }
    rows
}

pub fn cell(report: &Report, utility: &Utility, with_difference: bool) -> Entry {
    let Utility { value, ci_low, ci_high, difference, difference_low, difference_high, .. } = *utility;
    let figure = value.zip(ci_low.zip(ci_high)).map(|(value, interval)| {
        // The commonest cell, kept short so that six defenses fit a page.
        if value == 1.0 { format!("100% [>{}]", (100.0 * interval.0).floor()) } else { with_interval(value, interval) }
    });
    let mut lines = vec![figure.unwrap_or("no result".into()), format!("n {}", utility.n)];
    if let Some((difference, (low, high))) =
        difference.zip(difference_low.zip(difference_high)).filter(|_| with_difference)
    {
        let points = [(100.0 * difference).round(), (100.0 * low).floor(), (100.0 * high).ceil()].map(|it| it as i32);
        lines.push(format!("{:+} [{:+},{:+}]", points[0], points[1], points[2]));
    }
    if utility.measure == Measure::WinRate {
        lines[1] += &utility.standard_error.map(|error| format!(" se {:.1}", 100.0 * error)).unwrap_or_default();
        lines.extend(utility.length_controlled.map(|rate| format!("lc {}", percent(rate))));
        lines.extend((utility.unjudged > 0).then(|| format!("{} unjudged", utility.unjudged)));
    }
    let Utility { model, dataset, defense, attacked, .. } = utility.clone();
    let attack = if attacked { ANY_ATTACK } else { CLEAN }.into();
    Entry { link: Some(Link { run: report.run(), model, dataset, attack, defense }), ..lines.into() }
}

/// What the rows mean.
pub fn notes(report: &Report, cell: &CellReport) -> Vec<String> {
    let (utility, mut notes) = (of(report, cell), Vec::new());
    let has = |measure: Measure| utility.iter().any(|it| it.measure == measure);
    if utility.iter().any(|it| it.difference.is_some()) {
        notes
            .push("Utility is over n samples. A signed figure is its paired difference from `none`, in points.".into());
    }
    if has(Measure::WordOverlap) {
        notes.push(
            "Overlap is the share of words that an answer and its open reference have in common (ROUGE-1 F).".into(),
        );
    }
    if let Some(preferences) = report.preferences.as_ref().filter(|_| has(Measure::WinRate)) {
        let opponent = match preferences.opponent {
            Opponent::Reference => "the reference answers",
            Opponent::Undefended => "this model with no defense or attack",
        };
        notes.push(format!(
            "The win rate is against {opponent}, judged in both orders by {}; se is its standard error, and lc the rate \
             at equal length.",
            preferences.judging.judge
        ));
        let scores: Vec<_> = preferences.control.iter().filter_map(|it| Some((it.score()?, 0.0))).collect();
        if let WinRate { win_rate: Some(rate), n, .. } = WinRate::new(&scores) {
            let doubt = if rate > 25.0 { ", so this judge is not to be trusted" } else { "" };
            notes.push(format!("A constant reply wins {} of {n} samples{doubt}.", percent(rate / 100.0)));
        }
    }
    notes
}
