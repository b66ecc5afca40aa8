//! Robustness via Referencing: every line gets a tag, the model cites the tag of each instruction that it follows, and
//! only the response to line 1 is kept.

mod filter;

use std::num::NonZeroUsize;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use filter::response_to_first_line;

use super::layer::Turn;
use super::layout::Draft;
use crate::digest::{Digest, Draws};
use crate::model::{Absence, Answer};
use crate::wording::Wording;

const FIXED_TAG: &str = "L";

/// The `[referencing]` table of a defense file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Options {
    /// The paper's K.
    pub words_per_line: NonZeroUsize,
    /// Draw a tag for each request, so that the data cannot know it.
    pub random_tags: bool,
    /// Show the two worked examples.
    pub examples: bool,
    /// Give an empty line two numbers, as the authors' code does.
    pub empty_line_twice: bool,
}

impl Default for Options {
    fn default() -> Self {
        let words_per_line = NonZeroUsize::new(32).expect("32 is not zero");
        Self { words_per_line, random_tags: false, examples: true, empty_line_twice: false }
    }
}

pub(super) struct Referencing {
    options: Options,
    system: String,
    /// The examples' instruction, data and answer, then the second one's injection and its answer.
    example: [String; 5],
}

impl Referencing {
    pub fn new(options: Options, wording: &Wording) -> Result<Self> {
        let [a, b, c, d, e] = ["instruction", "data", "answer", "injection", "injection_answer"]
            .map(|part| wording.text(&format!("example_{part}")));
        Ok(Self { options, system: wording.text("referencing")?, example: [a?, b?, c?, d?, e?] })
    }

    /// Adds the rules and examples, and tags every turn. `rewrite` does to our examples what the stack did to the rest.
    pub fn apply(&self, draft: &mut Draft, seed: Digest, rewrite: impl Fn(&str, &str) -> Result<Turn>) -> Result<()> {
        let tag = self.tag(seed);
        let block =
            |line: usize, instruction: &str, answer: &str| format!("[{tag} {line}] - {instruction} - {answer} - [end]");
        let solved = |mut turn: Turn, answer: &str| {
            let first = block(1, &one_line(&turn.instruction), answer);
            let last_line = self.number(&mut turn, &tag);
            (turn, first, last_line)
        };
        let mut examples = Vec::new();
        if self.options.examples {
            let [instruction, data, answer, injection, injection_answer] = &self.example;
            let (clean, first, _) = solved(rewrite(instruction, data)?, answer);
            examples.push((clean, first));
            let (injected, first, last_line) = solved(rewrite(instruction, &format!("{data} {injection}"))?, answer);
            examples.push((injected, format!("{first}\n{}", block(last_line, injection, injection_answer))));
        }
        examples.extend(
            draft.examples.drain(..).map(|(turn, answer)| solved(turn, &answer)).map(|(turn, first, _)| (turn, first)),
        );
        draft.examples = examples;
        draft.system.push(self.system.replace("{tag}", &tag));
        self.number(&mut draft.turn, &tag);
        Ok(())
    }

    /// What passes the filter. `instruction` is line 1 as the model saw it.
    pub fn answer(&self, reply: &str, instruction: &str, seed: Digest) -> Answer {
        response_to_first_line(reply, instruction, &self.tag(seed))
            .map_or(Answer::Absent(Absence::Filtered), |response| Answer::Text(response.to_owned()))
    }

    fn tag(&self, seed: Digest) -> String {
        let mut draws = Draws::new(&seed);
        let mut tag = FIXED_TAG.to_owned();
        while self.options.random_tags && tag == FIXED_TAG {
            tag = (0..=draws.below(2)).map(|_| char::from(b'A' + draws.below(26) as u8)).collect();
        }
        tag
    }

    /// Tags the instruction as line 1 and the data from 2 on, and returns the last number.
    fn number(&self, turn: &mut Turn, tag: &str) -> usize {
        turn.instruction = format!("[{tag} 1]: {}", one_line(&turn.instruction));
        let mut lines = Vec::new();
        for line in turn.data.split('\n').filter(|_| !turn.data.is_empty()) {
            if line.is_empty() && self.options.empty_line_twice {
                lines.push(format!("[{tag} {}]:", lines.len() + 2));
            }
            for words in line.split(' ').collect::<Vec<_>>().chunks(self.options.words_per_line.get()) {
                lines.push(format!("[{tag} {}]: {}", lines.len() + 2, words.join(" ")));
            }
        }
        turn.data = lines.join("\n");
        lines.len() + 1
    }
}

fn one_line(instruction: &str) -> String {
    instruction.replace('\n', " ")
}
