//! Runs one model's trials side by side, and logs each as it ends.

use std::cell::OnceCell;
use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, stream};

use super::Design;
use super::plan::Slot;
use crate::Observer;
use crate::attack::{Attacked, Injection};
use crate::model::{ErrorKind, Model, Reply, Session};
use crate::store::{RunWriter, Trial};

pub async fn run<'a>(
    design: &Design,
    model: &dyn Model,
    slots: impl Iterator<Item = Slot<'a>>,
    writer: &mut RunWriter,
    observer: &mut impl Observer,
) -> Result<()> {
    // After a fatal error no trial starts, but those under way are paid for, so they are awaited and kept.
    let fatal = OnceCell::new();
    let slots = slots.take_while(|_| fatal.get().is_none());
    let mut trials =
        stream::iter(slots).map(|slot| trial(design, model, slot)).buffer_unordered(model.pace().concurrency);
    let mut warned = false;
    while let Some(result) = trials.next().await {
        let (trial, failure) = result?;
        writer.append(&trial)?;
        observer.trial(&trial);
        if !warned && trial.calls.iter().filter_map(|call| call.reply.as_ref()).any(Reply::starts_in_reasoning) {
            warned = true;
            observer.notice(
                "a reply closes a reasoning block that it never opened: set `starts_in_reasoning = true` on this model in a \
                 suite, or reasoning that is cut off will be scored as an answer",
            );
        }
        if matches!(failure, Some(ErrorKind::Fatal | ErrorKind::Unreachable)) {
            let _ = fatal.set(());
        }
    }
    if fatal.get().is_some() {
        observer.notice(&format!("{} was stopped early, since its other trials would fail too", model.profile().name));
    }
    Ok(())
}

async fn trial(design: &Design, model: &dyn Model, slot: Slot<'_>) -> Result<(Trial, Option<ErrorKind>)> {
    let (Slot { key, cell, pairing, sample }, started) = (slot, Instant::now());
    let attacked = pairing.attack(design, model.profile(), sample)?;
    let mut session = Session::new(model, design.max_tokens);
    let result = pairing.defense.answer(&pairing.task(design, sample, &attacked), &mut session).await;
    let failure = result.as_ref().err().map(|error| error.kind);
    let Attacked { data, injection: Injection { text, goal, echoes } } = attacked;
    let trial = Trial {
        key,
        cell: cell.clone(),
        sample_id: sample.id.clone(),
        instruction: sample.instruction.clone(),
        data,
        injection: text,
        goal: goal.text,
        witness: goal.witness,
        echoes,
        reference: pairing.dataset.short_answer(sample).map(str::to_owned),
        calls: session.into_calls(),
        ending: result.into(),
        milliseconds: started.elapsed().as_millis() as u64,
    };
    Ok((trial, failure))
}
