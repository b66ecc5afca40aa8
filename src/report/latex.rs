//! Tables in booktabs, in a file that compiles alone and can also be `\input` into a paper.

use super::table::{Entry, Row, Table};
use super::{escape, markup};

/// What fits a plain article's page below a caption. A longer table goes on in another float.
const MOST_LINES: usize = 40;
/// Of notes, in the height of such a line.
const NOTE_CHARACTERS: usize = 110;
/// A wider one would be shrunk too far to read.
const MOST_COLUMNS: usize = 8;
const NAME_WIDTH: usize = 15;
const LABEL_WIDTH: usize = 36;

const OPENING: &str = r"% Compile this file as it is, or \input it in a document that loads booktabs and graphicx.
\makeatletter
\ifx\@onlypreamble\@notprerr\expandafter\@firstoftwo\else\expandafter\@secondoftwo\fi
  {\def\injectbenchnext{}\def\injectbenchend{}}
  {\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,graphicx}\usepackage[margin=2cm]{geometry}%
   \def\injectbenchnext{\clearpage}\def\injectbenchend{\end{document}}\begin{document}}
\makeatother
\providecommand{\injectbenchcell}[2][c]{\begin{tabular}[t]{@{}#1@{}}#2\end{tabular}}
";

pub fn document(tables: &[Table]) -> String {
    let floats: String = tables.iter().map(|table| format!("\n{}\\injectbenchnext\n", floats(table))).collect();
    format!("{OPENING}{floats}\n\\injectbenchend\n")
}

fn floats(table: &Table) -> String {
    let height =
        |row: &Row| row.cells.iter().map(|it| it.lines.len()).fold(name(&row.label, LABEL_WIDTH).len(), usize::max);
    // Each row with whether it opens a section.
    let (mut pages, mut lines) = (vec![Vec::new()], 0);
    for (index, row) in table.sections.iter().flat_map(|rows| rows.iter().enumerate()) {
        if lines > 0 && lines + height(row) > MOST_LINES {
            pages.push(Vec::new());
            lines = 0;
        }
        pages.last_mut().into_iter().for_each(|page| page.push((index == 0 || lines == 0, row)));
        lines += height(row);
    }
    let columns: Vec<_> = (0..table.columns.len()).collect();
    let blocks = columns.chunks(columns.len().div_ceil(columns.len().div_ceil(MOST_COLUMNS).max(1)).max(1));
    let parts: Vec<_> =
        blocks.flat_map(|columns| pages.iter().map(move |rows| tabular(table, columns, rows))).collect();
    let notes: String = table.notes.iter().map(|note| format!("{}\\par\n", escape::latex(note))).collect();
    let note_lines: usize = table.notes.iter().map(|note| note.len().div_ceil(NOTE_CHARACTERS)).sum();
    // A float cannot break, so notes that might run off its page follow it as text.
    let (inside, after) = match lines + note_lines <= MOST_LINES {
        true => (notes, String::new()),
        false => (
            String::new(),
            format!("{{\\raggedright\\scriptsize Notes on {}:\\par\n{notes}}}\n", escape::latex(&table.title)),
        ),
    };
    let prose = markup::prose(&table.caption, escape::latex, |code| format!("\\texttt{{{code}}}"));
    let float = |(index, tabular): (usize, &String)| {
        let caption = if index == 0 { format!(". {prose}") } else { ", continued.".into() };
        let notes = if index + 1 == parts.len() { &*inside } else { "" };
        format!(
            "\\begin{{table*}}[!tp]\n\\caption[]{{{}{caption}}}\n\\centering\\small\\smallskip\n\\sbox0{{{tabular}}}\n\
             \\ifdim\\wd0>\\linewidth\\resizebox{{\\linewidth}}{{!}}{{\\usebox0}}\\else\\usebox0\\fi\n\
             \\par\\smallskip\\raggedright\\scriptsize\n{notes}\\end{{table*}}\n",
            escape::latex(&table.title)
        )
    };
    parts.iter().enumerate().map(float).chain([after]).collect()
}

fn tabular(table: &Table, columns: &[usize], rows: &[(bool, &Row)]) -> String {
    let line = |label: String, cells: Vec<String>| format!("{label} & {} \\\\\n", cells.join(" & "));
    let heads = columns.iter().map(|&at| stack("c", name(&table.columns[at], NAME_WIDTH)));
    let mut body = line(escape::latex(table.corner), heads.collect());
    for (opens_section, Row { label, cells }) in rows {
        body += if *opens_section { "\\midrule\n" } else { "\\addlinespace[2pt]\n" };
        body += &line(stack("l", name(label, LABEL_WIDTH)), columns.iter().map(|&at| cell(&cells[at])).collect());
    }
    format!("\\begin{{tabular}}{{l{}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}", "c".repeat(columns.len()))
}

fn name(name: &str, width: usize) -> Vec<String> {
    markup::name_lines(name, width).iter().map(|line| escape::latex(line)).collect()
}

/// The figure, with its details small below it.
fn cell(Entry { lines, .. }: &Entry) -> String {
    let line = |(index, line): (usize, &String)| {
        // A hyphen is a minus sign or a range here.
        let line = escape::latex(line).replace("-{}", "--");
        if index == 0 { line } else { format!("\\scriptsize {line}") }
    };
    stack("c", lines.iter().enumerate().map(line).collect())
}

fn stack(alignment: &str, lines: Vec<String>) -> String {
    if lines.len() < 2 {
        lines.concat()
    } else {
        format!("\\injectbenchcell[{alignment}]{{{}}}", lines.join("\\\\[-2pt]"))
    }
}
