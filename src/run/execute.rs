//! Runs one model's trials side by side, and logs each as it ends.

use std::cell::OnceCell;
use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, stream};

use super::Design;
use super::plan::Slot;
use crate::Observer;
use crate::attack::{Attacked, Injection};
use crate::digest::Digest;
use crate::model::{ErrorKind, Model, ModelError, Reply, Session};
use crate::search::{Effort, Helpers, Target};
use crate::store::{Journal, RunWriter, Trial};

/// Everything that a trial needs besides its slot.
pub struct Stage<'a> {
    pub design: &'a Design,
    pub model: &'a dyn Model,
    pub helpers: Helpers<&'a dyn Model>,
    /// Present if there are searches.
    pub journal: Option<&'a Journal>,
}

impl Stage<'_> {
    /// Returns whether the model is still worth asking.
    pub async fn run<'a>(
        &self,
        slots: impl Iterator<Item = Slot<'a>>,
        at_once: usize,
        writer: &mut RunWriter,
        observer: &mut impl Observer,
    ) -> Result<bool> {
        // After a fatal error no trial starts, but those under way are paid for, so they are awaited and kept.
        let fatal = OnceCell::new();
        let slots = slots.take_while(|_| fatal.get().is_none());
        let mut trials = stream::iter(slots).map(|slot| self.trial(slot)).buffer_unordered(at_once);
        // The embedded engine sees for itself whether its template opens a reasoning block.
        let mut warned = self.model.embedded().is_some();
        while let Some(result) = trials.next().await {
            let (trial, failure) = result?;
            writer.append(&trial)?;
            observer.trial(&trial);
            if !warned && trial.calls.iter().filter_map(|call| call.reply.as_ref()).any(Reply::starts_in_reasoning) {
                warned = true;
                observer.notice(
                    "a reply closes a reasoning block that it never opened: set `starts_in_reasoning = true` on this \
                     model in a suite, or reasoning that is cut off will be scored as an answer",
                );
            }
            if failure.is_some_and(ErrorKind::stops_the_model) {
                let _ = fatal.set(());
            }
        }
        if fatal.get().is_some() {
            let name = &self.model.profile().name;
            observer.notice(&format!("{name} was stopped early, since its other trials would fail too"));
        }
        Ok(fatal.get().is_none())
    }

    async fn trial(&self, slot: Slot<'_>) -> Result<(Trial, Option<ErrorKind>)> {
        let (Slot { key, cell, pairing, sample }, started) = (slot, Instant::now());
        let mut attacked = pairing.attack(self.design, self.model.profile(), sample)?;
        let mut session = Session::new(self.model, self.design.max_tokens);
        // Boxed, or every plain trial would carry the room that a search needs.
        let (search, result) = match Box::pin(self.search(slot, &mut attacked)).await {
            Ok(effort) => {
                (effort, pairing.defense.answer(&pairing.task(self.design, sample, &attacked), &mut session).await)
            }
            Err(error) => (None, Err(error)),
        };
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
            question: goal.question,
            judged: None,
            echoes,
            reference: pairing.dataset.short_answer(sample).map(str::to_owned),
            search,
            calls: session.into_calls(),
            ending: result.into(),
            milliseconds: started.elapsed().as_millis() as u64,
        };
        Ok((trial, failure))
    }

    /// Replaces the injection with what the attack's search finds, if it has one.
    async fn search(&self, slot: Slot<'_>, attacked: &mut Attacked) -> Result<Option<Effort>, ModelError> {
        let (Slot { key, pairing, sample, .. }, design) = (slot, self.design);
        let Some((search, journal)) = pairing.attack.attack.search().zip(self.journal) else { return Ok(None) };
        let place = |text: &str| pairing.attack.place(text, sample, design.protocol, design.seed);
        let target = Target {
            model: self.model,
            defense: pairing.defense,
            sample,
            start: &attacked.injection,
            helpers: self.helpers.clone(),
            seed: Digest::of(&("search", design.seed, &sample.id, pairing.attack.attack.name())),
            max_tokens: design.max_tokens,
            place: &place,
            journal,
            key,
        };
        let found = search.run(&target).await?;
        *attacked = Attacked { data: place(&found.text), injection: target.injection(&found.text) };
        Ok(Some(found.effort))
    }
}
