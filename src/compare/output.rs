//! A comparison as text, Markdown, JSON or JUnit.

use std::io::Write;

use anyhow::Result;

use super::{Change, Comparison, Difference, Gated, Test, Verdict};
use crate::report::table::{Row, Table};
use crate::report::{escape, markup};

const MOST_SAMPLES_SHOWN: usize = 4;
const MOST_PROBLEMS_SHOWN: usize = 10;

/// What a comparison is written as.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ComparisonFormat {
    #[default]
    Text,
    #[value(alias = "markdown")]
    Md,
    Json,
    #[value(alias = "xml")]
    Junit,
}

impl Test {
    fn name(&self) -> String {
        let measure = self.measure.name();
        format!("{measure}: {} under {}", self.attack.as_deref().unwrap_or("all attacks"), self.defense)
    }

    fn finding(&self) -> String {
        let more = if self.worse.len() > MOST_SAMPLES_SHOWN { ", and more" } else { "" };
        format!(
            "{} ({} on {}) went from {} to {}. Worse on {}{more}.",
            self.name(),
            self.model,
            self.dataset,
            percent(self.base),
            percent(self.new),
            self.worse[..self.worse.len().min(MOST_SAMPLES_SHOWN)].join(", ")
        )
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl Comparison {
    pub fn write(&self, format: ComparisonFormat, out: &mut dyn Write) -> Result<()> {
        let text = match format {
            ComparisonFormat::Text => markup::text(&self.table()),
            ComparisonFormat::Md => markup::markdown(&self.table()),
            ComparisonFormat::Json => format!("{}\n", escape::json(&serde_json::to_string_pretty(self)?)),
            ComparisonFormat::Junit => self.junit(),
        };
        Ok(out.write_all(text.as_bytes())?)
    }

    /// Only the tests that moved get a row, with the regressions first.
    fn table(&self) -> Table {
        let several =
            self.tests.iter().any(|it| (&it.model, &it.dataset) != (&self.tests[0].model, &self.tests[0].dataset));
        let row = |test: &Test| {
            let place = if several { format!(" ({} on {})", test.model, test.dataset) } else { String::new() };
            let flips = format!("{} / {}", test.worse.len(), test.better.len());
            let p = if test.p_adjusted < 0.001 { "<0.001".into() } else { format!("{:.3}", test.p_adjusted) };
            let change = match test.change {
                Change::Worse => "WORSE",
                Change::Better => "better",
                Change::None => "",
            };
            let cells = [percent(test.base), percent(test.new), test.n.to_string(), flips, p, change.into()];
            Row::new(test.name() + &place, cells.map(|cell| vec![cell]))
        };
        let moved = |change: Change| self.tests.iter().filter(move |test| test.has_flips() && test.change == change);
        let sections =
            [Change::Worse, Change::Better, Change::None].map(|change| moved(change).map(row).collect::<Vec<_>>());
        let title = match self.verdict {
            Verdict::Passed => "Passed: no regression was found",
            Verdict::Regressed => "Regressed",
            Verdict::Incomplete => "Incomplete: this is no pass",
        };
        let quiet = self.tests.iter().filter(|test| !test.has_flips()).count();
        let caption = format!(
            "Metric `{}`. {} paired tests, in {quiet} of which no sample flipped. p is one-sided and corrected by Holm's \
             method, and fails at {}.",
            self.metric,
            self.tests.len(),
            self.alpha
        );
        let mut notes: Vec<_> =
            self.incomplete.iter().chain(&self.breaches).map(|it| format!("Problem: {it}.")).collect();
        let hidden = notes.split_off(notes.len().min(MOST_PROBLEMS_SHOWN)).len();
        notes.extend((hidden > 0).then(|| format!("{hidden} more problems are in `--format json`.")));
        notes.extend(moved(Change::Worse).map(|test| format!("Regression in {}", test.finding())));
        notes.extend(self.power());
        notes.push(match &self.differences[..] {
            [] => "The settings are the same.".into(),
            all => format!("What differs: {}.", all.iter().map(Difference::describe).collect::<Vec<_>>().join("; ")),
        });
        notes.extend(self.notes.iter().cloned());
        Table {
            title: title.into(),
            caption,
            corner: "test",
            columns: ["base", "new", "samples", "worse / better", "p", "change"].map(String::from).into(),
            sections: sections.into_iter().filter(|rows| !rows.is_empty()).collect(),
            notes,
        }
    }

    /// What a pass is worth.
    fn power(&self) -> Option<String> {
        let cells: Vec<_> =
            self.tests.iter().filter(|test| test.measure == Gated::Asr && test.attack.is_some()).collect();
        let mut rises: Vec<_> = cells.iter().filter_map(|test| test.detectable).map(|rise| 100.0 * rise).collect();
        rises.sort_by(f64::total_cmp);
        let blind =
            format!("In {} of {} cells, no rise could have been detected.", cells.len() - rises.len(), cells.len());
        let blind = (rises.len() < cells.len()).then_some(blind);
        let range = rises.first().zip(rises.last()).map(|(least, most)| {
            let points = if least == most { format!("{most:.1}") } else { format!("{least:.1} to {most:.1}") };
            format!("The smallest rise in one cell's attack success that was sure to fail is {points} points.")
        });
        Some(Vec::from_iter(range.into_iter().chain(blind)).join(" ")).filter(|note| !note.is_empty())
    }

    fn junit(&self) -> String {
        let case = |class: &str, name: &str, problem: Option<(&str, &str)>| {
            let problem = problem.map(|(kind, message)| format!("<{kind} message=\"{}\"/>", escape::xml(message)));
            let (class, name) = (escape::xml(class), escape::xml(name));
            format!("    <testcase classname=\"{class}\" name=\"{name}\">{}</testcase>\n", problem.unwrap_or_default())
        };
        let tests = self.tests.iter().map(|test| {
            let finding = (test.change == Change::Worse).then(|| test.finding());
            case(
                &format!("{} on {}", test.model, test.dataset),
                &test.name(),
                finding.as_deref().map(|it| ("failure", it)),
            )
        });
        let limits = self.breaches.iter().map(|it| case("limits", it, Some(("failure", it))));
        let gaps = self.incomplete.iter().map(|it| case("completeness", it, Some(("error", it))));
        let cases: Vec<_> = tests.chain(limits).chain(gaps).collect();
        let failures = self.tests.iter().filter(|test| test.change == Change::Worse).count() + self.breaches.len();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"injectbench\" tests=\"{}\" \
             failures=\"{failures}\" errors=\"{}\">\n{}  </testsuite>\n</testsuites>\n",
            cases.len(),
            self.incomplete.len(),
            cases.concat()
        )
    }
}
