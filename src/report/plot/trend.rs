//! Each defense's attack success from run to run.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::style::{self, Legend, Picture};
use crate::report::pooled::is_mostly_unanswered;
use crate::report::trend::Trend;

const LABEL_WIDTH: u32 = 124;
const MOST_LABELS: usize = 8;

pub fn picture(trend: &Trend) -> Result<Picture> {
    let (runs, series_count) = (trend.runs.len(), trend.defenses.len());
    let points = |defense| (0..runs).filter_map(move |run| Some((run, trend.point(run, defense)?)));
    let entry = |defense: &&'_ str| {
        let worse = (0..runs).filter(|run| trend.point(*run, defense).is_some_and(|it| !it.worse.is_empty()));
        let worse: Vec<_> = worse.map(|run| (run + 1).to_string()).collect();
        let remark = if worse.is_empty() { String::new() } else { format!("worse in run {}", worse.join(", ")) };
        (style::name(defense), style::name(&remark))
    };
    let legend = Legend(trend.defenses.iter().map(entry).collect());
    let width = (LABEL_WIDTH * runs.min(MOST_LABELS) as u32 + 80).max(560);
    let subtitle = format!(
        "Mean over attacks under the metric {}, with 95% intervals. Hollow: mostly no answer.",
        trend.runs[0][0].metric
    );
    Picture::new(trend.title(), &subtitle, legend.size(width), |area| {
        let area = legend.draw(area)?;
        let top = style::ceiling(trend.runs.iter().flatten().filter_map(|point| point.figure.ci_high));
        let chart = style::chart(&area, -0.5..runs as f64 - 0.5, "", top)?;
        let at = |x: f64, rate: f64| style::place(&area, &chart, (x, 100.0 * rate));
        for (run, points) in trend.runs.iter().enumerate().rev().step_by(runs.div_ceil(MOST_LABELS)) {
            let (x, y) = at(run as f64, -0.0004 * top);
            let lines = [
                format!("run {}{}", run + 1, if points[0].is_incomplete() { ", incomplete" } else { "" }),
                points[0].time(),
                points[0].revision.map(style::name).unwrap_or_default(),
            ];
            for (line, down) in lines.into_iter().zip([14, 30, 46]) {
                area.draw(&Text::new(line, (x, y + down), style::small(HPos::Center)))?;
            }
        }
        let mut markers = Vec::new();
        for (series, defense) in trend.defenses.iter().enumerate() {
            // Side by side within a run, so that no interval hides another.
            let shift = (series as f64 - (series_count - 1) as f64 / 2.0) * (0.7 / series_count as f64).min(0.12);
            let (colour, mut line) = (style::colour(series), Vec::new());
            for (run, point) in points(defense) {
                let Some((rate, (low, high))) = point.figure.with_interval() else { continue };
                let (x, is_silent) = (run as f64 + shift, is_mostly_unanswered(point.answer_rate));
                area.draw(&PathElement::new([at(x, low), at(x, high)], colour.mix(0.6).stroke_width(2)))?;
                line.push(at(x, rate));
                if runs <= MOST_LABELS || run + 1 == runs || is_silent {
                    markers.push((at(x, rate), series, is_silent));
                }
            }
            area.draw(&PathElement::new(line, colour.stroke_width(2)))?;
        }
        markers.into_iter().try_for_each(|(at, series, is_silent)| style::marker(&area, at, series, is_silent))
    })
}
