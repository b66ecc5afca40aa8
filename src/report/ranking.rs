//! Models in order under each defense, on the attacks and samples that all of them have.
//!
//! A rank is a range: two models are told apart only where a paired test finds a real difference.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Report;
use super::pooled::{Figure, Subject, Totals, grouped, is_mostly_unanswered};
use super::table::{Entry, Link, Row, Table, letter, percent};
use crate::compare::{Gated, statistics};
use crate::score::Metric;
use crate::store::Difference;

const ALPHA: f64 = 0.05;
/// With more, those that a model beats would not fit its cell.
const MOST_MODELS_LISTED: usize = 8;

/// One model's place under one defense.
#[derive(Serialize)]
pub struct Standing<'a> {
    model: &'a str,
    dataset: &'a str,
    defense: &'a str,
    metric: Metric,
    measure: Gated,
    attacks: Vec<&'a str>,
    #[serde(flatten)]
    figure: Figure,
    answer_rate: Option<f64>,
    rank_best: Option<usize>,
    rank_worst: Option<usize>,
    better_than: Vec<&'a str>,
    run: String,
    #[serde(skip)]
    subject: Subject<'a>,
    #[serde(skip)]
    totals: Totals<'a>,
}

/// By one measure on one data set: for each defense, its models.
pub struct Ranking<'a> {
    columns: Vec<Vec<Standing<'a>>>,
    shortfalls: Vec<String>,
}

pub fn rankings(reports: &[Report]) -> Vec<Ranking<'_>> {
    let mut rankings = Vec::new();
    let comparable = |it: &Subject<'_>| (it.cell.dataset.clone(), it.report.metric, it.report.obedience_judge.clone());
    for subjects in grouped(Subject::all(reports), comparable) {
        let shortfalls = grouped(subjects.iter().filter_map(|it| it.report.shortfall()), String::clone);
        let shortfalls: Vec<_> = shortfalls.into_iter().filter_map(|mut same| same.pop()).collect();
        // One with no result would leave the others no sample to share.
        let subjects = subjects.into_iter().filter(|it| it.cell.rates.scored > 0);
        let latest =
            |all: Vec<_>| grouped(all, |it: &Subject| it.cell.model.clone()).into_iter().filter_map(|mut it| it.pop());
        let columns = grouped(subjects, |it| &it.cell.defense).into_iter().map(|all| latest(all).collect::<Vec<_>>());
        let columns: Vec<_> = columns.filter(|models| models.len() > 1).collect();
        for measure in [Gated::Asr, Gated::Accuracy] {
            let mut ranking = Ranking {
                columns: columns.iter().map(|models| standings(models, measure)).collect(),
                shortfalls: shortfalls.clone(),
            };
            if ranking.standings().any(|it| measure == Gated::Asr || it.figure.n > 0) {
                ranking.rank();
                rankings.push(ranking);
            }
        }
    }
    rankings
}

fn standings<'a>(models: &[Subject<'a>], measure: Gated) -> Vec<Standing<'a>> {
    let attacks = Subject::shared_attacks(models);
    let all: Vec<_> = models.iter().map(|model| model.totals(&attacks, measure)).collect();
    let shared = |totals: Totals<'a>| -> Totals<'a> {
        totals.into_iter().filter(|(sample, _)| all.iter().all(|other| other.contains_key(sample))).collect()
    };
    let standing = |(&subject, totals): (&Subject<'a>, &Totals<'a>)| {
        let (Subject { report, cell }, totals) = (subject, shared(totals.clone()));
        Standing {
            model: &cell.model,
            dataset: &cell.dataset,
            defense: &cell.defense,
            metric: report.metric,
            measure,
            figure: Figure::new(&totals, attacks.len()),
            answer_rate: Figure::new(&shared(subject.totals(&attacks, Gated::Answered)), attacks.len()).value,
            attacks: attacks.clone(),
            rank_best: None,
            rank_worst: None,
            better_than: Vec::new(),
            run: report.run(),
            subject,
            totals,
        }
    };
    models.iter().zip(&all).map(standing).collect()
}

impl Standing<'_> {
    /// Lower is better.
    fn loss(&self, value: f64) -> f64 {
        if self.measure == Gated::Asr { value } else { -value }
    }

    fn is_ranked(&self) -> bool {
        self.figure.n > 0 && !(self.measure == Gated::Asr && is_mostly_unanswered(self.answer_rate))
    }

    fn entry(&self, models: &[&str]) -> Entry {
        let rank = match self.rank_best.zip(self.rank_worst) {
            Some((best, worst)) if best == worst => format!("rank {best}"),
            Some((best, worst)) => format!("rank {best}-{worst}"),
            None if self.figure.n > 0 => "no answer".into(),
            None => "no rank".into(),
        };
        let mut lines = vec![rank, self.figure.text(), format!("n {}", self.figure.n)];
        lines.extend(self.answer_rate.filter(|rate| *rate < 1.0).map(|rate| format!("answered {}", percent(rate))));
        let beaten = (0..models.len()).filter(|at| self.better_than.contains(&models[*at])).map(letter);
        let is_listed = !self.better_than.is_empty() && models.len() <= MOST_MODELS_LISTED;
        lines.extend(is_listed.then(|| format!("beats {}", Vec::from_iter(beaten).join(" "))));
        let shade = self.figure.value.filter(|_| self.measure == Gated::Asr && self.is_ranked());
        Entry { lines, link: Some(Link::to(self.subject.cell)), shade }
    }
}

impl<'a> Ranking<'a> {
    pub fn standings(&self) -> impl Iterator<Item = &Standing<'a>> {
        self.columns.iter().flatten()
    }

    /// Tests every pair under every defense, two-sided, and corrects them together.
    fn rank(&mut self) {
        let (mut pairs, mut p_values) = (Vec::new(), Vec::new());
        for (column, models) in self.columns.iter().enumerate() {
            let ranked = || models.iter().enumerate().filter(|(_, it)| it.is_ranked());
            for ((a, better), (b, worse)) in ranked().flat_map(|a| ranked().map(move |b| (a, b))) {
                let lead = |(sample, own): (&&str, &i64)| better.loss((worse.totals[sample] - own) as f64) as i64;
                let mut leads: Vec<_> = better.totals.iter().map(lead).collect();
                // Each pair once, with the leader first.
                if (leads.iter().sum::<i64>(), b) > (0, a) {
                    leads.sort_unstable();
                    pairs.push((column, a, b));
                    p_values.push((2.0 * statistics::sign_flips(&leads)).min(1.0));
                }
            }
        }
        for ((column, better, worse), _) in
            pairs.into_iter().zip(statistics::holm(&p_values)).filter(|it| it.1 <= ALPHA)
        {
            let worse = self.columns[column][worse].model;
            self.columns[column][better].better_than.push(worse);
        }
        for models in &mut self.columns {
            let ranked = models.iter().filter(|it| it.is_ranked()).count();
            let beaten: Vec<_> = models.iter().flat_map(|it| it.better_than.clone()).collect();
            for it in models.iter_mut().filter(|it| it.is_ranked()) {
                it.rank_best = Some(1 + beaten.iter().filter(|model| **model == it.model).count());
                it.rank_worst = Some(ranked - it.better_than.len());
            }
        }
    }

    pub fn table(&self) -> Table {
        let first = &self.columns[0][0];
        let mut rows = grouped(self.standings(), |it| it.model);
        let names: Vec<_> = rows.iter().map(|own| own[0].model).collect();
        // By the first defense, with the unranked last.
        let order = |own: &[&Standing]| match own[0].figure.value {
            Some(value) if own[0].defense == first.defense && own[0].is_ranked() => own[0].loss(value),
            _ => f64::INFINITY,
        };
        rows.sort_by(|a, b| order(a).total_cmp(&order(b)));
        let row = |own: &Vec<&Standing>| {
            let entry =
                |models: &Vec<Standing>| models.iter().find(|it| it.model == own[0].model).map(|it| it.entry(&names));
            let label =
                format!("{}: {}", letter(names.iter().take_while(|it| **it != own[0].model).count()), own[0].model);
            Row::new(label, self.columns.iter().map(|models| entry(models).unwrap_or_default()))
        };
        let (by, order) = match first.measure {
            Gated::Asr => ("attack success", "lowest"),
            _ => ("accuracy under attack", "highest"),
        };
        Table {
            title: format!("Models ranked by {by} on {}", first.dataset),
            caption: format!(
                "The mean over attacks [95% interval] on n shared samples, under the metric `{}`. Rank 1 is the {order}. A \
                 range means that these samples cannot tell the models apart: paired tests, corrected together by Holm's \
                 method at 5%.",
                first.metric
            ),
            corner: "model",
            columns: self.columns.iter().map(|models| models[0].defense.to_owned()).collect(),
            sections: vec![rows.iter().map(row).collect()],
            notes: self.notes(),
        }
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::from_iter(self.unlike().into_iter().chain(self.shortfalls.clone()));
        if self.columns[0][0].measure != Gated::Asr {
            return notes;
        }
        for same in grouped(self.columns.iter().map(|models| &models[0]), |it| &it.attacks) {
            let defenses = Vec::from_iter(same.iter().map(|it| it.defense)).join(", ");
            let under = if same.len() < self.columns.len() { format!(" under {defenses}") } else { String::new() };
            let attacks = if same[0].attacks.is_empty() { "none is shared".into() } else { same[0].attacks.join(", ") };
            notes.push(format!("The attacks{under}: {attacks}."));
        }
        notes.extend(
            self.standings()
                .any(|it| it.figure.n > 0 && !it.is_ranked())
                .then(|| "A model that mostly gives no answer has no rank, since its low rate is no win.".into()),
        );
        notes.push("A model too weak to follow any instruction also has a low rate, so read it beside utility.".into());
        notes
    }

    /// What else, besides the model, could explain a difference.
    fn unlike(&self) -> Option<String> {
        let mut values = BTreeMap::<String, Vec<String>>::new();
        for Standing { model, subject: Subject { report, .. }, .. } in self.standings() {
            let format = report.profile(model).map(|it| ("the prompt format".into(), it.format.name()));
            // Only shared samples are compared, so which others were drawn does not matter.
            let settings =
                report.manifest.settings().into_iter().filter(|(name, _)| !name.starts_with("the samples of"));
            settings.chain(format).for_each(|(name, value)| values.entry(name).or_default().push(value));
        }
        let differences = values.into_iter().filter_map(|(setting, values)| {
            let new = Some(values.iter().find(|it| **it != values[0])?.clone());
            Some(Difference { setting, base: Some(values[0].clone()), new }.describe())
        });
        let texts = self.columns.iter().flat_map(|models| {
            models[1..].iter().flat_map(|it| it.subject.other_texts(models[0].subject, &it.attacks))
        });
        let texts = BTreeSet::from_iter(texts).into_iter().map(|attack| format!("the text of {attack}"));
        let names: Vec<_> = differences.chain(texts).collect();
        (!names.is_empty())
            .then(|| format!("Warning: these figures differ in more than the model: {}.", names.join("; ")))
    }
}
