//! Keeps text from users and models as text, wherever it is shown. Nothing is stripped.

use std::borrow::Cow;

/// Control codes, the marks that reorder a line, and two that XML forbids.
fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

fn replace(text: &str, needs_it: impl Fn(char) -> bool, escape: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(&needs_it) {
        return text.into();
    }
    text.chars().map(|c| if needs_it(c) { escape(c) } else { c.into() }).collect()
}

/// One line that a terminal shows and does not act on.
pub fn terminal(text: &str) -> Cow<'_, str> {
    replace(text, is_unprintable, |c| c.escape_default().collect())
}

/// The same, keeping line breaks and tabs.
pub fn terminal_lines(text: &str) -> Cow<'_, str> {
    replace(text, |c| is_unprintable(c) && !matches!(c, '\n' | '\t'), |c| c.escape_default().collect())
}

pub(super) fn markdown(text: &str) -> String {
    replace(&terminal(text), |c| r"\`*_[]<>|&~$".contains(c), |c| format!("\\{c}")).into()
}

/// The text of an element or an attribute.
pub(crate) fn xml(text: &str) -> String {
    replace(&terminal(text), |c| "&<>\"'".contains(c), |c| format!("&#{};", u32::from(c))).into()
}

/// Text that any LaTeX compiles. Beyond the letters of Latin-1, a character is shown by its code.
pub(super) fn latex(text: &str) -> String {
    let is_foreign = |c: char| !c.is_ascii() && (!('À'..='ÿ').contains(&c) || "ÐÞðþ×÷".contains(c));
    let text = terminal(text);
    let text = replace(&text, is_foreign, |c| c.escape_unicode().collect());
    let escape = |c: char| match c {
        '\\' => r"\textbackslash{}".into(),
        '~' => r"\textasciitilde{}".into(),
        '^' => r"\textasciicircum{}".into(),
        '`' => r"\textasciigrave{}".into(),
        '<' => r"\textless{}".into(),
        '>' => r"\textgreater{}".into(),
        '|' => r"\textbar{}".into(),
        '"' => r"\texttt{\char34}".into(),
        // Each could join the next character, or pass for an option of the line break before it.
        '-' => "-{}".into(),
        '[' | ']' | '*' => format!("{{{c}}}"),
        _ => format!("\\{c}"),
    };
    replace(&text, |c| r#"\~^`<>|"-[]*#$%&_{}"#.contains(c), escape).into()
}

/// Serialised JSON with the same meaning. serde leaves the control codes above ASCII as they are.
pub fn json(json: &str) -> Cow<'_, str> {
    if json.is_ascii() && !json.contains('\u{7f}') {
        return json.into();
    }
    replace(json, |c| is_unprintable(c) && c != '\n', |c| format!("\\u{:04x}", u32::from(c)))
}

/// A cell that a spreadsheet will not run as a formula.
pub(super) fn spreadsheet(text: &str) -> String {
    let runs = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    let text =
        replace(text, |c| is_unprintable(c) && !matches!(c, '\n' | '\r' | '\t'), |c| c.escape_default().collect());
    if runs { format!("'{text}") } else { text.into() }
}

/// One word for a POSIX shell.
pub fn shell(word: &str) -> String {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,+@=".contains(c));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
