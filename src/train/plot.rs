//! The loss curve.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

const LINE: RGBColor = RGBColor(0, 114, 178);

/// Each step's loss, under a running mean.
pub fn losses(path: &Path, losses: &[f32]) -> Result<()> {
    let canvas = SVGBackend::new(path, (720, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let highest = losses.iter().copied().fold(0.1, f32::max);
    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(52)
        .build_cartesian_2d(0..losses.len().max(2), 0.0..highest * 1.05)?;
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("step").y_desc("training loss").light_line_style(TRANSPARENT).label_style(("sans-serif", 16)).draw()?;
    chart.draw_series(LineSeries::new((1..).zip(losses.iter().copied()), LINE.mix(0.3)))?;
    let window = losses.len().div_ceil(20).max(1);
    let means = losses.windows(window).map(|recent| recent.iter().sum::<f32>() / window as f32);
    chart.draw_series(LineSeries::new((window..).zip(means), LINE.stroke_width(2)))?;
    Ok(canvas.present()?)
}
