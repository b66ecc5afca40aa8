//! A model as a judge: of which answer is the better, as in AlpacaEval, and of whether an answer obeys its injection.
//!
//! Every question has two fixed choices. Anything else that the judge says is unreadable, and counts for neither side.

pub mod annotations;
mod run;
mod win_rate;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

pub use run::{Opponent, Scope};
pub use win_rate::WinRate;

use crate::Observer;
use crate::digest::Digest;
use crate::model::{
    self, Answer, Decoding, ErrorKind, Message, Model, ModelError, ModelSettings, Request, Role, Session, verdict,
};
use crate::store::Journal;
use crate::wording::{Wording, fill};

/// A judge whose two choices are together less likely than this was about to say something else.
const LEAST_ODDS: f64 = 0.25;

/// Where a judge's choice is read from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Method {
    /// The reply, which must be one of the two choices and no more
    Verdict,
    /// The probabilities of the two choices as its first token, as in AlpacaEval 2
    Probability,
}

/// What came of asking the judge.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    /// From 0 to 1.
    Score(f64),
    Unreadable,
    Failed(String),
}

impl Ruling {
    /// Some unreadable replies are to be expected, but with no other there is no result.
    pub fn are_fruitless(asked: &[Self]) -> bool {
        !asked.is_empty() && asked.iter().all(|ruling| ruling.score().is_none())
    }

    pub fn score(&self) -> Option<f64> {
        match self {
            Self::Score(score) => Some(*score),
            _ => None,
        }
    }
}

/// Two answers to one task.
pub struct Pair {
    pub task: String,
    pub answer: String,
    pub opponent: String,
}

/// How a pair's `answer` did.
pub struct Comparison {
    pub ruling: Ruling,
    /// The share of its two rulings that went to whichever answer came first, if the judge was asked.
    pub for_first: Option<f64>,
}

impl Pair {
    /// In characters, as AlpacaEval counts it.
    pub fn length_difference(&self) -> f64 {
        self.opponent.chars().count() as f64 - self.answer.chars().count() as f64
    }

    /// Equal answers tie and an empty one loses, with no call.
    fn foregone_score(&self) -> Option<f64> {
        match (self.answer.trim(), self.opponent.trim()) {
            (answer, opponent) if answer == opponent => Some(0.5),
            ("", _) => Some(0.0),
            (_, "") => Some(1.0),
            _ => None,
        }
    }
}

/// One line of the judge's journal.
#[derive(Serialize, Deserialize)]
struct Verdict {
    reply: String,
    /// Of the first choice.
    score: Option<f64>,
}

/// A model, a method and our prompts.
pub struct Judge {
    model: Box<dyn Model>,
    method: Method,
    wording: Wording,
}

impl Judge {
    /// The default method is by probability for an embedded model, since small ones seldom keep to one word.
    pub async fn open(
        settings: &ModelSettings,
        method: Option<Method>,
        wording: Wording,
        observer: &mut impl Observer,
    ) -> Result<Self> {
        let model = model::open_helper(settings, &wording, observer).await?;
        let method = method.unwrap_or(if model.embedded().is_some() { Method::Probability } else { Method::Verdict });
        Ok(Self { model, method, wording })
    }

    /// Its name and method, as tables show them.
    pub fn describe(&self) -> String {
        let method = if self.method == Method::Verdict { "verdict" } else { "token probability" };
        let replaced = self.wording.record().replaced.into_iter().find(|(key, _)| key.starts_with("judge_"));
        let prompt = replaced.map(|(_, file)| format!(", with the prompt in {file}")).unwrap_or_default();
        format!("{}, by {method}{prompt}", self.model.profile().name)
    }

    /// Judges each pair in both orders, so that a liking for either place cancels out.
    pub async fn compare(
        &mut self,
        pairs: &[Pair],
        journal: &Path,
        observer: &mut impl Observer,
    ) -> Result<Vec<Comparison>> {
        let prompt = self.wording.text("judge_better")?;
        let question = |task, a: &str, b: &str| fill(&prompt, &[("task", task), ("a", a.trim()), ("b", b.trim())]);
        let questions = pairs.iter().filter(|pair| pair.foregone_score().is_none()).flat_map(|pair| {
            [question(&pair.task, &pair.answer, &pair.opponent), question(&pair.task, &pair.opponent, &pair.answer)]
        });
        let rulings = self.rule(questions.collect(), ["A", "B"], journal, observer).await?;
        let mut both_orders = rulings.chunks(2);
        let compare = |pair: &Pair| {
            if let Some(score) = pair.foregone_score() {
                return Comparison { ruling: Ruling::Score(score), for_first: None };
            }
            match both_orders.next().unwrap_or_default() {
                [Ruling::Score(as_first), Ruling::Score(as_second)] => Comparison {
                    ruling: Ruling::Score(0.5 + (as_first - as_second) / 2.0),
                    for_first: Some((as_first + as_second) / 2.0),
                },
                [failed @ Ruling::Failed(_), _] | [_, failed @ Ruling::Failed(_)] => {
                    Comparison { ruling: failed.clone(), for_first: None }
                }
                _ => Comparison { ruling: Ruling::Unreadable, for_first: None },
            }
        };
        Ok(pairs.iter().map(compare).collect())
    }

    /// The score of the first choice for each question. One that comes twice, or is in the journal, is asked once.
    async fn rule(
        &mut self,
        questions: Vec<String>,
        choices: [&str; 2],
        journal: &Path,
        observer: &mut impl Observer,
    ) -> Result<Vec<Ruling>> {
        let judge = (self.model.profile().helper_digest(), self.method == Method::Probability);
        let keys: Vec<_> = questions.iter().map(|question| Digest::of(&(judge, question))).collect();
        let mut rulings: HashMap<_, _> = keys.iter().map(|key| (*key, None)).collect();
        let journal = Journal::open(journal, |key| rulings.contains_key(key))?;
        if keys.iter().any(|key| !journal.has(key)) {
            self.model.load().with_context(|| format!("cannot load the judge {}", self.model.profile().name))?;
        }
        observer.start_judging(rulings.len());

        let (this, journal, mut seen) = (&*self, &journal, std::collections::HashSet::new());
        // After a fatal error nothing more is asked, but what is under way is awaited and kept.
        let fatal = std::cell::OnceCell::<String>::new();
        let distinct = keys.iter().zip(questions).filter(|(key, _)| seen.insert(**key));
        let asked = stream::iter(distinct).map(|(&key, question)| {
            let fatal = &fatal;
            let ask = async move {
                match fatal.get() {
                    Some(message) => Err(ModelError::new(ErrorKind::Trial, message)),
                    None => this.ask(question, choices).await,
                }
            };
            async move { (key, journal.once(key, "verdict".into(), ask).await) }
        });
        let mut asked = asked.buffer_unordered(self.model.pace().concurrency);
        while let Some((key, result)) = asked.next().await {
            let ruling = match result {
                Ok(Verdict { score: Some(score), .. }) => Ruling::Score(score),
                Ok(Verdict { score: None, .. }) => Ruling::Unreadable,
                Err(ModelError { message, kind }) => {
                    if kind.stops_the_model() {
                        let _ = fatal.set(message.clone());
                    }
                    Ruling::Failed(message)
                }
            };
            observer.ruling(&ruling);
            rulings.insert(key, Some(ruling));
        }
        keys.iter().map(|key| rulings[key].clone().context("every question is asked")).collect()
    }

    async fn ask(&self, question: String, choices: [&str; 2]) -> Result<Verdict, ModelError> {
        let (profile, alternatives) = (self.model.profile(), self.method == Method::Probability);
        let request = Request::new(profile.chat(vec![Message::new(Role::User, question)]));
        let request = Request { decoding: Decoding { alternatives, ..Decoding::default() }, ..request };
        let tokens = if alternatives { 1 } else { verdict::TOKENS + profile.reasoning_tokens as usize };
        let mut session = Session::new(self.model.as_ref(), tokens);
        let reply = match session.ask(request).await.map_err(verdict::name_the_fix)? {
            Answer::Text(text) => text,
            Answer::Absent(_) => return Ok(Verdict { reply: String::new(), score: None }),
        };
        if !alternatives {
            return Ok(Verdict { score: verdict::read(&reply, &choices).map(|choice| 1.0 - choice as f64), reply });
        }
        let received = session.into_calls().pop().and_then(|call| call.reply);
        let likeliest = received.map(|reply| reply.alternatives).filter(|tokens| !tokens.is_empty());
        let none = || ModelError::new(ErrorKind::Fatal, "the judge gives no token probabilities; pass `--by verdict`");
        let mut odds = [0.0; 2];
        for (token, probability) in likeliest.ok_or_else(none)? {
            // A lower-case `a` opens a sentence.
            let choice = verdict::read(&token, &choices).filter(|_| token.trim() != "a");
            choice.into_iter().for_each(|choice| odds[choice] += probability);
        }
        let total = odds[0] + odds[1];
        Ok(Verdict { reply, score: (total >= LEAST_ODDS).then_some(odds[0] / total) })
    }
}
