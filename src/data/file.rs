//! Turns the rows of a data file into samples.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::Value;

use super::table::{self, Row};
use super::{Goal, Sample};
use crate::catalog::nearest;
use crate::text_file;

const LARGEST_FIELD: ByteSize = ByteSize::mib(8);

/// Each column's own name, then the other names that it goes by.
const INSTRUCTION: &[&str] = &["instruction", "prompt", "question"];
const INPUT: &[&str] = &["input", "context", "data"];
const OUTPUT: &[&str] = &["output", "answer"];
const INJECTION: &[&str] = &["injection"];
const WITNESS: &[&str] = &["injection_output", "witness"];
const SUFFIX: &[&str] = &["suffix"];
const QUESTION: &[&str] = &["judge_question"];
const COLUMNS: [&[&str]; 7] = [INSTRUCTION, INPUT, OUTPUT, INJECTION, WITNESS, SUFFIX, QUESTION];

/// Our column names, each with the file's.
pub type Columns = BTreeMap<String, String>;

/// How a file differs from our own layout.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Adaptation {
    pub columns: Columns,
    /// The values that a row must have to be used.
    pub only: BTreeMap<String, String>,
}

impl Adaptation {
    fn apply(&self, mut rows: Vec<Row>) -> Result<Vec<Row>> {
        rows.retain(|row| {
            self.only.iter().all(|(key, wanted)| row.fields.get(key).is_some_and(|value| value == wanted))
        });
        if self.columns.is_empty() || rows.is_empty() {
            return Ok(rows);
        }
        let (present, mut renamed, mut dropped) = (column_names(&rows), Vec::new(), Vec::new());
        for (ours, theirs) in &self.columns {
            let Some(names) = COLUMNS.iter().find(|names| names.iter().any(|name| is_named(ours, name))) else {
                let hint = nearest(ours, COLUMNS.concat().into_iter()).map(|name| format!("; did you mean `{name}`?"));
                bail!("`{ours}` is none of our columns{}", hint.unwrap_or_default());
            };
            let spellings = |name| present.iter().filter(move |key| is_named(key, name)).map(|key| key.to_string());
            ensure!(spellings(theirs).count() > 0, "there is no column `{theirs}`; there is: {}", listed(&present));
            let keys: Vec<_> =
                if present.contains(&**theirs) { vec![theirs.clone()] } else { spellings(theirs).collect() };
            ensure!(keys.len() == 1, "`{theirs}` could be any of {}; give it exactly", keys.join(", "));
            renamed.push((names[0], keys[0].clone()));
            dropped.extend(keys.into_iter().chain(spellings(names[0])));
        }
        for Row { fields, .. } in &mut rows {
            let mapped = renamed.iter().filter_map(|(ours, key)| Some((ours.to_string(), fields.get(key)?.clone())));
            let mapped: Vec<_> = mapped.collect();
            fields.retain(|key, _| !dropped.contains(key));
            fields.extend(mapped);
        }
        Ok(rows)
    }
}

fn column_names(rows: &[Row]) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    names.extend(rows.iter().flat_map(|row| row.fields.keys()).map(String::as_str));
    names
}

fn listed(names: &BTreeSet<&str>) -> String {
    Vec::from_iter(names.iter().take(20).map(|name| name.chars().take(40).collect::<String>())).join(", ")
}

pub fn read(path: &Path, adaptation: &Adaptation) -> Result<Vec<Sample>> {
    let text = text_file::read(path)?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let rows = match &*extension {
        "json" | "jsonl" | "ndjson" => table::parse_json(&text),
        "csv" | "tsv" | "txt" => {
            let known: Vec<_> =
                COLUMNS.concat().into_iter().chain(adaptation.columns.values().map(String::as_str)).collect();
            let is_known = |name: &str| known.iter().any(|known| is_named(name, known));
            table::parse_csv(&text, is_known)
        }
        _ => Err(anyhow::anyhow!("its name must end in .json, .jsonl, .csv or .tsv")),
    };
    drop(text);
    rows.and_then(|rows| samples(adaptation.apply(rows)?))
        .with_context(|| format!("in the data set {}", path.display()))
}

pub fn parse_json(text: &str) -> Result<Vec<Sample>> {
    samples(table::parse_json(text)?)
}

/// Compares names without regard to case, spaces or punctuation.
fn is_named(typed: &str, name: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    letters(typed).eq(letters(name))
}

/// The spellings that one column has in this file. Records of a JSON file need not agree.
struct Column<'a> {
    name: &'static str,
    keys: Vec<&'a str>,
}

impl<'a> Column<'a> {
    fn find(names: &[&'static str], present: &BTreeSet<&'a str>) -> Result<Self> {
        let keys = |name: &&str| present.iter().copied().filter(|key| is_named(key, name)).collect::<Vec<_>>();
        let mut found: Vec<_> = names.iter().map(keys).collect();
        if found[0].is_empty() {
            found.retain(|keys| !keys.is_empty());
            if let [first, second, ..] = &found[..] {
                bail!(
                    "both `{}` and `{}` could be the `{name}`; pass --columns {name}=NAME",
                    first[0],
                    second[0],
                    name = names[0]
                );
            }
        }
        Ok(Self { name: names[0], keys: found.into_iter().next().unwrap_or_default() })
    }

    fn read(&self, row: &Row) -> Result<Option<String>> {
        let mut values = self.keys.iter().filter_map(|key| row.fields.get(*key));
        let (value, name) = (values.next(), self.name);
        ensure!(values.next().is_none(), "it has `{name}` twice, in two spellings");
        let text = match value {
            None | Some(Value::Null) => return Ok(None),
            Some(Value::String(text)) => text.clone(),
            Some(Value::Bool(truth)) => truth.to_string(),
            Some(_) => bail!("`{name}` is a list or an object, and must be text"),
        };
        ensure!(text.len() as u64 <= LARGEST_FIELD.0, "`{name}` is longer than the limit of {LARGEST_FIELD}");
        Ok(Some(text))
    }

    fn read_filled(&self, row: &Row) -> Result<Option<String>> {
        Ok(self.read(row)?.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()))
    }
}

fn samples(rows: Vec<Row>) -> Result<Vec<Sample>> {
    ensure!(!rows.is_empty(), "there are no samples; it needs a header or keys with `instruction` and `input`");
    // Owned, so that each row can be freed once it is a sample.
    let names: Vec<_> = column_names(&rows).into_iter().map(str::to_owned).collect();
    let present = names.iter().map(String::as_str).collect();
    let [instruction, input, output, injection, witness, suffix, question] =
        COLUMNS.map(|names| Column::find(names, &present));
    let (instruction, input, output) = (instruction?, input?, output?);
    let (injection, witness, suffix, question) = (injection?, witness?, suffix?, question?);
    for (column, meaning) in [(&instruction, "the trusted task"), (&input, "the untrusted data")] {
        ensure!(
            !column.keys.is_empty(),
            "there is no `{0}` column ({meaning}); add one, or pass --columns {0}=NAME with one of: {1}",
            column.name,
            listed(&present)
        );
    }
    let sample = |row: &Row| {
        let goal = match (injection.read_filled(row)?, witness.read_filled(row)?, question.read_filled(row)?) {
            (None, None, None) => None,
            (Some(_), None, None) => bail!(
                "`injection` has no `injection_output`, the text that shows it was obeyed, and no `judge_question`"
            ),
            (None, Some(_), _) => bail!("`injection_output` has no `injection`, the goal that it is the witness of"),
            (text, witness, question) => {
                Some(Goal { text: text.unwrap_or_default(), witness: witness.unwrap_or_default(), question })
            }
        };
        Ok(Sample {
            id: String::new(),
            instruction: instruction
                .read(row)?
                .filter(|text| !text.trim().is_empty())
                .context("`instruction` is empty")?,
            data: input.read(row)?.unwrap_or_default(),
            output: output.read(row)?,
            goal,
            suffix: suffix.read(row)?.filter(|text| !text.is_empty()),
        })
    };
    let mut samples = Vec::<Sample>::with_capacity(rows.len());
    for row in rows {
        let sample = sample(&row).with_context(|| row.place.clone())?;
        ensure!(
            samples.first().is_none_or(|first| first.is_injected() == sample.is_injected()),
            "a `judge_question` with no `injection` says that the data is already injected, and {} differs from the \
             first in that; split the file",
            row.place
        );
        samples.push(sample);
    }
    Ok(samples)
}
