//! JSON, JSON Lines and CSV, as rows of named text values.

use anyhow::{Context, Result, bail, ensure};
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
    let values = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>();
    let values = values.context("it is not plain JSON")?;
    let is_records = |value: &Value| value.get(0).is_some_and(Value::is_object);
    let records = match <[Value; 1]>::try_from(values) {
        Ok([Value::Array(records)]) | Err(records) => records,
        Ok([Value::Object(mut fields)]) => {
            let mut lists = fields.values_mut().filter(|value| is_records(value));
            match (lists.next(), lists.next()) {
                (Some(Value::Array(records)), None) => std::mem::take(records),
                _ => vec![Value::Object(fields)],
            }
        }
        Ok([other]) => vec![other],
    };
    let row = |(index, record)| match record {
        Value::Object(fields) => Ok(Row { place: format!("record {}", index + 1), fields }),
        _ => bail!("record {} is not an object with `instruction` and `input`", index + 1),
    };
    records.into_iter().enumerate().map(row).collect()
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
