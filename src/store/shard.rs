//! One of several equal parts of an experiment. Every part has the whole manifest, and runs only its own trials.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Manifest;
use crate::digest::Digest;

const MOST_SHARDS: usize = 100_000;

/// Written `I/N`. `0/N` and `N/N` are the same, so that jobs may count from 0 or from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shard {
    number: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.trim().parse().ok().zip(n.trim().parse().ok()));
        let shard = numbers.map(|(number, count)| Self { number, count });
        let shard = shard.filter(|it| it.number <= it.count && (1..=MOST_SHARDS).contains(&it.count));
        shard.ok_or(format!("give I/N, such as 2/4, with I from 0 to N-1 or from 1 to N, and N at most {MOST_SHARDS}"))
    }
}

impl TryFrom<String> for Shard {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.count)
    }
}

impl Shard {
    pub const WHOLE: Self = Self { number: 0, count: 1 };

    pub fn count(self) -> usize {
        self.count
    }

    /// From 0 to `count - 1`.
    pub fn index(self) -> usize {
        self.number % self.count
    }

    /// Each planned trial in order, with the index of its shard.
    ///
    /// A sample's trials stay together, since their prompts share the most. The samples that do not divide evenly are
    /// dealt out trial by trial, so that a few long searches still spread over many shards.
    pub fn deal(self, manifest: &Manifest) -> impl Iterator<Item = (Digest, usize)> {
        let (count, mut dealt) = (self.count, 0);
        manifest.cells.iter().flat_map(move |planned| {
            let (even, first) = (planned.trials.len() - planned.trials.len() % count, dealt);
            dealt += planned.trials.len() % count;
            planned
                .trials
                .iter()
                .enumerate()
                .map(move |(at, key)| (*key, if at < even { at } else { at + first } % count))
        })
    }

    /// The keys of this shard's trials.
    pub fn keys(self, manifest: &Manifest) -> impl Iterator<Item = Digest> {
        self.deal(manifest).filter(move |(_, index)| *index == self.index()).map(|(key, _)| key)
    }
}
