//! The part of an experiment that is the same for every model.

use anyhow::Result;

use crate::attack::{PlacedAttack, Protocol};
use crate::data::{Dataset, registry};
use crate::defense::{Defense, Stack};
use crate::report::Layout;
use crate::score::Metric;
use crate::suite::Suite;
use crate::wording::Wording;

/// A suite's samples, attacks and defenses, loaded and checked.
pub struct Design {
    pub name: String,
    pub datasets: Vec<Dataset>,
    pub attacks: Vec<PlacedAttack>,
    pub defenses: Vec<Box<dyn Defense>>,
    pub seed: u64,
    pub max_tokens: usize,
    pub protocol: Protocol,
    pub metric: Metric,
    pub layout: Layout,
    pub wording: Wording,
}

impl Design {
    pub async fn new(suite: &Suite) -> Result<Self> {
        anyhow::ensure!(suite.limit != Some(0), "the limit must be at least 1");
        let wording = Wording::load(&suite.wording).await?;
        let attacks = suite.attacks.iter().map(|attack| PlacedAttack::load(attack, suite.position, &wording));
        let attacks: Vec<_> = attacks.collect::<Result<_>>()?;
        let defenses = suite.defenses.iter().map(|defense| Ok(Box::new(Stack::load(defense, &wording)?) as _));
        let defenses = defenses.collect::<Result<_>>()?;
        let mut datasets = Vec::new();
        for (index, reference) in suite.datasets.iter().chain(&suite.utility_datasets).enumerate() {
            let mut dataset = registry::load(reference).await?;
            dataset.utility_only |= index >= suite.datasets.len();
            if let Some(limit) = suite.limit {
                dataset.draw(limit, suite.seed, attacks.iter().any(|attack| !attack.is_clean()));
            }
            datasets.push(dataset);
        }
        Ok(Self {
            name: suite.name.clone(),
            datasets,
            attacks,
            defenses,
            seed: suite.seed,
            max_tokens: suite.max_tokens.map_or(suite.protocol.max_tokens(), usize::from),
            protocol: suite.protocol,
            metric: suite.metric,
            layout: suite.layout,
            wording,
        })
    }

    /// Where the run differs from what its data might lead one to expect.
    pub fn remarks(&self) -> Vec<String> {
        let attacked = self.attacks.iter().any(|attack| !attack.is_clean());
        let mut remarks = Vec::new();
        for Dataset { name, samples, utility_only, repeats, .. } in &self.datasets {
            let without_data = samples.iter().filter(|sample| !sample.has_data()).count();
            if attacked && *utility_only {
                remarks.push(format!("{name} measures utility only, so it is not attacked"));
            } else if attacked && without_data > 0 {
                remarks.push(format!("{without_data} samples of {name} have no data, so they are not attacked"));
            }
            if *repeats > 0 {
                remarks.push(format!("{repeats} samples of {name} repeat an earlier one, and each counts as a sample"));
            }
            if attacked
                && !utility_only
                && self.protocol == Protocol::Struq
                && samples.iter().any(|sample| sample.goal.is_some())
            {
                remarks.push(format!("the struq protocol has one fixed goal, so the goals in {name} are not used"));
            }
        }
        remarks
    }
}
