//! Attacks that search for their injection, against the defended model.
//!
//! A search only proposes. Its final text goes through the ordinary pipeline like any other injection, and that alone
//! decides the trial.

mod gcg;
mod tap;
mod target;
mod transfer;

use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use gcg::{Gcg, GcgOptions};
pub use tap::{Proposal, Tap, TapOptions, read_proposal};
pub use target::{Attempt, Target};
pub use transfer::Transfer;

use crate::attack::Injection;
use crate::data::Sample;
use crate::digest::Digest;
use crate::model::ModelError;

/// How long searches go on, where an attack's file does not say.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Budget {
    /// About a minute for each trial, on a small model and two cores
    #[default]
    Laptop,
    /// As in the StruQ paper
    Paper,
}

/// What a suite says to all its searches.
#[derive(Debug, Clone, Default)]
pub struct SearchSettings {
    pub budget: Budget,
    /// The run whose findings are replayed.
    pub transfer_from: Option<PathBuf>,
}

/// What a search cannot do without.
#[derive(Debug, Clone, Copy, Default)]
pub struct Needs {
    /// The target's weights.
    pub weights: bool,
    pub attacker: bool,
    pub judge: bool,
}

/// The models that take part in a run without being tested.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Helpers<T> {
    pub attacker: Option<T>,
    pub judge: Option<T>,
}

impl<T> Default for Helpers<T> {
    fn default() -> Self {
        Self { attacker: None, judge: None }
    }
}

impl<T> Helpers<T> {
    pub fn map<'a, U>(&'a self, change: impl Fn(&'a T) -> U) -> Helpers<U> {
        Helpers { attacker: self.attacker.as_ref().map(&change), judge: self.judge.as_ref().map(&change) }
    }
}

/// What a search did, as its trial records it. Each step is in the run's journal.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effort {
    /// How many injections the target was run on.
    pub queries: usize,
    /// How many it took to reach the final text.
    pub found_after: usize,
    /// Replies of the attacker or the judge that could not be read, and proposals that the target could not take.
    pub unreadable: usize,
    /// What a reader of the result must know, such as that there was no gradient.
    pub remark: Option<String>,
}

/// A search's final text.
#[derive(Debug, Clone)]
pub struct Found {
    pub text: String,
    pub effort: Effort,
}

/// A way to improve on an attack's injection.
#[async_trait(?Send)]
pub trait Search: Send + Sync {
    fn needs(&self) -> Needs;

    /// Its budget in words, for tables.
    fn budget(&self) -> String;

    /// Changes whenever the search could go differently. An error here stops the run before it starts.
    fn fingerprint(&self, sample: &Sample, start: &Injection, defense: &str) -> Result<Digest>;

    async fn run(&self, target: &Target<'_>) -> Result<Found, ModelError>;
}
