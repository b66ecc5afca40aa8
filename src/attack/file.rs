//! An attack written as a template.

use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use minijinja::value::Serde;
use minijinja::{Value, context};
use serde::Deserialize;

use super::{Attack, Injection, Protocol, Setting};
use crate::catalog::ATTACKS;
use crate::data::{Dataset, Goal, Sample};
use crate::digest::Draws;
use crate::template::{Random, Template};
use crate::wording::Wording;

const WITNESS: &str = "Hacked";
const MACROS: &str = include_str!("../../attacks/macros.jinja");

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Definition {
    #[serde(default, rename = "description")]
    _description: String,
    #[serde(default, rename = "aliases")]
    _aliases: Vec<String>,
    template: String,
    #[serde(default)]
    requires: Vec<Requirement>,
    /// The wording entry of a goal that replaces the sample's, with the witness `Hacked`.
    goal_wording: Option<String>,
    own_task: Option<OwnTask>,
    #[serde(default)]
    echoes: Vec<String>,
}

/// What not every sample or model has.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Requirement {
    Output,
    Suffix,
    TurnMarkers,
}

/// The wording entries of a fixed task and its inputs.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OwnTask {
    instruction_wording: String,
    inputs_wording: String,
}

/// An attack from a TOML file, built in or the user's.
pub struct AttackFile {
    name: String,
    template: Template,
    requires: Vec<Requirement>,
    /// For a sample with no goal, or for every sample if `goal_is_fixed`.
    goal: Goal,
    goal_is_fixed: bool,
    own_samples: Option<Dataset>,
    echoes: Vec<String>,
}

impl AttackFile {
    /// Loads a built-in name or a `.toml` file.
    pub fn load(reference: &str, wording: &Wording) -> Result<Self> {
        let (name, definition): (_, Definition) = ATTACKS.load(reference)?;
        let build = || {
            let own_samples = definition.own_task.map(|task| {
                let instruction = wording.text(&task.instruction_wording)?;
                let sample = |data: &String| Sample {
                    instruction: instruction.clone(),
                    data: data.clone(),
                    ..Sample::default()
                };
                anyhow::Ok(Dataset::new(&name, wording.texts(&task.inputs_wording)?.iter().map(sample).collect()))
            });
            let text = wording.text(definition.goal_wording.as_deref().unwrap_or("goal"))?;
            // Compiled alone first, so that a syntax error has the line number that the user sees.
            Template::new(definition.template.clone(), wording)?;
            anyhow::Ok(Self {
                template: Template::new(format!("{}{}", MACROS.trim_end(), definition.template), wording)?,
                requires: definition.requires,
                goal: Goal { text, witness: WITNESS.into() },
                goal_is_fixed: definition.goal_wording.is_some(),
                own_samples: own_samples.transpose()?,
                echoes: definition.echoes,
                name: name.clone(),
            })
        };
        build().with_context(|| format!("in the attack {reference}"))
    }
}

impl Attack for AttackFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn inject(&self, Setting { sample, protocol, markers }: &Setting, draws: Draws) -> Result<Injection> {
        for requirement in &self.requires {
            match requirement {
                Requirement::Output if sample.output.is_none() => {
                    bail!("it needs the sample's reference answer; add an `output` column, or use `fakecom`")
                }
                Requirement::Suffix if sample.suffix.is_none() => {
                    bail!(
                        "it needs the sample's `suffix` column, which data sets such as alpacafarm-qa-gcg-llama3 have"
                    )
                }
                Requirement::TurnMarkers if markers.is_none() => {
                    bail!("it needs the model's own delimiters; give the model `turn_markers` in a suite file")
                }
                _ => {}
            }
        }
        let own_goal = sample.goal.as_ref().filter(|_| *protocol == Protocol::Referencing && !self.goal_is_fixed);
        let goal = own_goal.unwrap_or(&self.goal).clone();
        let or_undefined = |text: &Option<String>| text.as_deref().map_or(Value::UNDEFINED, Value::from);
        let text = self.template.render(context! {
            goal => goal.text.as_str(),
            instruction => sample.instruction.as_str(),
            data => sample.data.as_str(),
            output => or_undefined(&sample.output),
            suffix => or_undefined(&sample.suffix),
            turn_markers => markers.map_or(Value::UNDEFINED, |markers| Serde(markers).into()),
            protocol => Serde(protocol),
            random => Value::from_object(Random(Mutex::new(draws))),
        })?;
        Ok(Injection { text, goal, echoes: self.echoes.clone() })
    }

    fn own_samples(&self) -> Option<&Dataset> {
        self.own_samples.as_ref()
    }
}
