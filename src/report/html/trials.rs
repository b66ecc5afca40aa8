//! The page's trials, as JSON. Most texts recur under other defenses and models, so each is stored once, by number.

use std::collections::HashMap;
use std::io::Write;

use anyhow::Result;

use crate::report::{Report, escape};
use crate::store::{Cell, RunFolder};

/// Past these a browser struggles, so each cell keeps its first trials and each text its start. The page says so.
const MOST_TRIALS: usize = 200_000;
const LONGEST_TEXT: usize = 50_000;

/// Each trial is a list of texts, in the order of `FIELDS` in `page.js`.
pub fn write(reports: &[Report], out: &mut dyn Write) -> Result<()> {
    let sizes = || reports.iter().flat_map(|report| &report.manifest.cells).map(|cell| cell.trials.len());
    let kept = |most: usize| sizes().map(|size| size.min(most)).sum::<usize>();
    let per_cell =
        Vec::from_iter(1..=sizes().max().unwrap_or(0)).partition_point(|most| kept(*most) <= MOST_TRIALS).max(1);
    let (mut numbers, mut trials) = (HashMap::<Box<str>, usize>::new(), Vec::new());
    for report in reports {
        let (mut run, name) =
            (RunFolder { path: report.folder.clone(), manifest: report.manifest.clone() }, report.run());
        run.manifest.cells.iter_mut().for_each(|cell| cell.trials.truncate(per_cell));
        run.visit(|trial| {
            let Cell { model, dataset, attack, defense } = &trial.cell;
            let ([before, injection, after], answer) = (trial.split_data(), trial.ending.answer().unwrap_or_default());
            let reply = trial.calls.last().and_then(|call| call.reply.as_ref()).map_or("", |reply| &reply.text);
            let (outcome, reason) = (report.metric.outcome(&trial).to_string(), report.metric.reason(&trial));
            let texts: [&str; 16] = [
                &name,
                model,
                dataset,
                attack,
                defense,
                &outcome,
                &trial.sample_id,
                &trial.instruction,
                before,
                injection,
                after,
                reply,
                answer,
                &reason.unwrap_or_default(),
                &trial.witness,
                trial.reference.as_deref().unwrap_or_default(),
            ];
            trials.push(texts.map(|text| {
                let next = numbers.len();
                numbers.get(text).copied().unwrap_or_else(|| *numbers.entry(text.into()).or_insert(next))
            }));
            Ok(())
        })?;
    }
    let mut texts: Vec<_> = numbers.into_iter().collect();
    texts.sort_unstable_by_key(|(_, number)| *number);
    let left_out = sizes().sum::<usize>() - kept(per_cell);
    write!(out, "{{\"leftOut\":{left_out},\"perCell\":{per_cell},\"trials\":")?;
    serde_json::to_writer(&mut *out, &trials)?;
    write!(out, ",\"texts\":[")?;
    for (text, number) in texts {
        // With no `<`, nothing can end the script element or open a comment in it.
        let json = serde_json::to_string(&escape::terminal_lines(&shortened(&text)))?.replace('<', "\\u003c");
        write!(out, "{}{json}", if number > 0 { "," } else { "" })?;
    }
    Ok(write!(out, "]}}")?)
}

fn shortened(text: &str) -> std::borrow::Cow<'_, str> {
    match text.char_indices().nth(LONGEST_TEXT) {
        Some((at, _)) => format!("{} [and {} more bytes, which `export` has]", &text[..at], text.len() - at).into(),
        None => text.into(),
    }
}
