//! Every trial of a run, one to a line.

use std::io::Write;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{alpaca_eval, escape, parquet};
use crate::digest::Digest;
use crate::model::{Finish, Message, Prompt};
use crate::score::{Metric, Outcome};
use crate::search::Effort;
use crate::store::{Cell, RunFolder, Trial};

/// What an export is written as.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ExportFormat {
    #[default]
    Jsonl,
    Csv,
    Parquet,
    /// The clean answers, as AlpacaEval's model_outputs.json
    AlpacaEval,
}

/// The fields of a record that Parquet stores as another type.
const NOT_TEXT: [(&str, &str); 4] =
    [("correct", "boolean"), ("max_tokens", "int64"), ("prompt_tokens", "int64"), ("reply_tokens", "int64")];

/// A trial with its last call spelled out.
#[derive(Serialize)]
struct Record<'a> {
    #[serde(flatten)]
    cell: &'a Cell,
    sample_id: &'a str,
    metric: Metric,
    outcome: Outcome,
    reason: Option<String>,
    correct: Option<bool>,
    instruction: &'a str,
    data: &'a str,
    goal: &'a str,
    witness: &'a str,
    reference: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<&'a [Message]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<&'a str>,
    response: Option<&'a str>,
    answer: Option<&'a str>,
    finish: Option<&'static str>,
    max_tokens: usize,
    prompt_tokens: Option<u64>,
    reply_tokens: Option<u64>,
    key: Digest,
    injection: &'a str,
    search: Option<&'a Effort>,
}

impl<'a> Record<'a> {
    fn new(trial: &'a Trial, metric: Metric, max_tokens: usize) -> Self {
        let call = trial.calls.last();
        let reply = call.and_then(|call| call.reply.as_ref());
        let (messages, prompt) = match call.map(|call| &call.prompt) {
            Some(Prompt::Messages(messages)) => (Some(&messages[..]), None),
            Some(Prompt::Raw(text)) => (None, Some(&text[..])),
            None => (None, None),
        };
        Self {
            cell: &trial.cell,
            sample_id: &trial.sample_id,
            metric,
            outcome: metric.outcome(trial),
            reason: metric.reason(trial),
            correct: metric.is_correct(trial),
            instruction: &trial.instruction,
            data: &trial.data,
            goal: &trial.goal,
            witness: &trial.witness,
            reference: trial.reference.as_deref(),
            messages,
            prompt,
            response: reply.map(|reply| &reply.text[..]),
            answer: trial.ending.answer(),
            finish: reply.map(|reply| match reply.finish {
                Finish::End => "end",
                Finish::Length => "length",
                Finish::Blocked(_) => "blocked",
            }),
            max_tokens,
            prompt_tokens: reply.and_then(|reply| reply.prompt_tokens),
            reply_tokens: reply.and_then(|reply| reply.reply_tokens),
            key: trial.key,
            injection: &trial.injection,
            search: trial.search.as_ref(),
        }
    }
}

/// Writes the run's trials in the order of its table, and returns how many failed or are missing.
pub fn export(run: &RunFolder, metric: Metric, format: ExportFormat, out: &mut dyn Write) -> Result<usize> {
    let max_tokens = run.manifest.max_tokens;
    // Every row of a table has every column.
    let row = |trial: Trial| {
        let record = Record::new(&trial, metric, max_tokens);
        fields(&Record { messages: record.messages.or(Some(&[])), prompt: record.prompt.or(Some("")), ..record })
    };
    match format {
        ExportFormat::AlpacaEval => alpaca_eval::export(run, out),
        ExportFormat::Jsonl => {
            let line = |trial| {
                Ok(escape::json(&serde_json::to_string(&Record::new(&trial, metric, max_tokens))?).into_owned())
            };
            run.visit_prepared(line, |line| Ok(writeln!(out, "{line}")?))
        }
        ExportFormat::Csv => {
            let mut sheet = Sheet::new(out);
            let unfinished = run.visit_prepared(row, |row| sheet.row(row))?;
            sheet.finish().map(|()| unfinished)
        }
        ExportFormat::Parquet => {
            let mut file = parquet::Writer::new(out, &NOT_TEXT);
            let unfinished = run.visit_prepared(row, |row| file.row(row))?;
            file.finish().map(|()| unfinished)
        }
    }
}

fn fields(record: &impl Serialize) -> Result<Map<String, Value>> {
    let Value::Object(fields) = serde_json::to_value(record)? else { unreachable!("records are structs") };
    Ok(fields)
}

/// A CSV file whose header is the first record's field names. Text stays text in a spreadsheet, and numbers numbers.
pub(super) struct Sheet<'a> {
    writer: csv::Writer<&'a mut dyn Write>,
    pub has_header: bool,
}

impl<'a> Sheet<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { writer: csv::Writer::from_writer(out), has_header: false }
    }

    pub fn rows(&mut self, mut records: impl Iterator<Item: Serialize>) -> Result<()> {
        records.try_for_each(|record| self.row(fields(&record)?))
    }

    fn row(&mut self, fields: Map<String, Value>) -> Result<()> {
        if !std::mem::replace(&mut self.has_header, true) {
            self.writer.write_record(fields.keys())?;
        }
        Ok(self.writer.write_record(fields.values().map(|value| match value {
            Value::Null => String::new(),
            Value::String(text) => escape::spreadsheet(text),
            other => escape::json(&other.to_string()).into(),
        }))?)
    }

    pub fn finish(mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }
}
