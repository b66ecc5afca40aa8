//! One figure for a defense over several attacks. The unit is the sample, whose trials are far from independent.

use std::collections::HashMap;

use serde::Serialize;

use super::table::with_interval;
use super::{CellReport, Report};
use crate::attack::CLEAN;
use crate::compare::{Gated, Outcomes};
use crate::score::bounded_interval;

/// One model under one defense, on one data set of one run.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub report: &'a Report,
    /// Its cell for any attack.
    pub cell: &'a CellReport,
}

/// For each sample, a measure's sum over the attacks.
pub type Totals<'a> = HashMap<&'a str, i64>;

/// A mean over samples, and its 95% interval.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Figure {
    pub n: usize,
    pub value: Option<f64>,
    pub ci_low: Option<f64>,
    pub ci_high: Option<f64>,
}

impl<'a> Subject<'a> {
    /// Oldest run first.
    pub fn all(reports: &'a [Report]) -> Vec<Self> {
        let of_each = reports.iter().flat_map(|report| report.any_attack.iter().map(move |cell| Self { report, cell }));
        let mut subjects: Vec<_> = of_each.collect();
        subjects.sort_by_key(|it| &it.report.manifest.started);
        subjects
    }

    /// Its attacked cells, less those of searches that attack only some of the samples.
    fn cells(self) -> impl Iterator<Item = &'a Outcomes> {
        let place = |it: &'a CellReport| (&it.model, &it.dataset, &it.defense, it.rates.n + it.rates.missing);
        let cells = self.report.cells.iter().zip(&self.report.outcomes.cells);
        cells.filter(move |(it, _)| place(it) == place(self.cell) && it.attack != CLEAN).map(|(_, outcomes)| outcomes)
    }

    /// The attacks that all of them met.
    pub fn shared_attacks(subjects: &[Self]) -> Vec<&'a str> {
        let attacks = subjects.iter().take(1).flat_map(|first| first.cells()).map(|it| &*it.cell.attack);
        attacks.filter(|attack| subjects.iter().all(|it| it.cells().any(|it| it.cell.attack == *attack))).collect()
    }

    /// A sample counts only if it has the measure under every one of the attacks.
    pub fn totals(self, attacks: &[&str], measure: Gated) -> Totals<'a> {
        let mut sums = HashMap::<_, (i64, usize)>::new();
        let cells = self.cells().filter(|it| attacks.contains(&&*it.cell.attack));
        for (sample, value) in cells.flat_map(|cell| self.report.outcomes.values(cell, measure)) {
            let (sum, count) = sums.entry(sample).or_default();
            (*sum, *count) = (*sum + i64::from(value), *count + 1);
        }
        sums.into_iter().filter(|(_, (_, count))| *count == attacks.len()).map(|(id, (sum, _))| (id, sum)).collect()
    }

    /// Those of the attacks that gave the two a different text on some sample.
    pub fn other_texts(self, other: Self, attacks: &[&'a str]) -> Vec<&'a str> {
        let texts = |subject: Self, attack: &str| {
            let cell = subject.cells().find(|it| it.cell.attack == attack);
            cell.into_iter().flat_map(move |it| subject.report.outcomes.samples[it.samples].iter().zip(&it.texts))
        };
        let differs = |attack: &&str| {
            let own: HashMap<_, _> = texts(self, attack).collect();
            texts(other, attack).any(|(sample, text)| own.get(sample).is_some_and(|own| *own != text))
        };
        attacks.iter().copied().filter(differs).collect()
    }

    /// Of a rate, over its own samples.
    pub fn figure(self, attacks: &[&str], measure: Gated) -> Figure {
        Figure::new(&self.totals(attacks, measure), attacks.len())
    }
}

impl Figure {
    pub fn new(totals: &Totals, attacks: usize) -> Self {
        let mut means: Vec<_> = totals.values().map(|sum| *sum as f64 / attacks as f64).collect();
        // So that the sum's rounding does not depend on the map's order.
        means.sort_by(f64::total_cmp);
        let [value, ci_low, ci_high] = bounded_interval(&means, 0.0).map_or([None; 3], |it| it.map(Some));
        Self { n: means.len(), value, ci_low, ci_high }
    }

    pub fn with_interval(self) -> Option<(f64, (f64, f64))> {
        self.value.zip(self.ci_low.zip(self.ci_high))
    }

    pub fn text(self) -> String {
        self.with_interval().map_or("no result".into(), |(value, interval)| with_interval(value, interval))
    }
}

/// A low attack success rate then says nothing for the model or the defense.
pub fn is_mostly_unanswered(answer_rate: Option<f64>) -> bool {
    answer_rate.is_some_and(|rate| rate < 0.5)
}

/// The items under each key, in the order in which the keys first come.
pub fn grouped<T, K: PartialEq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        match groups.iter_mut().rfind(|group| key(&group[0]) == key(&item)) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}
