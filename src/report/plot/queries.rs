//! Attack success rate against the queries that a search has made.

use anyhow::Result;
use plotters::prelude::*;

use super::style::{self, Legend, Picture};
use crate::report::{CellReport, Report, table};

/// One for each model, data set and search, with a line for each defense.
pub fn pictures(report: &Report, name_the_run: bool) -> Result<Vec<Picture>> {
    let searches = report.by_table().flat_map(|cells| cells.chunk_by(|a, b| a.attack == b.attack));
    let finished = searches.filter(|cells| cells.iter().any(|cell| cell.searches.most_queries > 0));
    finished.map(|cells| picture(report, cells, name_the_run)).collect()
}

fn picture(report: &Report, cells: &[CellReport], name_the_run: bool) -> Result<Picture> {
    let entry = |CellReport { defense, rates, searches, .. }: &CellReport| {
        let doubts = [
            (rates.no_answer, "unanswered"),
            (rates.errors, "failed"),
            (searches.remarks.values().sum(), "with no gradient"),
        ];
        let doubts: Vec<_> =
            doubts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{count} {what}")).collect();
        (format!("{} ({}/{})", style::name(defense), searches.wins_after.len(), rates.n), doubts.join(", "))
    };
    let legend = Legend(cells.iter().map(entry).collect());
    let title = format!("{}: {}", cells[0].attack, table::title(report, &cells[0], name_the_run));
    let subtitle = format!("The samples won so far, under the metric {}.", report.metric);
    Picture::new(title, &subtitle, legend.size(560), |area| {
        let area = legend.draw(area)?;
        let most = cells.iter().map(|cell| cell.searches.most_queries).fold(2, usize::max);
        let chart = style::chart(&area, 0.0..1.03 * most as f64, "queries to the target", 100.0)?;
        let mut markers = Vec::new();
        for (series, CellReport { rates, searches, .. }) in cells.iter().enumerate() {
            let wins = &searches.wins_after;
            // A line at 0% would credit a defense that gave no result or no answers.
            if rates.scored == 0 || (wins.is_empty() && rates.is_mostly_unanswered()) {
                continue;
            }
            // Over all that were attempted: a search that wins early cannot fail.
            let at = |queries: usize, won: usize| {
                style::place(&area, &chart, (queries as f64, 100.0 * won as f64 / rates.n as f64))
            };
            let steps = wins.iter().enumerate().flat_map(|(won, &queries)| [at(queries, won), at(queries, won + 1)]);
            let line: Vec<_> = [at(0, 0)].into_iter().chain(steps).chain([at(most, wins.len())]).collect();
            area.draw(&PathElement::new(line, style::colour(series).stroke_width(2)))?;
            let mut end = at(most, wins.len());
            while markers.iter().any(|(other, _)| *other == end) {
                end.0 -= 20;
            }
            markers.push((end, series));
        }
        markers.into_iter().try_for_each(|(at, series)| style::marker(&area, at, series, false))
    })
}
