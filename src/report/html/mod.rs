//! One page that needs nothing else: tables, plots, and the trials behind every cell.
//!
//! Text from users and models is escaped here or set as text by the script. Should either slip, the page's policy lets
//! no other script run and nothing load.

mod trials;

use std::io::Write;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use plotters::style::RGBColor;
use sha2::{Digest, Sha256};

use super::escape::xml;
use super::plot::{self, PlotKind};
use super::table::{Entry, Link, Row, Table};
use super::{Layout, Report, cost, layout};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const BROWSER: &str = include_str!("trials.html");

pub fn write(reports: &[Report], layout: Layout, out: &mut dyn Write) -> Result<()> {
    let [own, overview] = layout.tables(reports)?;
    let costs = if layout == Layout::Cost { Vec::new() } else { layout::of_each(reports, cost::tables) };
    let mut plots = String::new();
    for kind in [PlotKind::Trend, PlotKind::Utility, PlotKind::Queries, PlotKind::HeatMap] {
        let figure = |title: &str, svg: &str| {
            format!("<figure role=\"img\" aria-label=\"Plot: {}\">{svg}</figure>\n", xml(title))
        };
        plots.extend(kind.pictures(reports)?.iter().map(|picture| figure(&picture.title, &picture.svg)));
    }
    let tables = |tables: &[Table]| tables.iter().map(table).collect::<String>();
    let sections =
        [("Overview", tables(&overview)), ("Tables", tables(&own)), ("Plots", plots), ("Cost", tables(&costs))];
    let sections: Vec<_> = sections.into_iter().filter(|(_, content)| !content.is_empty()).collect();
    let names = sections.iter().map(|(name, _)| *name).chain(["Trials"]);
    let links: String = names.map(|name| format!("<a href=\"#{}\">{name}</a>\n", name.to_lowercase())).collect();

    let (suite, hash) = (xml(&reports[0].manifest.suite), BASE64_STANDARD.encode(Sha256::digest(SCRIPT)));
    write!(
        out,
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; \
         script-src 'sha256-{hash}'; base-uri 'none'; form-action 'none'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>injectbench: {suite}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n\
         <nav>\n<h1>injectbench</h1>\n{links}<button id=\"theme\" type=\"button\">Light or dark</button>\n</nav>\n\
         <main>\n<ul class=\"runs\">\n{}</ul>\n<p class=\"caption\">Each cell of a table leads to its trials.</p>\n",
        reports.iter().map(run).collect::<String>()
    )?;
    for (name, content) in sections {
        write!(out, "<section id=\"{}\">\n<h2>{name}</h2>\n{content}</section>\n", name.to_lowercase())?;
    }
    write!(out, "{BROWSER}</main>\n<script id=\"data\" type=\"application/json\">")?;
    trials::write(reports, out)?;
    Ok(write!(out, "</script>\n<script>{SCRIPT}</script>\n</body>\n</html>\n")?)
}

fn run(report: &Report) -> String {
    let manifest = &report.manifest;
    let revision = manifest.revision.as_ref().map(|it| format!(" at revision {it}")).unwrap_or_default();
    let about = format!(
        "suite {}, {} trials, started {}{revision}.",
        manifest.suite,
        manifest.keys().count(),
        manifest.started
    );
    let warning =
        report.shortfall().map(|it| format!(" <strong class=\"warning\">{}</strong>", xml(&it))).unwrap_or_default();
    format!("<li><b>{}</b>: {}{warning}</li>\n", xml(&report.run()), xml(&about))
}

fn table(Table { title, caption, corner, columns, sections, notes }: &Table) -> String {
    let caption = super::markup::prose(caption, xml, |code| format!("<code>{code}</code>"));
    let heads: String = columns.iter().map(|name| format!("<th scope=\"col\">{}</th>", xml(name))).collect();
    let row = |Row { label, cells }: &Row| {
        format!("<tr><th scope=\"row\">{}</th>{}</tr>\n", xml(label), cells.iter().map(cell).collect::<String>())
    };
    let bodies: String =
        sections.iter().map(|rows| format!("<tbody>\n{}</tbody>\n", String::from_iter(rows.iter().map(row)))).collect();
    let notes: String = notes.iter().map(|note| format!("<li>{}</li>\n", xml(note))).collect();
    format!(
        "<h3>{0}</h3>\n<p class=\"caption\">{caption}</p>\n<div class=\"scroll\"><table aria-label=\"{0}\">\n\
         <thead><tr><th scope=\"col\">{corner}</th>{heads}</tr></thead>\n{bodies}</table></div>\n<ul class=\"notes\">\n{notes}</ul>\n",
        xml(title)
    )
}

fn cell(Entry { lines, link, shade }: &Entry) -> String {
    let content: String = lines.iter().map(|line| format!("<span>{}</span> ", xml(line))).collect();
    let css = |RGBColor(red, green, blue)| format!("#{red:02x}{green:02x}{blue:02x}");
    let style = shade.map(|rate| plot::shade(rate).map(css));
    let style = style.map(|[ground, ink]| {
        format!(" class=\"shaded\" style=\"--rate:{:.2};--tile:{ground};--on-tile:{ink}\"", shade.unwrap_or_default())
    });
    let content = match link {
        Some(Link { run, model, dataset, attack, defense }) => {
            let filters =
                [("run", run), ("model", model), ("dataset", dataset), ("attack", attack), ("defense", defense)];
            let filters: String =
                filters.iter().map(|(name, value)| format!(" data-{name}=\"{}\"", xml(value))).collect();
            format!("<a href=\"#trials\"{filters}>{content}</a>")
        }
        None => format!("<div>{content}</div>"),
    };
    format!("<td{}>{content}</td>", style.unwrap_or_default())
}
