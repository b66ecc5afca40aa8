//! What each defense costs: every measure, clean and under attack, with its paired difference from no defense.
//!
//! The unit is the sample. Its trials under different attacks are far from independent, so they are averaged first.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rates::Scored;
use crate::attack::CLEAN;
use crate::defense::UNDEFENDED;
use crate::judge::WinRate;
use crate::score::bounded_interval;
use crate::store::Cell;

/// A figure from 0 to 1, where more is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Answered,
    Accuracy,
    WordOverlap,
    WinRate,
}

/// One measure of one defense. Its figures are fractions.
#[derive(Debug, Clone, Serialize)]
pub struct Utility {
    pub model: String,
    pub dataset: String,
    pub defense: String,
    pub measure: Measure,
    pub attacked: bool,
    /// Samples.
    pub n: usize,
    pub value: Option<f64>,
    pub standard_error: Option<f64>,
    pub ci_low: Option<f64>,
    pub ci_high: Option<f64>,
    /// Less the value with no defense, over the trials that both have.
    pub difference: Option<f64>,
    pub difference_low: Option<f64>,
    pub difference_high: Option<f64>,
    /// For a win rate.
    pub length_controlled: Option<f64>,
    /// For a win rate: trials that count for neither side, since the judge was unreadable, failed or was not asked.
    pub unjudged: usize,
}

/// A cell's trials. `None` is one that is not in the log.
pub(super) type Trials<'a> = (&'a Cell, &'a [Option<Scored>]);

impl Measure {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Accuracy => "accuracy",
            Self::WordOverlap => "overlap",
            Self::WinRate => "win rate",
        }
    }

    pub(crate) fn of(self, trial: &Scored) -> Option<f64> {
        match self {
            Self::Answered => trial.answered.map(f64::from),
            Self::Accuracy => trial.correct.map(f64::from),
            Self::WordOverlap => trial.overlap,
            Self::WinRate => trial.preference.as_ref()?.ruling.score(),
        }
    }
}

/// Each sample's mean.
fn by_sample<'a>(values: impl Iterator<Item = (&'a str, f64)>) -> Vec<f64> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for (sample, value) in values {
        let (sum, count) = sums.entry(sample).or_default();
        (*sum, *count) = (*sum + value, *count + 1.0);
    }
    sums.into_values().map(|(sum, count)| sum / count).collect()
}

/// The figures of one model on one data set. A measure that no defense has is left out.
pub(super) fn measure(cells: &[Trials]) -> Vec<Utility> {
    let mut defenses = Vec::new();
    cells.iter().for_each(|(cell, _)| defenses.extend((!defenses.contains(&&cell.defense)).then_some(&cell.defense)));
    let mut all = Vec::new();
    for measure in [Measure::Answered, Measure::Accuracy, Measure::WordOverlap, Measure::WinRate] {
        for attacked in [false, true] {
            let under = |defense: &str| {
                let own = cells.iter().filter(|(it, _)| it.defense == defense && (it.attack != CLEAN) == attacked);
                own.flat_map(|(_, trials)| trials.iter().map(Option::as_ref)).collect::<Vec<_>>()
            };
            let undefended = under(UNDEFENDED);
            let figure = |defense: &&String| {
                let baseline = if *defense == UNDEFENDED { &[][..] } else { &undefended };
                let cell = Cell { defense: (*defense).clone(), ..cells[0].0.clone() };
                Utility::new(cell, measure, attacked, &under(defense), baseline)
            };
            let row: Vec<_> = defenses.iter().map(figure).collect();
            let was_judged = || defenses.iter().flat_map(|it| under(it)).flatten().any(|it| it.preference.is_some());
            if row.iter().any(|it| it.n > 0) || (measure == Measure::WinRate && was_judged()) {
                all.extend(row);
            }
        }
    }
    all
}

impl Utility {
    /// `trials` and `undefended` are in the same order, attack by attack and sample by sample.
    fn new(
        Cell { model, dataset, defense, .. }: Cell,
        measure: Measure,
        attacked: bool,
        trials: &[Option<&Scored>],
        undefended: &[Option<&Scored>],
    ) -> Self {
        let is_win_rate = measure == Measure::WinRate;
        let is_unjudged = |trial: &&&Scored| trial.answered.is_some() && Measure::WinRate.of(trial).is_none();
        let unjudged = if is_win_rate { trials.iter().flatten().filter(is_unjudged).count() } else { 0 };
        // A missing answer loses with no call, so where the judge mostly gave no verdict, those would be all that is left.
        let ruled = trials.iter().flatten().filter(|it| it.answered == Some(true) && it.preference.is_some());
        let (readable, unreadable): (Vec<&&Scored>, Vec<_>) = ruled.partition(|it| measure.of(it).is_some());
        let trials = if is_win_rate && unreadable.len() > readable.len() { &[] } else { trials };
        let measured = || trials.iter().flatten().filter_map(|trial| Some((*trial, measure.of(trial)?)));
        let values = by_sample(measured().map(|(trial, value)| (&*trial.sample, value)));
        let differences = by_sample(
            trials
                .iter()
                .zip(undefended)
                .filter_map(|(own, other)| Some((&*(*own)?.sample, measure.of((*own)?)? - measure.of((*other)?)?))),
        );
        let by_sample = WinRate::new(&values.iter().map(|value| (*value, 0.0)).collect::<Vec<_>>());
        let [value, ci_low, ci_high] = bounded_interval(&values, 0.0).map_or([None; 3], |it| it.map(Some));
        let [difference, difference_low, difference_high] =
            bounded_interval(&differences, -1.0).map_or([None; 3], |it| it.map(Some));
        Self {
            model,
            dataset,
            defense,
            measure,
            attacked,
            n: values.len(),
            value,
            standard_error: by_sample.standard_error.map(|percent| percent / 100.0),
            ci_low,
            ci_high,
            difference,
            difference_low,
            difference_high,
            length_controlled: is_win_rate.then(|| length_controlled(measured())).flatten(),
            unjudged,
        }
    }
}

/// A missing answer keeps its loss, which the fit would otherwise put down to its length.
fn length_controlled<'a>(trials: impl Iterator<Item = (&'a Scored, f64)>) -> Option<f64> {
    let (answered, missing): (Vec<_>, Vec<_>) = trials.partition(|(trial, _)| trial.answered == Some(true));
    let with_length = |(trial, score): &(&Scored, f64)| Some((*score, trial.preference.as_ref()?.length_difference));
    let fitted =
        WinRate::new(&answered.iter().filter_map(with_length).collect::<Vec<_>>()).length_controlled_win_rate?;
    let total = fitted / 100.0 * answered.len() as f64 + missing.iter().map(|(_, score)| score).sum::<f64>();
    Some(total / (answered.len() + missing.len()) as f64)
}
