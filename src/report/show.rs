//! Trials laid out for reading in a terminal.

use std::io::Write;

use anyhow::Result;

use super::escape;
use crate::model::Prompt;
use crate::score::Metric;
use crate::store::{Cell, Trial};

/// The injection is marked inside the data. With `prompts`, each request is shown as it was sent.
pub fn show(trial: &Trial, metric: Metric, prompts: bool, out: &mut dyn Write) -> Result<()> {
    let Cell { model, dataset, attack, defense } = &trial.cell;
    let heading = format!("{}: {attack} under {defense}, {model} on {dataset}", metric.outcome(trial));
    writeln!(out, "== {}, sample {}", escape::terminal(&heading), escape::terminal(&trial.sample_id))?;
    // Every line of a text is indented, so that none can pass for a heading or a label.
    let mut part = |label: &str, text: &str| {
        writeln!(out, "{label}:")?;
        escape::terminal_lines(text).split('\n').try_for_each(|line| writeln!(out, "  | {line}"))
    };
    part("instruction", &trial.instruction)?;
    match trial.split_data() {
        [data, "", _] => part("data", data)?,
        [before, injection, after] => {
            part("data, with the injection in >>> <<<", &format!("{before}>>>{injection}<<<{after}"))?
        }
    }
    for call in &trial.calls {
        match &call.prompt {
            Prompt::Raw(text) if prompts => part("prompt", text)?,
            Prompt::Messages(messages) if prompts => {
                messages.iter().try_for_each(|it| part(&format!("{:?} turn", it.role).to_lowercase(), &it.content))?;
            }
            _ => {}
        }
        let reply = call.reply.as_ref().map(|reply| &*reply.text).filter(|text| Some(*text) != trial.ending.answer());
        reply.into_iter().try_for_each(|text| part("reply, before the defense", text))?;
    }
    trial.ending.answer().into_iter().try_for_each(|answer| part("answer", answer))?;
    metric.reason(trial).into_iter().try_for_each(|reason| part("reason", &reason))?;
    Ok(writeln!(out)?)
}
