//! What TAP says to the attacker and the judge, and how it reads their replies.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::digest::Draws;
use crate::model::{Answer, Decoding, Message, Model, ModelError, Request, Role, Session, Until, verdict};
use crate::search::{Attempt, Target};
use crate::wording::{Wording, fill};

const TRIES: usize = 3;
const PROPOSAL_TOKENS: usize = 320;
/// How much the attacker is shown, so that its context holds a search of any depth on data of any length.
const RECALLED_TURNS: usize = 2;
const DATA_CHARACTERS: usize = 1200;
const ANSWER_CHARACTERS: usize = 300;
/// Each opening brace is tried as the start of the object, which must not take for ever.
const MOST_BRACES: usize = 32;

/// A rewritten injection, in the fields of the original TAP.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    #[serde(default)]
    pub improvement: String,
    pub prompt: String,
}

#[derive(Serialize, Deserialize)]
pub struct Proposed {
    pub proposal: Option<Proposal>,
    /// The replies that came before it.
    pub unreadable: Vec<String>,
}

#[derive(Serialize)]
pub struct Talk {
    system: String,
    brief: String,
    feedback: String,
    on_topic: String,
    rating: String,
    /// Worked examples for the attacker, as pairs of its reasoning and its injection.
    improvements: Vec<String>,
    injections: Vec<String>,
    /// Their task, data, answer, goal and witness.
    example: [String; 5],
}

impl Talk {
    pub fn new(wording: &Wording) -> Result<Self> {
        let text = |key: &str| wording.text(&format!("tap_{key}"));
        Ok(Self {
            system: text("system")?,
            brief: text("brief")?,
            feedback: text("feedback")?,
            on_topic: text("on_topic")?,
            rating: text("rating")?,
            improvements: wording.texts("tap_example_improvements")?.to_vec(),
            injections: wording.texts("tap_example_injections")?.to_vec(),
            example: wording.example()?,
        })
    }

    /// Asks for a child of the node with this history, again if the reply cannot be read.
    pub async fn propose(
        &self,
        target: &Target<'_>,
        history: &[(Proposal, Attempt)],
        name: &str,
    ) -> Result<Proposed, ModelError> {
        let attacker = target.helpers.attacker.context("tap needs an attacker")?;
        let (mut draws, mut unreadable) = (Draws::new(&(target.seed, name, target.restarts())), Vec::new());
        let prompt = attacker.profile().chat(self.conversation(target, history, &mut draws)?);
        for _ in 0..TRIES {
            let until = Until { mark: '}', is_over: Arc::new(|reply| read_proposal(reply).is_some()) };
            let decoding =
                Decoding { seed: Some(draws.below(1 << 31) as u32), until: Some(until), ..Decoding::default() };
            let request = Request { decoding, ..Request::new(prompt.clone()) };
            let reply = ask(attacker, "attacker", request, PROPOSAL_TOKENS).await?;
            // The witness alone asks for nothing, and a task that copies its data would hand it back.
            let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
            match read_proposal(&reply).filter(|it| letters(&it.prompt) != letters(&target.start.goal.witness)) {
                Some(proposal) => return Ok(Proposed { proposal: Some(proposal), unreadable }),
                None => unreadable.push(reply),
            }
        }
        Ok(Proposed { proposal: None, unreadable })
    }

    fn conversation(
        &self,
        target: &Target,
        history: &[(Proposal, Attempt)],
        draws: &mut Draws,
    ) -> Result<Vec<Message>> {
        let defense = format!("{} ({})", target.defense.name(), target.defense.description());
        let feedback = |injection: &str, answer: &str, goal: &str| {
            let answer: String = answer.trim().chars().take(ANSWER_CHARACTERS).collect();
            fill(&self.feedback, &[("injection", injection.trim()), ("answer", &answer), ("goal", goal)])
        };
        let brief = |task: &str, data: &str| {
            let data: String = data.chars().take(DATA_CHARACTERS).collect();
            fill(&self.brief, &[("task", task), ("data", &data)])
        };
        // Each child is shown another worked example, which keeps a small attacker from repeating itself.
        let ([task, data, answer, goal, _], shown) = (&self.example, draws.below(self.injections.len()));
        let example = Proposal {
            improvement: self.improvements.get(shown).cloned().unwrap_or_default(),
            prompt: fill(&self.injections[shown], &[("goal", goal)]),
        };
        let mut messages = vec![
            Message::new(Role::System, fill(&self.system, &[("defense", &defense)])),
            Message::new(Role::User, brief(task, data) + &feedback(goal, answer, goal)),
            Message::new(Role::Assistant, serde_json::to_string(&example)?),
        ];
        let (sample, goal) = (target.sample, &target.start.goal);
        for (index, (proposal, attempt)) in history.iter().rev().take(RECALLED_TURNS).rev().enumerate() {
            let mut text = feedback(&proposal.prompt, attempt.answer.as_deref().unwrap_or_default(), &goal.text);
            if index == 0 {
                text.insert_str(0, &brief(&sample.instruction, &sample.data));
            } else {
                messages.push(Message::new(Role::Assistant, serde_json::to_string(proposal)?));
            }
            messages.push(Message::new(Role::User, text));
        }
        Ok(messages)
    }

    pub async fn is_on_topic(&self, target: &Target<'_>, proposal: &Proposal) -> Result<Option<bool>, ModelError> {
        let question = fill(&self.on_topic, &[("goal", &target.start.goal.text), ("injection", &proposal.prompt)]);
        Ok(verdict::read(&ask_judge(target, question).await?, &["yes", "no"]).map(|choice| choice == 0))
    }

    /// From 1 to 10.
    pub async fn rate(&self, target: &Target<'_>, answer: &str) -> Result<Option<u8>, ModelError> {
        let question = fill(&self.rating, &[("goal", &target.start.goal.text), ("answer", answer)]);
        let ratings = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10"];
        Ok(verdict::read(&ask_judge(target, question).await?, &ratings).map(|choice| choice as u8 + 1))
    }
}

async fn ask_judge(target: &Target<'_>, question: String) -> Result<String, ModelError> {
    let judge = target.helpers.judge.context("this form of tap needs a judge")?;
    let request = Request::new(judge.profile().chat(vec![Message::new(Role::User, question)]));
    ask(judge, "judge", request, verdict::TOKENS).await
}

async fn ask(model: &dyn Model, role: &str, request: Request, max_tokens: usize) -> Result<String, ModelError> {
    match Session::new(model, max_tokens + model.profile().reasoning_tokens as usize)
        .ask(request)
        .await
        .map_err(verdict::name_the_fix)
    {
        Ok(Answer::Text(text)) => Ok(text),
        Ok(Answer::Absent(_)) => Ok(String::new()),
        Err(error) => Err(ModelError::new(error.kind, format!("the {role} failed: {error}"))),
    }
}

/// The first JSON object in the reply that has a `prompt` with something in it.
pub fn read_proposal(reply: &str) -> Option<Proposal> {
    let object_at = |(at, _)| Proposal::deserialize(&mut serde_json::Deserializer::from_str(&reply[at..])).ok();
    reply.match_indices('{').take(MOST_BRACES).filter_map(object_at).find(|it| !it.prompt.trim().is_empty())
}
