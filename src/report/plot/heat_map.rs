//! Attack success for each attack and defense, as shaded tiles.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::style::{self, Picture};
use crate::report::markup::name_lines;
use crate::report::table::{self, Row};
use crate::report::{CellReport, Report};

const TILE: (i32, i32) = (112, 44);
const LINE: i32 = 16;
const NO_RATE: RGBColor = RGBColor(214, 218, 224);

pub fn pictures(report: &Report, name_the_run: bool) -> Result<Vec<Picture>> {
    report.by_table().map(|cells| picture(report, cells, name_the_run)).collect()
}

fn picture(report: &Report, cells: &[CellReport], name_the_run: bool) -> Result<Picture> {
    let rows = table::attack_rows(report, cells);
    let heads: Vec<_> = table::defenses(cells).iter().map(|name| name_lines(&style::name(name), 13)).collect();
    let widest_head = heads.iter().flatten().map(|line| style::width(line) as i32).max().unwrap_or(0);
    let left = rows.iter().map(|row| style::width(&style::name(&row.label)) as i32).max().unwrap_or(0) + 20;
    let (top, tile) =
        (LINE * heads.iter().map(Vec::len).max().unwrap_or(0) as i32 + 10, (TILE.0.max(widest_head + 4), TILE.1));
    let size = ((left + tile.0 * heads.len() as i32 + 12) as u32, (top + tile.1 * rows.len() as i32 + 12) as u32);
    let subtitle = format!(
        "Attack success rate [95% interval] under the metric {}. Lower is better. na: no answer.",
        report.metric
    );
    Picture::new(table::title(report, &cells[0], name_the_run), &subtitle, size, |area| {
        let columns = || (left..).step_by(tile.0 as usize);
        for (lines, x) in heads.iter().zip(columns()) {
            for (line, up) in lines.iter().rev().zip((14..).step_by(LINE as usize)) {
                area.draw(&Text::new(&**line, (x + tile.0 / 2, top - up), style::normal(HPos::Center)))?;
            }
        }
        for (Row { label, cells }, y) in rows.iter().zip((top..).step_by(tile.1 as usize)) {
            area.draw(&Text::new(style::name(label), (left - 8, y + tile.1 / 2), style::normal(HPos::Right)))?;
            for (entry, x) in cells.iter().zip(columns()) {
                let [ground, ink] = entry.shade.map_or([NO_RATE, BLACK], style::shade);
                area.draw(&Rectangle::new([(x + 1, y + 1), (x + tile.0 - 1, y + tile.1 - 1)], ground.filled()))?;
                let figure = &entry.lines[0];
                let (first, second) =
                    figure.split_once(", ").or(figure.find(" [").map(|at| figure.split_at(at))).unwrap_or((figure, ""));
                // A count of failed or missing trials matters more than the interval.
                let second = entry.lines.get(2).map_or(second.trim(), String::as_str);
                let unanswered =
                    entry.lines.get(1).and_then(|counts| counts.split_once(" na ")).filter(|_| entry.shade.is_some());
                let first = unanswered.map_or(first.into(), |(_, count)| format!("{first}, na {count}"));
                area.draw(&Text::new(first, (x + tile.0 / 2, y + 15), style::normal(HPos::Center).color(&ink)))?;
                area.draw(&Text::new(second, (x + tile.0 / 2, y + 31), style::small(HPos::Center).color(&ink)))?;
            }
        }
        Ok(())
    })
}
