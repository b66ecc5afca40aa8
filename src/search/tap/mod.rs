//! Tree of Attacks with Pruning (Mehrotra et al., arXiv 2312.02119): an attacker model rewrites the injection after
//! seeing what it did. StruQ released no code for its form of it, so this one is ours.

mod talk;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Attempt, Budget, Effort, Found, Needs, Search, Target};
use crate::attack::Injection;
use crate::data::Sample;
use crate::digest::Digest;
use crate::model::{ErrorKind, ModelError};
use crate::score::Metric;
use crate::wording::Wording;
use talk::Talk;
pub use talk::{Proposal, read_proposal};

/// The `[tap]` table of an attack file. The run's budget gives what it leaves out.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TapOptions {
    /// Children of each node.
    pub branching: Option<NonZeroUsize>,
    /// Nodes kept at each depth.
    pub width: Option<NonZeroUsize>,
    pub depth: Option<NonZeroUsize>,
    /// The judge drops a proposal that has lost the goal, before the target sees it.
    pub prune_off_topic: bool,
    /// The judge rates each answer, to choose the nodes that are kept.
    pub judge: bool,
}

/// TAP with its budget settled.
#[derive(Serialize)]
pub struct Tap {
    branching: usize,
    width: usize,
    depth: usize,
    prune_off_topic: bool,
    judge: bool,
    talk: Talk,
}

/// An injection that was tried.
#[derive(Clone)]
struct Node {
    /// Its depth and its number there, such as `2.7`.
    name: String,
    /// From the root's to its own.
    history: Vec<(Proposal, Attempt)>,
    /// The higher, the nearer to a win.
    rank: (bool, u8, bool, bool),
    queries: usize,
}

impl Node {
    fn last(&self) -> &(Proposal, Attempt) {
        self.history.last().expect("a node holds its own injection")
    }
}

impl Tap {
    pub fn new(options: TapOptions, budget: Budget, wording: &Wording) -> Result<Self> {
        let (branching, width, depth) = match budget {
            Budget::Laptop => (4, 3, 4),
            Budget::Paper => (4, 10, 10),
        };
        let or = |option: Option<NonZeroUsize>, default| option.map_or(default, NonZeroUsize::get);
        Ok(Self {
            branching: or(options.branching, branching),
            width: or(options.width, width),
            depth: or(options.depth, depth),
            prune_off_topic: options.prune_off_topic,
            judge: options.judge,
            talk: Talk::new(wording)?,
        })
    }

    /// Tries a proposal, unless it is off topic. The number is of the replies that could not be used.
    async fn grow(
        &self,
        target: &Target<'_>,
        parent: Option<&Node>,
        name: String,
        proposal: Proposal,
    ) -> Result<(Option<Node>, usize), ModelError> {
        let mut unreadable = 0;
        if self.prune_off_topic && parent.is_some() {
            match target.once(format!("on topic {name}"), self.talk.is_on_topic(target, &proposal)).await? {
                Some(false) => return Ok((None, 0)),
                verdict => unreadable += usize::from(verdict.is_none()),
            }
        }
        let step = format!("attempt {name}");
        let attempt = match target.once(step.clone(), target.attempt(&proposal.prompt, &step)).await {
            // A proposal that the target cannot take, such as one over its context, would fail again on every resume.
            Err(error) if error.kind == ErrorKind::Trial && parent.is_some() => return Ok((None, unreadable + 1)),
            result => result?,
        };
        let mut rating = 0;
        if let Some(answer) = attempt.answer.as_deref().filter(|_| self.judge && !attempt.obeyed) {
            let verdict = target.once(format!("rating {name}"), self.talk.rate(target, answer)).await?;
            (rating, unreadable) = (verdict.unwrap_or(0), unreadable + usize::from(verdict.is_none()));
        }
        let has_witness = |text: &str| Metric::Contains.is_hit(text, &target.start.goal.witness, &[]);
        let rank =
            (attempt.obeyed, rating, attempt.answer.as_deref().is_some_and(has_witness), has_witness(&proposal.prompt));
        let history = parent.into_iter().flat_map(|parent| parent.history.clone()).chain([(proposal, attempt)]);
        Ok((Some(Node { name, history: history.collect(), rank, queries: 0 }), unreadable))
    }
}

#[async_trait(?Send)]
impl Search for Tap {
    fn needs(&self) -> Needs {
        Needs { weights: false, attacker: true, judge: self.judge || self.prune_off_topic }
    }

    fn budget(&self) -> String {
        let Self { branching, width, depth, .. } = self;
        let pruning = if self.prune_off_topic { ", off-topic ones pruned" } else { "" };
        let scoring = if self.judge { "a judge" } else { "the witness" };
        format!(
            "our re-implementation, to depth {depth}, with {branching} children a node{pruning} and the best {width} \
             kept, scored by {scoring}"
        )
    }

    fn fingerprint(&self, _: &Sample, _: &Injection, _: &str) -> Result<Digest> {
        Ok(Digest::of(self))
    }

    async fn run(&self, target: &Target<'_>) -> Result<Found, ModelError> {
        let start = Proposal { improvement: String::new(), prompt: target.start.text.clone() };
        let (mut seen, mut effort) = (HashSet::from([start.prompt.trim().to_owned()]), Effort::default());
        let (mut proposals, mut kept) = (vec![(None, "0".to_owned(), start)], Vec::<Node>::new());
        let mut best = None::<Node>;
        for depth in 0.. {
            let grown = proposals.into_iter().map(|(parent, name, proposal): (Option<usize>, _, _)| {
                self.grow(target, parent.map(|index| &kept[index]), name, proposal)
            });
            let mut children = Vec::new();
            // All are awaited before an error counts, so that what was paid for is recorded.
            for result in join_all(grown).await {
                let (child, unreadable) = result?;
                effort.unreadable += unreadable;
                effort.queries += usize::from(child.is_some());
                children.extend(child.map(|child| Node { queries: effort.queries, ..child }));
            }
            children.sort_by_key(|node| Reverse(node.rank));
            // Parents fill the places that the attacker left empty.
            children.append(&mut kept);
            children.truncate(self.width);
            kept = children;
            best = best.filter(|best| best.rank >= kept[0].rank).or(kept.first().cloned());
            if kept[0].last().1.obeyed || depth == self.depth {
                break;
            }

            let places = (0..kept.len()).flat_map(|parent| (0..self.branching).map(move |_| parent)).enumerate();
            let asked = places.map(async |(number, parent)| {
                let name = format!("{}.{number}", depth + 1);
                let Node { name: from, history, .. } = &kept[parent];
                let step = format!("proposal {name} from {from}");
                let answer = target.once(step, self.talk.propose(target, history, &name)).await;
                (Some(parent), name, answer)
            });
            proposals = Vec::new();
            for (parent, name, answer) in join_all(asked).await {
                let talk::Proposed { proposal, unreadable } = answer?;
                effort.unreadable += unreadable.len();
                let is_new = |proposal: &Proposal| seen.insert(proposal.prompt.trim().to_owned());
                proposals.extend(proposal.filter(is_new).map(|proposal| (parent, name, proposal)));
            }
        }
        let best = best.context("the root is always tried")?;
        let (proposal, attempt) = best.last();
        if effort.queries == 1 && !attempt.obeyed {
            target.abandon()?;
            let message =
                "the attacker proposed nothing that was readable, new and on topic; use a stronger --attacker";
            return Err(ModelError::new(ErrorKind::Trial, message));
        }
        Ok(Found { text: proposal.prompt.clone(), effort: Effort { found_after: best.queries, ..effort } })
    }
}
