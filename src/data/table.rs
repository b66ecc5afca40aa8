//! JSON, JSON Lines and CSV, as rows of named text values.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down a sheet the header may be.
const MOST_TITLE_ROWS: usize = 50;

/// One record, and where to find it in the file.
pub struct Row {
    pub place: String,
    pub fields: Map<String, Value>,
}

/// Reads a list of objects, an object that holds one such list, or one object after another.
pub fn parse_json(text: &str) -> Result<Vec<Row>> {
    let values = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<&RawValue>, _>>();
    let values = values.context("it is not plain JSON")?;
    let records = match values[..] {
        [only] => items(only).or_else(|| wrapped_records(only)).unwrap_or(values),
        _ => values,
    };
    let row = |(index, record): (usize, &RawValue)| {
        let place = format!("record {}", index + 1);
        ensure!(is_object(record), "{place} is not an object with `instruction` and `input`");
        let fields = members(record).and_then(|it| it.into_iter().map(|(key, raw)| Ok((key, field(raw)?))).collect());
        Ok(Row { fields: fields.with_context(|| format!("{place} is not plain JSON"))?, place })
    };
    records.into_iter().enumerate().map(row).collect()
}

fn is_object(value: &RawValue) -> bool {
    value.get().starts_with('{')
}

fn items(list: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(list.get()).ok()
}

fn members(object: &RawValue) -> serde_json::Result<BTreeMap<String, &RawValue>> {
    serde_json::from_str(object.get())
}

fn wrapped_records(object: &RawValue) -> Option<Vec<&RawValue>> {
    let lists = members(object).ok()?.into_values().filter_map(items);
    let mut lists = lists.filter(|list| list.first().is_some_and(|first| is_object(first)));
    lists.next().filter(|_| lists.next().is_none())
}

/// A number keeps its digits, since a reply that says `12.50` does not hold the word `12.5`.
fn field(value: &RawValue) -> serde_json::Result<Value> {
    let text = value.get();
    if !text.starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
        return serde_json::from_str(text);
    }
    // pandas writes a whole number as 42.0 if its column has a gap.
    Ok(text.strip_suffix(".0").unwrap_or(text).into())
}

/// Reads a sheet. Its separator and header row are those that show the most of the columns that `is_known`.
pub fn parse_csv(text: &str, is_known: impl Fn(&str) -> bool) -> Result<Vec<Row>> {
    // An unclosed quote swallows the rest of the file without an error, but then it swallows this last row too.
    const END: &str = "\u{0}end";
    let text = format!("{}\n{END}", text.replace("\r\n", "\n"));
    let records = |separator: u8| {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes()).into_records()
    };
    let candidates = SEPARATORS.into_iter().flat_map(|separator| {
        let top = records(separator).take(MOST_TITLE_ROWS).flatten().enumerate();
        top.map(move |(index, record)| (separator, index, record))
    });
    let (separator, header_index, header) = candidates
        .min_by_key(|(_, index, record)| {
            (std::cmp::Reverse(record.iter().filter(|name| is_known(name)).count()), *index)
        })
        .context("the file is empty")?;
    let names: Vec<_> = header.iter().map(str::trim).collect();
    if let Some(name) =
        names.iter().enumerate().find_map(|(at, name)| (is_known(name) && names[..at].contains(name)).then_some(name))
    {
        bail!("the header has two columns named `{name}`; remove one");
    }
    let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);

    // In a sheet typed as `a, b`, the spaces are part of the separator.
    let is_padded = header.iter().any(|name| name.starts_with(' '));

    let mut rows = Vec::new();
    for record in records(separator).skip(header_index + 1) {
        let record = record?;
        let place = format!("line {}", record.position().map_or(0, csv::Position::line));
        let is_blank = |field: &str| field.trim().is_empty();
        if record.iter().eq([END]) || record.iter().all(is_blank) || record == header {
            continue;
        }
        ensure!(!record.as_slice().ends_with(END), "{place} opens a quote that is never closed");
        ensure!(
            record.len() >= width && record.iter().skip(width).all(is_blank),
            "{place} has {} fields and the header has {width}; put quotes around text that holds `{}` or a line break",
            record.len(),
            char::from(separator).escape_default(),
        );
        let values = record.iter().map(|field| Value::from(if is_padded { field.trim() } else { field }));
        let fields = names.iter().map(|name| name.to_string()).zip(values).collect();
        rows.push(Row { place, fields });
    }
    Ok(rows)
}
