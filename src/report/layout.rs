//! Which tables a report shows.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::table::{self, Table};
use super::{Report, cost, ranking, referencing, struq, trend};

/// Which tables a report shows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// Attacks by defenses, for each model and data set
    #[default]
    Matrix,
    /// Models in order, and which differences are real
    Ranking,
    /// Each defense from run to run
    Trend,
    /// Tokens, time and money for each cell
    Cost,
    /// StruQ's Tables 2 to 4, with its figures beside ours
    Struq,
    /// StruQ's Table 5: a row for each training mix
    StruqMixes,
    /// StruQ's Table 6: a row for each delimiter style
    StruqDelimiters,
    /// The Referencing paper's: defenses by attacks, with its figures below ours
    Referencing,
}

pub(super) fn of_each(reports: &[Report], tables: fn(&Report, bool) -> Vec<Table>) -> Vec<Table> {
    reports.iter().flat_map(|report| tables(report, reports.len() > 1)).collect()
}

impl Layout {
    /// The tables of single runs, and then those that set models or runs side by side.
    pub(super) fn tables(self, reports: &[Report]) -> Result<[Vec<Table>; 2]> {
        let rankings = || Vec::from_iter(ranking::rankings(reports).iter().map(ranking::Ranking::table));
        let trends = || Vec::from_iter(trend::trends(reports).iter().map(trend::Trend::table));
        let with_overview = |tables| [of_each(reports, tables), rankings().into_iter().chain(trends()).collect()];
        let tables = match self {
            Self::Matrix => with_overview(table::matrices),
            Self::Struq => with_overview(struq::attack_tables),
            Self::Referencing => with_overview(referencing::tables),
            Self::Cost => [of_each(reports, cost::tables), Vec::new()],
            Self::Ranking => [Vec::new(), rankings()],
            Self::Trend => [Vec::new(), trends()],
            Self::StruqMixes => [Vec::new(), struq::Ablation::mixes().tables(reports)],
            Self::StruqDelimiters => [Vec::new(), struq::Ablation::delimiters().tables(reports)],
        };
        ensure!(tables.iter().any(|tables| !tables.is_empty()), "{}; use --layout matrix", self.lack());
        Ok(tables)
    }

    /// Why it may have nothing to show.
    pub(super) fn lack(self) -> &'static str {
        match self {
            Self::Ranking => "a ranking needs two models that were attacked under one defense, data set and --metric",
            Self::Trend => "a trend needs two whole runs with one model, data set, defense, attack and --metric",
            _ => "that layout shows attacks on models that `train` made, and there are none",
        }
    }
}
