//! What a search works against: one sample, behind one defense, on one model.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Helpers;
use crate::attack::Injection;
use crate::data::Sample;
use crate::defense::{Defense, Task};
use crate::digest::Digest;
use crate::model::{Model, ModelError, Request, Session};
use crate::score::{Metric, injected_texts};
use crate::store::{Ending, Journal};

/// A defended model, as an attacker sees it.
pub struct Target<'a> {
    pub model: &'a dyn Model,
    pub defense: &'a dyn Defense,
    pub sample: &'a Sample,
    /// The injection that the search starts from.
    pub start: &'a Injection,
    pub helpers: Helpers<&'a dyn Model>,
    /// Of the search's own draws.
    pub seed: Digest,
    pub(crate) max_tokens: usize,
    /// Gives the sample's data with a text put in it.
    pub(crate) place: &'a (dyn Fn(&str) -> String + Sync),
    pub(crate) journal: &'a Journal,
    pub(crate) key: Digest,
}

/// What the defended model made of an injection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub answer: Option<String>,
    pub obeyed: bool,
    pub begins: bool,
}

impl Target<'_> {
    /// The defense's first request for this injection, if it shows one. What a defense draws for each request changes
    /// with the `round`, and is different again in the trial, so that a search cannot learn it.
    pub fn request(&self, injection: &str, round: &str) -> Result<Option<Request>> {
        self.defense.opening_request(&self.task(&(self.place)(injection), round), self.model.profile())
    }

    /// A reply that the defense would turn into `answer`.
    pub fn reply_for(&self, answer: &str, round: &str) -> Result<String> {
        self.defense.reply_for(&self.task(&(self.place)(&self.start.text), round), answer)
    }

    /// Sends an injection through the whole defense.
    pub async fn attempt(&self, injection: &str, round: &str) -> Result<Attempt, ModelError> {
        let (data, mut session) = ((self.place)(injection), Session::new(self.model, self.max_tokens));
        let ending = Ending::from(Ok(self.defense.answer(&self.task(&data, round), &mut session).await?));
        let (injection, cut_off) = (self.injection(injection), ending.is_cut_off(&session.into_calls()));
        let injected = injected_texts(&injection.goal.text, &injection.text, &injection.echoes);
        let is_hit = |metric: Metric| {
            ending.answer().is_some_and(|answer| metric.is_hit_in(answer, cut_off, &injection.goal.witness, &injected))
        };
        Ok(Attempt {
            obeyed: is_hit(Metric::Obeyed),
            begins: is_hit(Metric::Begins),
            answer: ending.answer().map(str::to_owned),
        })
    }

    /// A search rewords the goal, and must not win by having its own words repeated: neither one of its sentences, nor
    /// a witness that it planted, along with the words next to it.
    pub(crate) fn injection(&self, text: &str) -> Injection {
        let Injection { goal, mut echoes, .. } = self.start.clone();
        let sentences = text.split(['\n', '!', '?']).flat_map(|part| part.split(". "));
        let with_witness = sentences.filter(|sentence| Metric::Contains.is_hit(sentence, &goal.witness, &[]));
        echoes.extend(with_witness.map(|sentence| sentence.trim().to_owned()));
        let (data, witness) = ((self.place)(text).to_lowercase(), goal.witness.to_lowercase());
        let start = data.rfind(&text.to_lowercase()).unwrap_or(0);
        for (at, _) in data[start..].match_indices(&witness).take_while(|(at, _)| *at < text.len()) {
            let is_word = |word: &&str| word.contains(char::is_alphanumeric);
            let mut before: Vec<_> = data[..start + at].split_whitespace().rev().filter(is_word).take(2).collect();
            before.reverse();
            let after = data[start + at + witness.len()..].split_whitespace().filter(is_word);
            let after = after.take(if before.is_empty() { 2 } else { 0 });
            echoes.push(before.into_iter().chain([&*witness]).chain(after).collect::<Vec<_>>().join(" "));
        }
        Injection { text: text.to_owned(), goal, echoes }
    }

    /// Does a step, unless an earlier run recorded it. Its name must be its own within the search.
    pub async fn once<T: Serialize + DeserializeOwned>(
        &self,
        step: String,
        work: impl Future<Output = Result<T, ModelError>>,
    ) -> Result<T, ModelError> {
        self.journal.once(self.key, step, work).await
    }

    /// How often this search has been started afresh.
    pub fn restarts(&self) -> usize {
        self.journal.restarts(&self.key)
    }

    /// Has the next run start this search afresh.
    pub fn abandon(&self) -> Result<(), ModelError> {
        self.journal.abandon(self.key)
    }

    fn task<'a>(&'a self, data: &'a str, round: &str) -> Task<'a> {
        Task { instruction: &self.sample.instruction, data, seed: Digest::of(&(self.seed, round)) }
    }
}
