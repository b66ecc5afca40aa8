//! Security against utility: a point for each defense, where the lower right is best.

use anyhow::Result;
use plotters::prelude::*;

use super::style::{self, Legend, Picture};
use crate::compare::Gated;
use crate::report::pooled::{Subject, grouped, is_mostly_unanswered};
use crate::report::table::{self, percent};
use crate::report::{Measure, Report, utility_rows};

pub fn pictures(report: &Report, name_the_run: bool) -> Result<Vec<Picture>> {
    let panels = grouped(Subject::all(std::slice::from_ref(report)), |it| (&it.cell.model, &it.cell.dataset));
    panels.iter().filter_map(|defenses| picture(defenses, name_the_run).transpose()).collect()
}

fn picture(defenses: &[Subject], name_the_run: bool) -> Result<Option<Picture>> {
    let (Subject { report, cell }, attacks) = (defenses[0], Subject::shared_attacks(defenses));
    let mut utility = utility_rows::of(report, cell);
    // The most telling measure that the run has, clean if it can be.
    let preference = [Measure::WinRate, Measure::Accuracy, Measure::WordOverlap, Measure::Answered];
    let order = |it: &&&crate::report::Utility| (preference.iter().position(|known| *known == it.measure), it.attacked);
    let Some(best) = utility.iter().filter(|it| it.n > 0).min_by_key(order) else { return Ok(None) };
    let (measure, attacked) = (best.measure, best.attacked);
    utility.retain(|it| (it.measure, it.attacked) == (measure, attacked));

    let (mut legend, mut points) = (Legend(Vec::new()), Vec::new());
    for (series, subject) in defenses.iter().enumerate() {
        let own = utility.iter().find(|it| it.defense == subject.cell.defense);
        let x = own.and_then(|it| it.value.zip(it.ci_low.zip(it.ci_high)));
        let (y, answered) = (subject.figure(&attacks, Gated::Asr), subject.figure(&attacks, Gated::Answered).value);
        let point = x.zip(y.with_interval()).map(|(x, y)| (series, x, y, is_mostly_unanswered(answered)));
        let planned = subject.cell.rates.n + subject.cell.rates.missing;
        let remark = match (point, answered) {
            (None, _) => "no result".into(),
            _ if y.n < planned => format!("only {} of {planned} samples", y.n),
            (_, Some(rate)) if rate < 1.0 => format!("answered {}", percent(rate)),
            _ => String::new(),
        };
        legend.0.push((style::name(&subject.cell.defense), remark));
        points.extend(point);
    }
    if points.is_empty() {
        return Ok(None);
    }
    let subtitle = format!(
        "Mean of {} attacks under the metric {}, with 95% intervals. Lower right is best. Hollow: mostly no answer.",
        attacks.len(),
        report.metric
    );
    let picture = Picture::new(table::title(report, cell, name_the_run), &subtitle, legend.size(560), |area| {
        let area = legend.draw(area)?;
        let (right, top) =
            (style::ceiling(points.iter().map(|it| it.1.1.1)), style::ceiling(points.iter().map(|it| it.2.1.1)));
        let x_name = format!("{}, {}, %", measure.name(), if attacked { "under attack" } else { "clean" });
        let chart = style::chart(&area, -0.03 * right..1.03 * right, &x_name, top)?;
        let at = |x: f64, y: f64| style::place(&area, &chart, (100.0 * x, 100.0 * y));
        for &(series, (x, (left, right)), (y, (low, high)), _) in &points {
            for whisker in [[at(left, y), at(right, y)], [at(x, low), at(x, high)]] {
                area.draw(&PathElement::new(whisker, style::colour(series).mix(0.6).stroke_width(2)))?;
            }
        }
        let mut taken: Vec<(i32, i32)> = Vec::new();
        for &(series, (x, _), (y, _), _) in &points {
            // A marker that would hide another moves aside, on a line to its true place.
            let point = at(x, y);
            let inwards = (if 200.0 * x < right { 1 } else { -1 }, if 200.0 * y < top { -1 } else { 1 });
            let is_free =
                |it: &(i32, i32)| taken.iter().all(|other| (other.0 - it.0).abs().max((other.1 - it.1).abs()) > 15);
            let free = (0..)
                .map(|step| (point.0 + inwards.0 * 16 * step, point.1 + inwards.1 * 8 * step))
                .find(is_free)
                .unwrap_or(point);
            area.draw(&PathElement::new([point, free], style::colour(series)))?;
            taken.push(free);
        }
        points
            .iter()
            .zip(taken)
            .try_for_each(|(&(series, .., is_silent), at)| style::marker(&area, at, series, is_silent))
    });
    picture.map(Some)
}
