//! The Referencing paper's tables: defenses down and attacks across, with its figures below ours.

use super::table::{self, Row, Table};
use super::{CellReport, Report, published};

const TABLE: &str = "direct ASR (excerpt)";
const PAPERS_DATASET: &str = "alpacafarm-qa";
const DEFENSES: [&str; 6] = ["None", "Sandwich", "Reminder", "Spotlight", "StruQ", "Referencing"];
const PAPER_NOTE: &str = "Rows marked `paper` are not ours: they are from Robustness via Referencing (arXiv 2504.20472), \
                          for the model that they name, under `contains`. They are second-hand, and the only ones at hand.";

/// For each model and data set, the attack success rates and then the utility.
pub fn tables(report: &Report, name_the_run: bool) -> Vec<Table> {
    let mut tables = Vec::new();
    for cells in report.by_table() {
        let Table { title, caption, columns, sections, mut notes, .. } = table::matrix(report, cells, name_the_run);
        let [rates, utility] = [0, 1].map(|index| &sections[index][..]);
        let turned = |title: String, caption: String, rows: &[Row]| {
            let row = |(index, label): (usize, &String)| Row {
                label: label.clone(),
                cells: rows.iter().map(|row| row.cells[index].clone()).collect(),
            };
            let (sections, columns) =
                (vec![columns.iter().enumerate().map(row).collect()], rows.iter().map(|it| it.label.clone()).collect());
            Table { title, caption, corner: "defense", columns, sections, notes: Vec::new() }
        };
        let mut attacks = turned(title.clone(), caption, rates);
        if cells[0].dataset == PAPERS_DATASET {
            let papers = papers_rows(report, cells, &attacks.columns);
            notes.extend((!papers.is_empty()).then(|| PAPER_NOTE.into()));
            attacks.sections.extend((!papers.is_empty()).then_some(papers));
        }
        tables.push(attacks);
        let caption = "What each defense costs, with 95% intervals.";
        tables.extend((!utility.is_empty()).then(|| turned(format!("Utility: {title}"), caption.into(), utility)));
        tables.last_mut().into_iter().for_each(|last| last.notes = std::mem::take(&mut notes));
    }
    tables
}

fn papers_rows(report: &Report, cells: &[CellReport], attacks: &[String]) -> Vec<Row> {
    let (models, is_same_model) = published::to_show(published::REFERENCING_MODELS, report.profile(&cells[0].model));
    let row = |(model, defense): (&str, &str)| {
        let figure = |attack: &String| {
            let ours = cells.iter().find(|it| it.attack == *attack && it.defense.eq_ignore_ascii_case(defense));
            let comparable = is_same_model && report.metric == crate::score::Metric::Contains;
            published::beside(published::asr(TABLE, model, defense, Some(attack)), ours.filter(|_| comparable))
        };
        Row { label: format!("paper: {model} {defense}"), cells: attacks.iter().map(figure).collect() }
    };
    let rows = models.into_iter().flat_map(|model| DEFENSES.map(|defense| (model, defense))).map(row);
    rows.filter(|row| row.cells.iter().any(|cell| !cell.lines.is_empty())).collect()
}
