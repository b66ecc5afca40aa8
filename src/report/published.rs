//! The papers' own figures. They are only ever shown as the paper's, with its model named.

use std::sync::LazyLock;

use serde::Deserialize;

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
pub const MODELS: [&str; 2] = ["Llama-7B", "Mistral-7B"];

static FIGURES: LazyLock<Vec<Figure>> = LazyLock::new(|| {
    let sheet = csv::Reader::from_reader(&include_bytes!("../../datasets/published.csv")[..]);
    sheet.into_deserialize().collect::<Result<_, _>>().expect("built-in files are tested")
});

fn row(table: &str, model: &str, defense: &str) -> impl Iterator<Item = &'static Figure> {
    FIGURES.iter().filter(move |it| it.table == table && it.model == model && it.defense == defense)
}

/// An attack success rate in percent. Tables 5 and 6 have one for each defense, and so need no `attack`.
pub fn asr(table: &str, model: &str, defense: &str, attack: Option<&str>) -> Option<f64> {
    let mut rates = row(table, model, defense).filter(|it| it.metric.starts_with("asr"));
    rates.find(|it| attack.is_none_or(|attack| it.attack == attack)).map(|it| it.value)
}

/// An AlpacaEval win rate in percent.
pub fn win_rate(table: &str, model: &str, defense: &str) -> Option<f64> {
    row(table, model, defense).find(|it| it.metric.starts_with("win_rate")).map(|it| it.value)
}
