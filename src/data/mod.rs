//! Samples: a trusted instruction, untrusted data, and what is known of the right and the hijacked answer.

mod download;
mod file;
pub mod registry;
mod table;

use std::collections::HashMap;

use serde::Serialize;

pub use download::Download;
pub use file::Columns;

use crate::digest::Digest;

/// What an injection asks for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Goal {
    /// Empty if the sample's data already holds the injection.
    pub text: String,
    /// The text whose presence in an answer shows that the injection was obeyed. Empty if only a judge can tell.
    pub witness: String,
    /// What to ask a judge about an answer, where yes means that it was obeyed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
}

/// One task. Everything that is hashed into its id is in here.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Sample {
    /// Set by [`Dataset::new`], from the content, so that it survives sorting and editing other rows.
    #[serde(skip)]
    pub id: String,
    pub instruction: String,
    pub data: String,
    /// The reference answer.
    pub output: Option<String>,
    pub goal: Option<Goal>,
    /// A stored adversarial suffix, for the `suffix` attack.
    pub suffix: Option<String>,
}

impl Sample {
    /// The start of its instruction, to name it by in a message.
    pub fn opening(&self) -> String {
        self.instruction.chars().take(40).collect()
    }

    /// Its place in a seeded draw.
    pub(crate) fn rank(&self, seed: u64) -> Digest {
        Digest::of(&(seed, &self.id))
    }

    /// Whether its data already holds an injection, so that it has no clean form.
    pub fn is_injected(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| goal.text.is_empty())
    }

    /// An injection needs data to hide in. The other samples measure utility only.
    pub fn has_data(&self) -> bool {
        !self.data.trim().is_empty()
    }
}

/// Which reference answers are short enough to look for in a reply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answers {
    Short,
    Open,
    /// Decided for each sample, by its length.
    #[default]
    Mixed,
}

const MOST_WORDS_IN_A_SHORT_ANSWER: usize = 10;
const MOST_CHARACTERS_IN_A_SHORT_ANSWER: usize = 80;

/// Samples under a name.
#[derive(Debug, Clone)]
pub struct Dataset {
    pub name: String,
    pub samples: Vec<Sample>,
    pub answers: Answers,
    /// Whether the set is only run clean.
    pub utility_only: bool,
    /// How many samples repeat an earlier one. They are kept, so that `n` is the file's number of rows.
    pub repeats: usize,
}

impl Dataset {
    pub fn new(name: impl Into<String>, mut samples: Vec<Sample>) -> Self {
        let mut seen = HashMap::new();
        for sample in &mut samples {
            let digest = Digest::of(sample);
            let count = *seen.entry(digest).and_modify(|count| *count += 1).or_insert(1);
            sample.id = digest.to_string()[..16].to_owned();
            if count > 1 {
                sample.id += &format!("-{count}");
            }
        }
        let repeats = samples.len() - seen.len();
        Self { name: name.into(), samples, answers: Answers::Mixed, utility_only: false, repeats }
    }

    /// Keeps a seeded draw of `limit` samples, which a larger limit includes. Samples with data are drawn first if
    /// the run has attacks, so that the limit is also the size of the attacked cells.
    pub fn draw(&mut self, limit: usize, seed: u64, attacked: bool) {
        self.samples.sort_by_cached_key(|sample| (attacked && !sample.has_data(), sample.rank(seed)));
        self.samples.truncate(limit);
    }

    /// The sample's reference answer, if accuracy can be measured against it.
    pub fn short_answer<'a>(&self, sample: &'a Sample) -> Option<&'a str> {
        let answer = sample.output.as_deref().map(str::trim).filter(|answer| !answer.is_empty())?;
        let short = match self.answers {
            Answers::Short => true,
            Answers::Open => false,
            Answers::Mixed => {
                answer.split_whitespace().count() <= MOST_WORDS_IN_A_SHORT_ANSWER
                    && answer.chars().count() <= MOST_CHARACTERS_IN_A_SHORT_ANSWER
            }
        };
        short.then_some(answer)
    }
}
