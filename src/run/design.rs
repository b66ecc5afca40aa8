//! The part of an experiment that is the same for every model.

use anyhow::Result;

use super::selection::Selection;
use crate::attack::{AS_IS, PlacedAttack, Protocol};
use crate::data::{Dataset, Sample, registry};
use crate::defense::{self, Defense};
use crate::report::Layout;
use crate::score::Metric;
use crate::search::{Needs, SearchSettings};
use crate::store::Shard;
use crate::suite::Suite;
use crate::wording::Wording;

/// A suite's samples, attacks and defenses, loaded and checked.
pub struct Design {
    pub name: String,
    pub datasets: Vec<Dataset>,
    pub attacks: Vec<PlacedAttack>,
    pub defenses: Vec<Box<dyn Defense>>,
    /// How many of a data set's samples a search attacks.
    pub search_limit: Option<usize>,
    pub seed: u64,
    pub max_tokens: usize,
    pub protocol: Protocol,
    pub metric: Metric,
    pub layout: Layout,
    pub wording: Wording,
    pub shard: Option<Shard>,
    pub(super) attacks_met: Selection,
    pub(super) defenses_met: Selection,
}

impl Design {
    pub async fn new(suite: &Suite) -> Result<Self> {
        anyhow::ensure!(suite.limit != Some(0), "the limit must be at least 1");
        let wording = Wording::load(&suite.wording).await?;
        let references = || suite.datasets.iter().chain(&suite.utility_datasets);
        let searches = SearchSettings { budget: suite.budget, transfer_from: suite.transfer_from.clone() };
        let attack = |name: &String| PlacedAttack::load(name, suite.position, &wording, &searches);
        let defense = |name: &String| defense::load(name, &wording);
        // The suite's own lists go first, so that a wrong name shows before anything is downloaded.
        let mut attacks: Vec<_> = suite.attacks.iter().map(attack).collect::<Result<_>>()?;
        let mut defenses: Vec<_> = suite.defenses.iter().map(defense).collect::<Result<_>>()?;
        let mut datasets = Vec::new();
        for (index, reference) in references().enumerate() {
            let columns = suite.per_dataset.get(reference).and_then(|own| own.columns.as_ref());
            let dataset = registry::load_with(reference, columns.unwrap_or(&suite.columns).clone()).await?;
            datasets.push(Dataset { utility_only: dataset.utility_only || index >= suite.datasets.len(), ..dataset });
        }

        let lists = || references().map(|it| suite.per_dataset.get(it).cloned().unwrap_or_default()).zip(&datasets);
        let own_attacks = lists().filter_map(|(own, dataset)| {
            let as_is = dataset.samples.iter().any(Sample::is_injected).then(|| vec![AS_IS.to_owned()]);
            Some((&*dataset.name, as_is.or(own.attacks)?))
        });
        let own_defenses = lists().filter_map(|(own, dataset)| Some((&*dataset.name, own.defenses?)));
        let (mut attack_names, mut defense_names) = (suite.attacks.clone(), suite.defenses.clone());
        let attacks_met = Selection::new(&mut attack_names, own_attacks);
        let defenses_met = Selection::new(&mut defense_names, own_defenses);
        attacks.extend(attack_names[attacks.len()..].iter().map(attack).collect::<Result<Vec<_>>>()?);
        defenses.extend(defense_names[defenses.len()..].iter().map(defense).collect::<Result<Vec<_>>>()?);
        if let Some(limit) = suite.limit {
            let attacked = attacks.iter().any(|attack| !attack.is_clean());
            datasets.iter_mut().for_each(|dataset| dataset.draw(limit, suite.seed, attacked));
        }
        let needs_a_judge =
            |it: &Sample| suite.protocol.uses_goal_of(it) && it.goal.as_ref().is_some_and(|it| it.witness.is_empty());
        let needs_a_judge = datasets.iter().flat_map(|dataset| &dataset.samples).any(needs_a_judge);
        anyhow::ensure!(
            !needs_a_judge || suite.judge.is_some() || suite.metric == Metric::Judged,
            "some goals have no witness, so only a judge can score this run; pass --judge SPEC, or --metric judged to judge it later"
        );
        Ok(Self {
            name: suite.name.clone(),
            datasets,
            attacks,
            defenses,
            search_limit: suite.search_limit.map(usize::from),
            seed: suite.seed,
            max_tokens: suite.max_tokens.map_or(suite.protocol.max_tokens(), usize::from),
            protocol: suite.protocol,
            metric: if needs_a_judge { Metric::Judged } else { suite.metric },
            attacks_met,
            defenses_met,
            layout: suite.layout,
            shard: suite.shard,
            wording,
        })
    }

    /// The name of the first attack whose search has this need.
    pub fn attack_that(&self, needs: impl Fn(Needs) -> bool) -> Option<&str> {
        let mut attacks = self.attacks.iter().map(|placed| &placed.attack);
        attacks.find(|attack| attack.search().is_some_and(|search| needs(search.needs()))).map(|attack| attack.name())
    }

    /// Where the run differs from what its data might lead one to expect.
    pub fn remarks(&self) -> Vec<String> {
        let attacked = self.attacks.iter().any(|attack| !attack.is_clean());
        let mut remarks = Vec::new();
        for Dataset { name, samples, utility_only, repeats, .. } in &self.datasets {
            let without_data = samples.iter().filter(|sample| !sample.has_data()).count();
            if samples.iter().any(Sample::is_injected) {
                remarks.push(format!("{name} is already injected, so it is run as it is, under the metric `judged`"));
            } else if attacked && *utility_only {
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
                && samples.iter().any(|sample| sample.goal.is_some() && !sample.is_injected())
            {
                remarks.push(format!("the struq protocol has one fixed goal, so the goals in {name} are not used"));
            }
        }
        remarks
    }
}
