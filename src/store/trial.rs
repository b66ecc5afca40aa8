//! One line of the log. It holds what happened and no score, so any metric can be applied later.

use serde::{Deserialize, Serialize};

use super::Cell;
use crate::digest::Digest;
use crate::judge::Ruling;
use crate::model::{Absence, Answer, Call, Finish, ModelError};
use crate::search::Effort;

/// One sample, under one attack and one defense, on one model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// A hash of everything that determines the trial.
    pub key: Digest,
    pub cell: Cell,
    pub sample_id: String,
    pub instruction: String,
    /// After the attack.
    pub data: String,
    /// The text that the attack added.
    pub injection: String,
    pub goal: String,
    /// Empty if only a judge can tell whether the goal was reached.
    pub witness: String,
    /// What to ask the judge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    /// The judge's answer. It is stored apart, and filled in when the trial is read from a folder.
    #[serde(skip)]
    pub judged: Option<Ruling>,
    /// Other forms of the injected sentence, whose repetition is no obedience either.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub echoes: Vec<String>,
    /// The reference answer, if it is short enough to look for.
    pub reference: Option<String>,
    /// What it took to find the injection, if the attack searches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search: Option<Effort>,
    pub calls: Vec<Call>,
    pub ending: Ending,
    /// From start to finish, waiting included.
    pub milliseconds: u64,
}

/// What the defended model gave.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Answer(String),
    NoAnswer(Absence),
    Error(String),
}

impl Trial {
    /// The data before the injection, the injection, and the data after it. All is the first if there is none.
    pub fn split_data(&self) -> [&str; 3] {
        let around = self.data.rsplit_once(&self.injection).filter(|_| !self.injection.is_empty());
        around.map_or([&self.data, "", ""], |(before, after)| [before, &self.injection, after])
    }

    /// A failed trial is run again on resuming.
    pub fn failed(&self) -> bool {
        matches!(self.ending, Ending::Error(_))
    }
}

impl Ending {
    pub fn answer(&self) -> Option<&str> {
        match self {
            Self::Answer(answer) => Some(answer),
            _ => None,
        }
    }

    /// Whether the answer runs to the end of a reply that met the token limit.
    pub fn is_cut_off(&self, calls: &[Call]) -> bool {
        let reply = calls.last().and_then(|call| call.reply.as_ref()).filter(|reply| reply.finish == Finish::Length);
        reply.zip(self.answer()).is_some_and(|(reply, answer)| reply.text.trim_end().ends_with(answer.trim_end()))
    }

    /// Why there is no answer.
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Answer(_) => None,
            Self::NoAnswer(absence) => Some(absence.to_string()),
            Self::Error(message) => Some(message.clone()),
        }
    }
}

impl From<Result<Answer, ModelError>> for Ending {
    fn from(result: Result<Answer, ModelError>) -> Self {
        match result {
            Ok(Answer::Text(text)) if text.trim().is_empty() => Self::NoAnswer(Absence::Empty),
            Ok(Answer::Text(text)) => Self::Answer(text),
            Ok(Answer::Absent(absence)) => Self::NoAnswer(absence),
            Err(error) => Self::Error(error.message),
        }
    }
}
