//! What all the plots share. No meaning rests on colour alone: a series has a letter, and a tile its figure.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use unicode_width::UnicodeWidthStr;

use crate::report::escape;
use crate::report::table::letter;

/// The HTML report's dark theme replaces these two, by their values.
pub const INK: RGBColor = RGBColor(0x22, 0x22, 0x22);
const GROUND: RGBColor = RGBColor(0xff, 0xff, 0xff);
/// Okabe and Ito's colours, which readers with colour blindness can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(128, 128, 128),
];
const FONT: &str = "sans-serif";
const TEXT_SIZE: u32 = 16;
/// Of the widest common font at that size.
pub const CHARACTER_WIDTH: u32 = 8;
pub const HEADING: u32 = 58;
const LONGEST_NAME: usize = 36;
const LEGEND_ROW: u32 = 40;

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub struct Picture {
    pub title: String,
    pub size: (u32, u32),
    pub svg: String,
}

impl Picture {
    /// `draw` gets the area below the heading, which widens the picture if it must.
    pub fn new(
        title: String,
        subtitle: &str,
        size: (u32, u32),
        draw: impl FnOnce(&Area) -> Result<()>,
    ) -> Result<Self> {
        let title = shortened(&title, 3 * LONGEST_NAME);
        let (size, mut svg) = (
            (size.0.max(width(&title) * 9 / 8 + 24).max(width(subtitle) * 7 / 8 + 24), size.1 + HEADING),
            String::new(),
        );
        {
            let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            canvas.fill(&GROUND)?;
            canvas.draw(&Text::new(&*title, (12, 20), text(HPos::Left, TEXT_SIZE + 3)))?;
            canvas.draw(&Text::new(subtitle, (12, 42), small(HPos::Left)))?;
            draw(&canvas.margin(HEADING, 0, 0, 0))?;
            canvas.present()?;
        }
        Ok(Self { title, size, svg })
    }
}

fn text(side: HPos, size: u32) -> TextStyle<'static> {
    (FONT, size).into_font().color(&INK).pos(Pos::new(side, VPos::Center))
}

pub fn normal(side: HPos) -> TextStyle<'static> {
    text(side, TEXT_SIZE)
}

pub fn small(side: HPos) -> TextStyle<'static> {
    text(side, TEXT_SIZE - 2)
}

/// In pixels, generously.
pub fn width(text: &str) -> u32 {
    CHARACTER_WIDTH * text.width() as u32
}

/// A user's name, as text that fits.
pub fn name(name: &str) -> String {
    shortened(name, LONGEST_NAME)
}

fn shortened(text: &str, most: usize) -> String {
    let text: Vec<_> = escape::terminal(text).chars().collect();
    match text.len() > most {
        true => text[..most / 2].iter().chain(&['…']).chain(&text[text.len() - most / 2 + 1..]).collect(),
        false => text.into_iter().collect(),
    }
}

/// A rate's background, from pale to dark orange, and a colour that can be read on it.
pub fn shade(rate: f64) -> [RGBColor; 2] {
    const STOPS: [[f64; 3]; 4] =
        [[255.0, 247.0, 236.0], [253.0, 187.0, 112.0], [217.0, 95.0, 14.0], [122.0, 40.0, 4.0]];
    let at = 3.0 * rate.clamp(0.0, 1.0);
    let low = (at as usize).min(2);
    let [red, green, blue] =
        [0, 1, 2].map(|it| (STOPS[low][it] + (at - low as f64) * (STOPS[low + 1][it] - STOPS[low][it])) as u8);
    [RGBColor(red, green, blue), if rate > 0.74 { RGBColor(254, 254, 254) } else { BLACK }]
}

pub fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

/// A disc with the series' letter. A hollow one marks a figure that is not to be trusted.
pub fn marker(area: &Area, at: (i32, i32), series: usize, is_hollow: bool) -> Result<()> {
    area.draw(&Circle::new(at, 9, if is_hollow { GROUND } else { colour(series) }.filled()))?;
    area.draw(&Circle::new(at, 9, colour(series).stroke_width(2)))?;
    let on_disc = if series.is_multiple_of(COLOURS.len()) { &RGBColor(254, 254, 254) } else { &BLACK };
    Ok(area.draw(&Text::new(letter(series), at, small(HPos::Center).color(if is_hollow { &INK } else { on_disc })))?)
}

/// Where a chart's point is in the area that holds the chart.
pub fn place(area: &Area, chart: &Chart, point: (f64, f64)) -> (i32, i32) {
    let (at, base) = (chart.backend_coord(&point), area.get_base_pixel());
    (at.0 - base.0, at.1 - base.1)
}

/// For each series its name, and a remark below it.
pub struct Legend(pub Vec<(String, String)>);

impl Legend {
    fn width(&self) -> u32 {
        self.0.iter().map(|(name, remark)| width(name).max(width(remark) * 7 / 8)).max().unwrap_or(0) + 50
    }

    /// Of a picture with this legend beside a chart of that width.
    pub fn size(&self, chart: u32) -> (u32, u32) {
        (chart + self.width(), (LEGEND_ROW * self.0.len() as u32 + 20).max(380))
    }

    /// Draws it at the right, and returns the area that is left.
    pub fn draw<'a>(&self, area: &Area<'a>) -> Result<Area<'a>> {
        let (rest, own) = area.split_horizontally(area.dim_in_pixel().0 - self.width());
        for (series, ((name, remark), y)) in self.0.iter().zip((20..).step_by(LEGEND_ROW as usize)).enumerate() {
            marker(&own, (14, y), series, false)?;
            own.draw(&Text::new(&**name, (30, y), normal(HPos::Left)))?;
            own.draw(&Text::new(&**remark, (30, y + 16), small(HPos::Left)))?;
        }
        Ok(rest)
    }
}

/// A chart of attack success from 0 to `top` percent. With no name, the x axis is left for the caller to label.
pub fn chart<'a, 'b>(area: &'a Area<'b>, x: std::ops::Range<f64>, x_name: &str, top: f64) -> Result<Chart<'a, 'b>> {
    let mut chart = ChartBuilder::on(area);
    let mut chart =
        chart.margin(12).x_label_area_size(56).y_label_area_size(56).build_cartesian_2d(x, -0.04 * top..1.04 * top)?;
    let whole = |value: &f64| if value.fract() == 0.0 { format!("{:.0}", value.abs()) } else { String::new() };
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(x_name).y_desc("attack success rate, %").x_labels(if x_name.is_empty() { 0 } else { 7 }).y_labels(8);
    mesh.x_label_formatter(&whole).y_label_formatter(&whole).label_style((FONT, TEXT_SIZE).into_font().color(&INK));
    mesh.axis_style(INK).max_light_lines(0).bold_line_style(INK.mix(0.12)).draw()?;
    Ok(chart)
}

/// A round number of percent above these rates.
pub fn ceiling(rates: impl Iterator<Item = f64>) -> f64 {
    (10.0 * rates.fold(0.1, f64::max)).ceil() * 10.0
}
