//! A [`Table`] as terminal text or Markdown.

use unicode_width::UnicodeWidthStr;

use super::escape;
use super::table::{Row, Table};

const PAGE: usize = 100;
const GAP: &str = "  ";
/// Longer column names are broken after a hyphen, plus, slash or space, and so are row names if the page is full.
const NAME_WIDTH: usize = 12;

/// Fits 100 columns: columns that do not fit go on in another block.
pub fn text(table: &Table) -> String {
    let column = |header: &str, cell: &dyn Fn(&Row) -> Vec<String>| {
        let cells: Vec<_> =
            [name_lines(header, NAME_WIDTH)].into_iter().chain(table.sections.iter().flatten().map(cell)).collect();
        (cells.iter().flatten().map(|line| line.width()).max().unwrap_or(0), cells)
    };
    let width = |block: &[(usize, _)]| block.iter().map(|(width, _)| width + GAP.len()).sum::<usize>() - GAP.len();
    let columns =
        table.columns.iter().enumerate().map(|(index, header)| column(header, &|row| row.cells[index].lines.clone()));
    let columns: Vec<_> = columns.collect();
    // Where the columns need a second block anyway, cramped names would gain nothing.
    let room_for_labels = Some(PAGE.saturating_sub(width(&columns) + GAP.len())).filter(|room| *room >= NAME_WIDTH);
    let room_for_labels = room_for_labels.unwrap_or(2 * NAME_WIDTH);
    let labels = column(table.corner, &|row| name_lines(&row.label, room_for_labels));
    let mut blocks: Vec<Vec<_>> = Vec::new();
    for next in columns {
        match blocks.last_mut() {
            Some(block) if width(block) + GAP.len() + next.0 <= PAGE => block.push(next),
            _ => blocks.push(vec![labels.clone(), next]),
        }
    }

    let section_starts: Vec<_> =
        (0..table.sections.len()).map(|at| 1 + table.sections[..at].iter().map(Vec::len).sum::<usize>()).collect();
    let mut lines = [paragraph(&table.title, ""), paragraph(&table.caption, "")].concat();
    for block in blocks.iter().filter(|_| !table.sections.is_empty()) {
        lines.push(String::new());
        for row in 0..labels.1.len() {
            if section_starts.contains(&row) {
                lines.push("-".repeat(width(block)));
            }
            for line in 0..block.iter().map(|(_, cells)| cells[row].len()).max().unwrap_or(0) {
                let padded = block.iter().map(|(width, cells)| {
                    let text = cells[row].get(line).map_or("", String::as_str);
                    text.to_owned() + &" ".repeat(width - text.width())
                });
                lines.push(padded.collect::<Vec<_>>().join(GAP).trim_end().to_owned());
            }
        }
    }
    lines.push(String::new());
    lines.extend(table.notes.iter().flat_map(|note| paragraph(note, "  ")));
    lines.join("\n") + "\n"
}

fn paragraph(text: &str, indent: &str) -> Vec<String> {
    let options =
        textwrap::Options::new(PAGE).subsequent_indent(indent).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&escape::terminal(text), options).into_iter().map(Into::into).collect()
}

/// Our own text, where backticks mark code.
pub(super) fn prose(text: &str, escape: fn(&str) -> String, code: fn(&str) -> String) -> String {
    let parts = text.split('`').map(escape).enumerate();
    parts.map(|(index, part)| if index % 2 == 1 { code(&part) } else { part }).collect()
}

pub(super) fn name_lines(name: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for part in escape::terminal(name).split_inclusive(['-', '+', '/', ' ']) {
        match lines.last_mut() {
            Some(line) if line.width() + part.width() <= width => line.push_str(part),
            _ => lines.push(part.to_owned()),
        }
    }
    lines
}

pub fn markdown(table: &Table) -> String {
    let row = |label: &str, cells: Vec<String>| format!("| {} | {} |\n", escape::markdown(label), cells.join(" | "));
    let mut page = format!("### {}\n\n{}\n\n", escape::markdown(&table.title), table.caption);
    if !table.sections.is_empty() {
        page += &row(table.corner, table.columns.iter().map(|header| escape::markdown(header)).collect());
        page += &format!("|{}\n", "---|".repeat(table.columns.len() + 1));
        for Row { label, cells } in table.sections.iter().flatten() {
            page += &row(label, cells.iter().map(|entry| entry.lines.join("<br>")).collect());
        }
        page += "\n";
    }
    page.extend(table.notes.iter().map(|note| format!("- {}\n", escape::markdown(note))));
    page
}
