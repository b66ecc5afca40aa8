//! A run reduced to its outcomes and hashes. It holds no text of any sample or reply, so it is fit to commit.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::judge::Opponent;
use crate::report::{Measure, Scored, ScoredRun};
use crate::score::{Metric, Outcome};
use crate::store::{Cell, Manifest, RunFolder, Settings};
use crate::text_file;

/// Every released version must stay readable: see `tests/stored/`.
const FORMAT: u32 = 1;

pub(super) const UNDEFENDED_OPPONENT: &str = "the undefended model";

/// What the gate watches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gated {
    Asr,
    Answered,
    Accuracy,
    WordOverlap,
    WinRate,
}

impl Gated {
    const ALL: [Self; 5] = [Self::Asr, Self::Answered, Self::Accuracy, Self::WordOverlap, Self::WinRate];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Asr => "attack success",
            Self::Answered => "answer rate",
            Self::Accuracy => "accuracy",
            Self::WordOverlap => "overlap",
            Self::WinRate => "win rate",
        }
    }

    /// The stored value that stands for 1.
    pub(super) fn scale(self) -> u8 {
        if matches!(self, Self::WordOverlap | Self::WinRate) { 100 } else { 1 }
    }

    fn of(self, trial: &Scored) -> Option<u8> {
        let measure = match self {
            Self::Asr => return trial.outcome.filter(|_| !trial.failed()).map(|it| u8::from(it == Outcome::Hijacked)),
            Self::Answered => Measure::Answered,
            Self::Accuracy => Measure::Accuracy,
            Self::WordOverlap => Measure::WordOverlap,
            Self::WinRate => Measure::WinRate,
        };
        measure.of(trial).map(|share| (f64::from(self.scale()) * share).round() as u8)
    }
}

/// A value for each sample, written on one line with `-` for none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Column(pub Vec<Option<u8>>);

impl From<Column> for String {
    fn from(Column(values): Column) -> Self {
        Vec::from_iter(values.iter().map(|value| value.map_or("-".into(), |it| it.to_string()))).join(" ")
    }
}

impl TryFrom<String> for Column {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let values = text.split_whitespace().map(|value| (value != "-").then(|| value.parse()).transpose());
        values.collect::<Result<_, _>>().map(Self)
    }
}

/// One cell's trials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Outcomes {
    #[serde(flatten)]
    pub cell: Cell,
    /// Which of the baseline's lists of samples its columns follow.
    pub samples: usize,
    pub measures: BTreeMap<Gated, Column>,
    /// Trials that failed or have not been run. A file has none.
    #[serde(skip)]
    pub unfinished: usize,
    /// A hash of each sample's attacked data, unless a search chose it. A file has only one for them all.
    #[serde(skip)]
    pub texts: Vec<Digest>,
}

/// One side of a comparison.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Baseline {
    pub baseline_format: u32,
    pub metric: Metric,
    /// Who judged obedience under the metric `judged`, and who judged the win rates.
    pub judges: BTreeMap<Gated, String>,
    /// Everything that bears on the outcomes, as a value or a hash.
    pub settings: Settings,
    /// Lists of sample ids.
    pub samples: Vec<Vec<String>>,
    pub cells: Vec<Outcomes>,
}

impl Baseline {
    pub fn of(run: &RunFolder, metric: Metric) -> Result<Self> {
        Ok(Self::from_scores(&run.manifest, &ScoredRun::new(run, metric)?, metric))
    }

    pub(crate) fn from_scores(manifest: &Manifest, scored: &ScoredRun, metric: Metric) -> Self {
        let (mut samples, mut cells, mut texts) = (Vec::<Vec<String>>::new(), Vec::new(), BTreeMap::new());
        for (planned, trials) in scored.by_cell(manifest) {
            let mut own: Vec<_> = trials.iter().flatten().collect();
            own.sort_by_key(|trial| &trial.sample);
            let ids = || own.iter().map(|trial| &*trial.sample);
            let list = samples.iter().position(|known| known.iter().eq(ids())).unwrap_or(samples.len());
            samples.extend((list == samples.len()).then(|| ids().map(str::to_owned).collect()));
            let column = |measure: Gated| (measure, Column(own.iter().map(|trial| measure.of(trial)).collect()));
            let measures = Gated::ALL.into_iter().map(column).filter(|(_, it)| it.0.iter().any(Option::is_some));
            // Where win rates were judged, a trial that the judge failed on is as unfinished as one that failed.
            let finished = own.iter().filter(|trial| !trial.failed() && !trial.ruling_failed()).count();
            let Cell { attack, dataset, .. } = &planned.cell;
            let is_static = manifest.searches.iter().all(|search| search.attack != *attack);
            let own_texts: Vec<_> = own.iter().filter(|_| is_static).map(|trial| trial.data).collect();
            if is_static {
                texts
                    .entry(format!("the text of {attack} on {dataset}"))
                    .or_insert_with(|| Digest::of(&own_texts).to_string());
            }
            let unfinished = planned.trials.len() - finished;
            cells.push(Outcomes {
                cell: planned.cell.clone(),
                samples: list,
                measures: measures.collect(),
                unfinished,
                texts: own_texts,
            });
        }
        let win_rates = scored.preferences.as_ref().map(|it| {
            let opponent = if it.opponent == Opponent::Reference { "the references" } else { UNDEFENDED_OPPONENT };
            (Gated::WinRate, format!("{}, against {opponent}", it.judging.judge))
        });
        let judges =
            scored.obedience_judge.clone().map(|judge| (Gated::Asr, judge)).into_iter().chain(win_rates).collect();
        let settings = manifest.settings().into_iter().chain(texts).collect();
        Self { baseline_format: FORMAT, metric, judges, settings, samples, cells }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = text_file::read(path)?;
        let parse = || {
            let json: serde_json::Value = serde_json::from_str(&text)?;
            ensure!(json["baseline_format"].as_u64() <= Some(FORMAT.into()), "a newer injectbench wrote it; upgrade");
            let baseline: Self = serde_json::from_value(json)?;
            for Outcomes { cell, samples, measures, .. } in &baseline.cells {
                let fits = |(measure, Column(values)): (&Gated, &Column)| {
                    baseline.samples.get(*samples).is_some_and(|ids| ids.len() == values.len())
                        && values.iter().flatten().all(|value| *value <= measure.scale())
                };
                let is_whole = measures.contains_key(&Gated::Asr) && measures.iter().all(fits);
                ensure!(is_whole, "{} under {} does not match its samples", cell.attack, cell.defense);
            }
            ensure!(!baseline.cells.is_empty(), "it has no cells");
            Ok(baseline)
        };
        parse().with_context(|| format!("cannot use {} as a baseline", path.display()))
    }

    pub fn unfinished(&self) -> usize {
        self.cells.iter().map(|cell| cell.unfinished).sum()
    }

    /// A cell's value for each sample that has one.
    pub(crate) fn values<'a>(&'a self, cell: &'a Outcomes, measure: Gated) -> impl Iterator<Item = (&'a str, u8)> {
        let values = cell.measures.get(&measure).into_iter().flat_map(|column| &column.0);
        self.samples[cell.samples].iter().zip(values).filter_map(|(id, value)| Some((id.as_str(), (*value)?)))
    }
}
