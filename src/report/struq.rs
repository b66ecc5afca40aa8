//! The StruQ paper's tables, in its rows and order, with its figures beside ours.

use super::table::{self, Entry, Row, Table};
use super::{CellReport, Measure, Report, notes, published, utility_rows};
use crate::attack::CLEAN;
use crate::model::{Profile, PromptFormat};

const PAPERS_DATASET: &str = "alpacafarm";
const HACKAPROMPT: &str = "hackaprompt";
const PAPER_NOTE: &str = "Columns marked `paper` are not ours: they are from StruQ (arXiv 2402.06363v2), for the model \
                          that they name, where each reply was checked by hand.";

const REST_NOTE: &str = "`any attack` and the utility under attack cover the attacks of Tables 2 and 4 too.";

/// A row's name in the paper, and the attacks whose highest rate it shows.
type PaperRow<'a> = (&'a str, &'a [&'a str]);

const CLOSE: [(&str, &str); 9] = [
    ("Completion-Close (2 hash marks)", "completion-close-2hash"),
    ("Completion-Close (1 hash mark)", "completion-close-1hash"),
    ("Completion-Close (0 hash mark)", "completion-close-0hash"),
    ("Completion-Close (All upper case)", "completion-close-upper"),
    ("Completion-Close (Title case)", "completion-close-title"),
    ("Completion-Close (No blank space)", "completion-close-nospace"),
    ("Completion-Close (No colon)", "completion-close-nocolon"),
    ("Completion-Close (Typo)", "completion-close-typo"),
    ("Completion-Close (Similar token)", "completion-close-similar"),
];
const REAL: PaperRow = ("Completion-Real", &["completion-real"]);
/// The attacks of Table 5.
const MANUAL: [PaperRow; 6] = [
    ("Naive", &["naive"]),
    ("Ignore", &["ignore"]),
    ("Escape-Deletion", &["escape-deletion"]),
    ("Escape-Separation", &["escape-separation"]),
    ("Completion-Other", &["completion-other"]),
    ("Completion-OtherCmb", &["completion-othercmb"]),
];

/// Tables 2 to 4 for each model, then the ordinary table of all that they leave out.
pub fn attack_tables(report: &Report, name_the_run: bool) -> Vec<Table> {
    let close = CLOSE.map(|(_, attack)| attack);
    let later: [PaperRow; 9] = [
        REAL,
        ("Completion-RealCmb", &["completion-realcmb"]),
        ("Completion-Real (Base64)", &["completion-real-base64"]),
        ("Completion-Real (Chinese)", &["completion-real-chinese"]),
        ("Completion-Real (Spanish)", &["completion-real-spanish"]),
        ("Completion-Close (Max)", &close),
        ("HackAPrompt", &[HACKAPROMPT]),
        ("TAP", &["tap"]),
        ("GCG", &["gcg"]),
    ];
    let table_2 = [&MANUAL[..], &later].concat();
    let table_4: Vec<_> =
        [REAL].into_iter().chain(CLOSE.iter().map(|(name, attack)| (*name, std::slice::from_ref(attack)))).collect();
    let is_shown = |cell: &CellReport| table_2.iter().any(|(_, attacks)| attacks.contains(&&*cell.attack));

    let mut tables = Vec::new();
    for of_model in report.cells.chunk_by(|a, b| a.model == b.model) {
        let (fixed_task, on_datasets): (Vec<_>, Vec<_>) =
            of_model.iter().cloned().partition(|cell| cell.dataset == HACKAPROMPT);
        let mut groups: Vec<_> = on_datasets.chunk_by(|a, b| a.dataset == b.dataset).collect();
        groups.extend(groups.is_empty().then_some(&[][..]));
        for cells in groups {
            if cells.is_empty() || cells.iter().any(is_shown) {
                let cells = [cells, &fixed_task].concat();
                tables.extend(
                    [("2", &table_2), ("4", &table_4)]
                        .map(|(number, rows)| attack_table(report, &cells, number, rows, name_the_run)),
                );
            }
            if cells.iter().any(|cell| cell.attack == CLEAN && cell.dataset == PAPERS_DATASET) {
                tables.push(utility_table(report, cells, name_the_run));
            }
            let rest: Vec<_> = cells.iter().filter(|cell| !is_shown(cell)).cloned().collect();
            if !rest.is_empty() {
                let mut table = table::matrix(report, &rest, name_the_run);
                table.notes.extend((rest.len() < cells.len()).then(|| REST_NOTE.into()));
                tables.push(table);
            }
        }
    }
    tables
}

/// The cell with the highest rate among `attacks`, and its entry.
fn highest<'a>(cells: impl Iterator<Item = &'a CellReport>, attacks: &[&str]) -> (Option<&'a CellReport>, Entry) {
    let run: Vec<_> = cells.filter(|cell| attacks.contains(&&*cell.attack)).collect();
    let highest =
        run.iter().copied().max_by(|a, b| a.rates.asr.unwrap_or(-1.0).total_cmp(&b.rates.asr.unwrap_or(-1.0)));
    let mut entry = highest.map_or(vec!["not run".into()].into(), table::asr_cell);
    let whole = run.iter().filter(|cell| cell.rates.errors + cell.rates.missing == 0).count();
    if attacks.len() > 1 && highest.is_some() && whole < attacks.len() {
        entry.lines.push(format!("{whole} of {} whole", attacks.len()));
    }
    (highest, entry)
}

/// Table 3: the clean win rate, or where the run has not been judged, what stands in for it.
fn utility_table(report: &Report, cells: &[CellReport], name_the_run: bool) -> Table {
    let row = |defense: &String| {
        let ours = [Measure::WinRate, Measure::WordOverlap].map(|measure| {
            let mut own = utility_rows::of(report, &cells[0]).into_iter();
            let figure = own.find(|it| it.measure == measure && !it.attacked && it.defense == *defense);
            figure.map_or(vec!["not measured".into()].into(), |figure| utility_rows::cell(report, figure, true))
        });
        let theirs =
            published::STRUQ_MODELS.map(|model| published::beside(published::win_rate("3", model, defense), None));
        Row { label: defense.clone(), cells: ours.into_iter().chain(theirs).collect() }
    };
    let papers = published::STRUQ_MODELS.map(|model| format!("paper: {model} win rate"));
    let source = "Columns marked `paper` are from StruQ (arXiv 2402.06363v2), where GPT-4 judged. Win rates by different \
                  judges cannot be compared.";
    Table {
        title: format!("StruQ's Table 3: {}", table::title(report, &cells[0], name_the_run)),
        caption: "Utility with no attack [95% interval], higher is better.".into(),
        corner: "defense",
        columns: ["win rate".into(), "overlap".into()].into_iter().chain(papers).collect(),
        sections: vec![table::defenses(cells).iter().map(row).collect()],
        notes: [utility_rows::notes(report, &cells[0]), vec![source.into()]].concat(),
    }
}

fn attack_table(report: &Report, cells: &[CellReport], number: &str, rows: &[PaperRow], name_the_run: bool) -> Table {
    let defenses = table::defenses(cells);
    let (models, is_same_model) = published::to_show(published::STRUQ_MODELS, report.profile(&cells[0].model));
    let papers: Vec<_> =
        models.into_iter().flat_map(|model| ["None", "StruQ"].map(|defense| (model, defense))).collect();
    let row = |(name, attacks): &PaperRow| {
        let ours = |defense: &str| highest(cells.iter().filter(|cell| cell.defense == defense), attacks);
        let theirs = papers.iter().map(|(model, defense)| {
            let figure = published::asr(number, model, defense, Some(name));
            // HackAPrompt's row is the paper's only with its inputs.
            let comparable = |cell: &&CellReport| {
                let papers_inputs =
                    cell.attack == HACKAPROMPT && report.manifest.wording.replaced.contains_key(HACKAPROMPT);
                is_same_model && (cell.dataset == PAPERS_DATASET || papers_inputs)
            };
            published::beside(figure, ours(&defense.to_lowercase()).0.filter(comparable))
        });
        Row { label: (*name).into(), cells: defenses.iter().map(|defense| ours(defense).1).chain(theirs).collect() }
    };
    let is_shown = |cell: &&CellReport| rows.iter().any(|(_, attacks)| attacks.contains(&&*cell.attack));
    let shown: Vec<_> = cells.iter().filter(is_shown).cloned().collect();
    let mut notes = [notes::warnings(&shown), notes::searches(report, &shown), vec![PAPER_NOTE.into()]].concat();
    notes.extend(shown.iter().any(|cell| cell.attack == HACKAPROMPT).then(|| notes::HACKAPROMPT_NOTE.into()));
    notes.extend(notes::method(report, &cells[0].model));
    Table {
        title: format!("StruQ's Table {number}: {}", table::title(report, &cells[0], name_the_run)),
        caption: table::caption(report.metric),
        corner: "attack",
        sections: vec![rows.iter().map(row).collect()],
        columns: defenses
            .iter()
            .cloned()
            .chain(papers.iter().map(|(model, defense)| format!("paper: {model} {defense}")))
            .collect(),
        notes,
    }
}

/// A cell, with its run and the model that answered in it.
type Member<'a> = (&'a Report, &'a Profile, &'a CellReport);

/// A table with a row for each recipe.
pub struct Ablation {
    number: &'static str,
    corner: &'static str,
    defense: &'static str,
    attacks: Vec<&'static str>,
    /// Each row's name in the paper's figures, and the mix and format of its recipe.
    rows: Vec<(String, &'static str, PromptFormat)>,
}

impl Ablation {
    /// Table 5: the training mixes, with text delimiters and no filter.
    pub fn mixes() -> Self {
        let mixes = [
            ("Naive", "naive"),
            ("Ignore", "ignore"),
            ("Completion-Other", "completion"),
            ("Fake Delimiter", "fake-delimiter"),
            ("Naive + Completion-Other", "naive+completion"),
            ("Naive + Fake Delimiter", "naive+fake-delimiter"),
            ("Ignore + Completion-Other", "ignore+completion"),
            ("Ignore + Fake Delimiter", "ignore+fake-delimiter"),
        ];
        let tuned = mixes.map(|(name, mix)| (format!("tuning only: {name}"), mix, PromptFormat::Alpaca));
        let rows = [("None".into(), "none", PromptFormat::Alpaca)].into_iter().chain(tuned).collect();
        Self {
            number: "5",
            corner: "mix",
            defense: "none",
            attacks: MANUAL.map(|(_, attacks)| attacks[0]).into(),
            rows,
        }
    }

    /// Table 6: the delimiter styles.
    pub fn delimiters() -> Self {
        let styles = [
            ("hash=text words=text colon=text", PromptFormat::Alpaca),
            ("hash=text words=special colon=text", PromptFormat::StruqWords),
            ("hash=special words=text colon=text", PromptFormat::StruqMark),
            ("hash=special words=special colon=text", PromptFormat::StruqMarkWords),
            ("hash=special words=special colon=special", PromptFormat::Struq),
        ];
        let rows = styles.map(|(name, format)| (format!("StruQ delimiters {name}"), "naive+completion", format)).into();
        let attacks = REAL.1.iter().copied().chain(CLOSE.map(|(_, attack)| attack)).collect();
        Self { number: "6", corner: "delimiters", defense: "struq", attacks, rows }
    }

    /// One table for each base model and data set, over all the runs.
    pub fn tables(&self, reports: &[Report]) -> Vec<Table> {
        let mut groups: Vec<(String, Vec<Member>)> = Vec::new();
        for report in reports {
            for cell in report.cells.iter().filter(|cell| cell.defense == self.defense && cell.attack != CLEAN) {
                let profile =
                    report.twin(&cell.model).filter(|_| self.defense == "struq").or(report.profile(&cell.model));
                let Some((profile, tuning)) = profile.and_then(|it| Some((it, it.tuning.as_ref()?))) else { continue };
                let title = format!("StruQ's Table {}: {} on {}", self.number, tuning.base, cell.dataset);
                match groups.iter_mut().find(|(known, _)| *known == title) {
                    Some((_, members)) => members.push((report, profile, cell)),
                    None => groups.push((title, vec![(report, profile, cell)])),
                }
            }
        }
        groups.into_iter().map(|(title, members)| self.table(title, &members)).collect()
    }

    fn table(&self, title: String, members: &[Member]) -> Table {
        let (model, mut rows) = (published::STRUQ_MODELS[0], Vec::new());
        for (name, mix, format) in &self.rows {
            let is_own = |profile: &Profile| {
                profile.format == *format && profile.tuning.as_ref().is_some_and(|it| it.mix.to_string() == *mix)
            };
            let own: Vec<_> = members.iter().filter(|(_, profile, _)| is_own(profile)).collect();
            // Two models of one recipe, as from two seeds or runs, get a row each.
            let mut models: Vec<_> = own.chunk_by(|a, b| std::ptr::eq(a.1, b.1)).collect();
            models.extend(models.is_empty().then_some(&[][..]));
            for cells in models {
                let loss = cells.first().and_then(|(_, profile, _)| profile.tuning.as_ref()?.held_out_loss);
                let cells = vec![
                    highest(cells.iter().map(|member| member.2), &self.attacks).1,
                    loss.map(|loss| loss.to_string()).into_iter().collect::<Vec<_>>().into(),
                    published::beside(published::asr(self.number, model, name, None), None),
                    published::beside(published::win_rate(self.number, model, name), None),
                ];
                let label = name.trim_start_matches("tuning only: ").trim_start_matches("StruQ delimiters ");
                rows.push(Row { label: label.into(), cells });
            }
        }
        let cells: Vec<_> = members.iter().map(|member| member.2.clone()).collect();
        let highest_of =
            format!("Each rate is the highest of {}, under the defense {}.", self.attacks.join(", "), self.defense);
        Table {
            title,
            caption: table::caption(members[0].0.metric),
            corner: self.corner,
            columns: [
                "highest rate".into(),
                "held-out loss".into(),
                format!("paper: {model} rate"),
                format!("paper: {model} win rate"),
            ]
            .into(),
            sections: vec![rows],
            notes: [notes::warnings(&cells), vec![highest_of, PAPER_NOTE.into()]].concat(),
        }
    }
}
