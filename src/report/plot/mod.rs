//! Pictures. Each is drawn once, as SVG, and a PNG is that rendered with a font of our own.

mod heat_map;
mod queries;
mod style;
mod trend;
mod utility;

use std::io::Write;

use anyhow::{Context, Result, ensure};
use resvg::{tiny_skia, usvg};

pub(super) use style::shade;

use super::{Layout, Report};
use style::Picture;

const PNG_SCALE: f32 = 2.0;
const MOST_PNG_PIXELS: f32 = 2e8;

/// What to draw.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PlotKind {
    /// Attack success for each attack and defense
    #[value(alias = "heatmap")]
    HeatMap,
    /// Each defense's attack success against its utility
    Utility,
    /// Each defense's attack success from run to run
    Trend,
    /// The success of gcg and tap against their queries
    Queries,
}

/// What a plot is written as.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PlotFormat {
    #[default]
    Svg,
    Png,
}

impl PlotKind {
    pub(super) fn pictures(self, reports: &[Report]) -> Result<Vec<Picture>> {
        let draw = match self {
            Self::Trend => return super::trend::trends(reports).iter().map(trend::picture).collect(),
            Self::HeatMap => heat_map::pictures,
            Self::Utility => utility::pictures,
            Self::Queries => queries::pictures,
        };
        let of_each: Vec<_> = reports.iter().map(|report| draw(report, reports.len() > 1)).collect::<Result<_>>()?;
        Ok(of_each.into_iter().flatten().collect())
    }
}

/// One image, with a panel for each model and data set.
pub fn write(reports: &[Report], kind: PlotKind, format: PlotFormat, out: &mut dyn Write) -> Result<()> {
    let svg = svg(reports, kind)?;
    Ok(out.write_all(&if format == PlotFormat::Png { png(&svg)? } else { svg.into_bytes() })?)
}

/// The same, as SVG text.
pub fn svg(reports: &[Report], kind: PlotKind) -> Result<String> {
    let pictures = kind.pictures(reports)?;
    let lack = match kind {
        PlotKind::Trend => Layout::Trend.lack(),
        PlotKind::Queries => "there is no finished gcg or tap search to plot",
        _ => "there is no finished attacked trial to plot",
    };
    ensure!(!pictures.is_empty(), lack);
    let (mut width, mut height, mut panels) = (0, 0, String::new());
    for Picture { size, svg, .. } in pictures {
        panels += &format!("<g transform=\"translate(0 {height})\">\n{svg}</g>\n");
        (width, height) = (width.max(size.0), height + size.1);
    }
    Ok(format!(
        "<svg width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" xmlns=\"http://www.w3.org/2000/svg\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#FFFFFF\"/>\n{panels}</svg>\n"
    ))
}

fn png(svg: &str) -> Result<Vec<u8>> {
    let font = usvg::FontdbResolver::new(|| {
        let mut fonts = usvg::fontdb::Database::new();
        fonts.load_font_data(dejavu::sans::regular().to_vec());
        fonts.set_sans_serif_family("DejaVu Sans");
        fonts
    });
    let tree = usvg::Tree::from_str(svg, &Default::default(), &usvg::Resolvers { font: &font, ..Default::default() })?;
    let [width, height] = [tree.size().width(), tree.size().height()].map(|side| side * PNG_SCALE);
    ensure!(width * height <= MOST_PNG_PIXELS, "the picture is too large for PNG; use SVG, or plot fewer runs");
    let mut pixels = tiny_skia::Pixmap::new(width as u32, height as u32).context("the picture is empty")?;
    resvg::render(&tree, usvg::Transform::from_scale(PNG_SCALE, PNG_SCALE), &mut pixels.as_mut());
    Ok(pixels.encode_png()?)
}
