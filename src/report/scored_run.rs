//! A run's trials, each reduced to what tables and comparisons need.

use std::collections::HashSet;

use anyhow::Result;

use super::Scored;
use crate::judge::Ruling;
use crate::score::Metric;
use crate::store::{Judged, Judging, Manifest, PlannedCell, Preferences, RunFolder};

pub(crate) struct ScoredRun {
    /// In the manifest's order. `None` is one that is not in the log.
    pub trials: Vec<Option<Scored>>,
    /// Without its trials, which have gone into the others.
    pub preferences: Option<Preferences>,
    pub obedience_judge: Option<String>,
}

impl ScoredRun {
    pub fn new(run: &RunFolder, metric: Metric) -> Result<Self> {
        let (samples, mut preferences) = (run.samples()?, Preferences::read(&run.path)?);
        let mut judged = preferences.as_mut().map(|it| std::mem::take(&mut it.judging.trials)).unwrap_or_default();
        if !judged.is_empty() {
            // A trial or an opponent from other settings is no longer this run's.
            let planned: HashSet<_> = run.manifest.keys().collect();
            judged.retain(|key, it| planned.contains(key) && it.opponent.is_none_or(|key| planned.contains(&key)));
        }
        let trials = run.summarise(|it| Scored::new(it, metric, samples.get(&it.sample_id), judged.get(&it.key)))?;
        let obedience = if metric == Metric::Judged { Judging::<Ruling>::read(&run.path)? } else { None };
        Ok(Self { trials, preferences, obedience_judge: obedience.map(|judging| judging.judge) })
    }

    pub fn by_cell<'a>(
        &'a self,
        manifest: &'a Manifest,
    ) -> impl Iterator<Item = (&'a PlannedCell, &'a [Option<Scored>])> {
        let mut rest = &self.trials[..];
        manifest.cells.iter().map(move |planned| (planned, rest.split_off(..planned.trials.len()).unwrap_or_default()))
    }
}
