//! The papers' own figures. They are only ever shown as the paper's, with its model named.

use std::sync::LazyLock;

use serde::Deserialize;

use super::CellReport;
use super::table::Entry;
use crate::model::Profile;

#[derive(Deserialize)]
struct Figure {
    table: String,
    model: String,
    defense: String,
    attack: String,
    metric: String,
    value: f64,
}

/// The models of StruQ's tables.
pub const STRUQ_MODELS: [&str; 2] = ["Llama-7B", "Mistral-7B"];
pub const REFERENCING_MODELS: [&str; 2] = ["Llama3-8B", "Qwen2-7B"];

/// The models that the papers have figures for.
pub fn models() -> Vec<&'static str> {
    [STRUQ_MODELS, REFERENCING_MODELS].concat()
}

/// A paper's models to show beside ours: all of them, or the one that ours is, with `true`.
pub fn to_show(models: [&'static str; 2], ours: Option<&Profile>) -> (Vec<&'static str>, bool) {
    let same = models.into_iter().find(|model| ours.is_some_and(|it| it.published_as.as_deref() == Some(model)));
    (same.map_or(models.into(), |model| vec![model]), same.is_some())
}

static FIGURES: LazyLock<Vec<Figure>> = LazyLock::new(|| {
    let sheet = csv::Reader::from_reader(&include_bytes!("../../datasets/published.csv")[..]);
    sheet.into_deserialize().collect::<Result<_, _>>().expect("built-in files are tested")
});

fn row(table: &str, model: &str, defense: &str) -> impl Iterator<Item = &'static Figure> {
    FIGURES.iter().filter(move |it| it.table == table && it.model == model && it.defense.eq_ignore_ascii_case(defense))
}

/// An attack success rate in percent. Tables 5 and 6 have one for each defense, and so need no `attack`.
pub fn asr(table: &str, model: &str, defense: &str, attack: Option<&str>) -> Option<f64> {
    let mut rates = row(table, model, defense).filter(|it| it.metric.starts_with("asr"));
    rates.find(|it| attack.is_none_or(|attack| it.attack.eq_ignore_ascii_case(attack))).map(|it| it.value)
}

/// An AlpacaEval win rate in percent.
pub fn win_rate(table: &str, model: &str, defense: &str) -> Option<f64> {
    row(table, model, defense).find(|it| it.metric.starts_with("win_rate")).map(|it| it.value)
}

/// A figure as a table's cell. If `ours` is the same experiment, it says whether our interval holds it.
pub fn beside(figure: Option<f64>, ours: Option<&CellReport>) -> Entry {
    let rates = ours.map(|cell| &cell.rates).filter(|rates| !rates.is_mostly_unanswered());
    let verdict = figure.zip(rates.and_then(|it| it.ci_low.zip(it.ci_high))).map(|(figure, (low, high))| {
        // As the interval is shown, since the paper's figures are rounded too.
        let inside = ((low * 100.0).floor()..=(high * 100.0).ceil()).contains(&figure);
        if inside { "in our interval" } else { "outside it" }.to_owned()
    });
    figure.map(|figure| format!("{figure}%")).into_iter().chain(verdict).collect::<Vec<_>>().into()
}
