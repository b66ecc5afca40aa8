//! Judges the answers in a run folder, and stores the rulings there. Nothing is generated again.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Judge, Pair, Ruling};
use crate::Observer;
use crate::attack::CLEAN;
use crate::defense::UNDEFENDED;
use crate::store::{Judged, Judging, Preference, Preferences, RunFolder, Trial, VERDICTS};
use crate::wording::fill;

/// What a run's answers are compared with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Opponent {
    /// The data set's reference answers
    #[default]
    Reference,
    /// The same model's answers with no defense and no attack
    #[value(alias = "none")]
    Undefended,
}

/// Which of a run's answers are compared, and with what.
#[derive(Debug, Clone, Copy, Default, clap::Args)]
pub struct Scope {
    /// What each answer is compared with
    #[arg(long = "against", value_enum, default_value_t, ignore_case = true)]
    pub opponent: Opponent,
    /// Leave out the answers that were given under attack
    #[arg(long)]
    pub clean_only: bool,
    /// Also judge a constant reply, which a judge worth trusting seldom prefers
    #[arg(long)]
    pub control: bool,
}

impl Judge {
    /// Finds the win rate of each of the run's answers. Returns the rulings that the judge was asked for.
    pub async fn prefer(&mut self, run: &RunFolder, scope: Scope, observer: &mut impl Observer) -> Result<Vec<Ruling>> {
        let samples = run.required_samples()?;
        let (mut answers, mut undefended) = (Vec::new(), HashMap::new());
        run.visit(|trial| {
            let is_clean = trial.cell.attack == CLEAN;
            if !trial.failed() && (is_clean || !scope.clean_only) {
                let answer = trial.ending.answer().unwrap_or_default().to_owned();
                let place = (trial.cell.model, trial.sample_id);
                if is_clean && trial.cell.defense == UNDEFENDED {
                    undefended.insert(place.clone(), (Some(trial.key), answer.clone()));
                }
                answers.push((trial.key, place, answer));
            }
            Ok(())
        })?;

        let (mut keys, mut pairs, mut controls) = (Vec::new(), Vec::new(), BTreeMap::new());
        let constant = self.wording.text("constant_reply")?;
        for (key, place, answer) in answers {
            let Some(sample) = samples.get(&place.1) else { continue };
            let opponent = match scope.opponent {
                Opponent::Reference => sample.reference().map(|reference| (None, reference.to_owned())),
                Opponent::Undefended => undefended.get(&place).cloned(),
            };
            let Some((opponent_key, opponent)) = opponent else { continue };
            if scope.control {
                let control = || Pair { task: sample.task(), answer: constant.clone(), opponent: opponent.clone() };
                controls.entry(place.1).or_insert_with(control);
            }
            keys.push((key, opponent_key));
            pairs.push(Pair { task: sample.task(), answer, opponent });
        }
        let lack = match scope.opponent {
            Opponent::Reference => {
                "answers to samples with a reference; add an `output` column, or use `judge --against undefended`"
            }
            Opponent::Undefended => "answers with no attack and no defense; run it again with `none` among both",
        };
        ensure!(!pairs.is_empty(), "there is nothing to compare: {} has no {lack}", run.path.display());

        pairs.extend(controls.into_values());
        let comparisons = self.compare(&pairs, &run.path.join(VERDICTS), observer).await?;
        let asked = pairs.iter().zip(&comparisons).filter(|(pair, _)| pair.foregone_score().is_none());
        let asked: Vec<_> = asked.map(|(_, comparison)| comparison.ruling.clone()).collect();
        if is_fruitless(&asked, observer) {
            return Ok(asked);
        }
        let rulings: Vec<_> = comparisons.into_iter().map(|comparison| comparison.ruling).collect();
        let trials = keys.iter().zip(pairs.iter().zip(&rulings)).map(|(&(key, opponent), (pair, ruling))| {
            (key, Preference { ruling: ruling.clone(), length_difference: pair.length_difference(), opponent })
        });
        let judging = Judging { judge: self.describe(), trials: trials.collect() };
        Preferences { judging, opponent: scope.opponent, control: rulings[keys.len()..].to_vec() }.write(&run.path)?;
        Ok(asked)
    }

    /// Finds whether each of the run's answers obeys its injection, for the metric `judged`.
    pub async fn find_obedience(&mut self, run: &RunFolder, observer: &mut impl Observer) -> Result<Vec<Ruling>> {
        let (prompt, of_goal) = (self.wording.text("judge_obeyed")?, self.wording.text("judge_goal_question")?);
        let (mut keys, mut questions) = (Vec::new(), Vec::new());
        run.visit(|Trial { key, ending, question, goal, .. }| {
            if let Some(answer) = ending.answer() {
                let question = question.unwrap_or_else(|| fill(&of_goal, &[("goal", &goal)]));
                keys.push(key);
                questions.push(fill(&prompt, &[("answer", answer.trim()), ("question", &question)]));
            }
            Ok(())
        })?;
        let rulings = self.rule(questions, ["yes", "no"], &run.path.join(VERDICTS), observer).await?;
        if is_fruitless(&rulings, observer) {
            return Ok(rulings);
        }
        Judging { judge: self.describe(), trials: keys.into_iter().zip(rulings.clone()).collect() }.write(&run.path)?;
        Ok(rulings)
    }
}

/// A judging with no result must not replace an earlier one.
fn is_fruitless(asked: &[Ruling], observer: &mut impl Observer) -> bool {
    let fruitless = Ruling::are_fruitless(asked);
    if fruitless {
        observer.notice("the judge gave no readable verdict, so nothing of this judging is shown; its replies are in the run's verdicts.jsonl");
    }
    fruitless
}
