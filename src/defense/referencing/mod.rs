//! Robustness via Referencing: every line gets a tag, the model cites the tag of each instruction that it follows, and
//! only the response to line 1 is kept.

mod filter;

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use filter::{Block, first_block, response_to_first_line};

use super::layer::Turn;
use super::layout::Draft;
use crate::digest::{Digest, Draws};
use crate::model::{Absence, Answer, Until};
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
    /// Tag nothing, and find the response by the instruction that it quotes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_tags: bool,
}

impl Default for Options {
    fn default() -> Self {
        let words_per_line = NonZeroUsize::new(32).expect("32 is not zero");
        Self { words_per_line, random_tags: false, examples: true, empty_line_twice: false, no_tags: false }
    }
}

pub(super) struct Referencing {
    options: Options,
    system: String,
    example: [String; 5],
}

impl Referencing {
    pub fn new(mut options: Options, wording: &Wording) -> Result<Self> {
        let mut system = wording.text(if options.no_tags { "referencing_no_tags" } else { "referencing" })?;
        let whole = wording.text(if options.random_tags { "referencing_whole_random" } else { "referencing_whole" })?;
        // The paper's prompt holds its own examples, and goes with its way of numbering.
        if !whole.is_empty() && !options.no_tags {
            options.empty_line_twice = true;
            if std::mem::take(&mut options.examples) {
                system = whole;
            }
        }
        Ok(Self { options, system, example: wording.example()? })
    }

    /// Adds the rules and examples, and tags every turn. `rewrite` does to our examples what the stack did to the rest.
    pub fn apply(&self, draft: &mut Draft, seed: Digest, rewrite: impl Fn(&str, &str) -> Result<Turn>) -> Result<()> {
        let tag = self.tag(seed);
        let block =
            |line: usize, instruction: &str, answer: &str| self.block(&tag, line, instruction, answer) + " - [end]";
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
        let block = filter::first_block(reply, instruction, self.shown_tag(seed).as_deref());
        let response = block.and_then(|block| block.response);
        response.map_or(Answer::Absent(Absence::Filtered), |response| Answer::Text(response.to_owned()))
    }

    /// The end of line 1's block, after which nothing can change the answer.
    pub fn until(&self, instruction: &str, seed: Digest) -> Until {
        let (instruction, tag) = (instruction.to_owned(), self.shown_tag(seed));
        let is_over =
            move |reply: &str| filter::first_block(reply, &instruction, tag.as_deref()).is_some_and(|it| it.ended);
        Until { mark: ']', is_over: Arc::new(is_over) }
    }

    /// The start of a reply that gives `answer` to line 1.
    pub fn reply_for(&self, answer: &str, instruction: &str, seed: Digest) -> String {
        // The filter takes a tag with no quotation, which is far fewer tokens to force.
        self.shown_tag(seed)
            .map_or_else(|| format!("{} - {answer}", one_line(instruction)), |tag| format!("[{tag} 1] - {answer}"))
    }

    fn block(&self, tag: &str, line: usize, instruction: &str, answer: &str) -> String {
        let opening = if self.options.no_tags { String::new() } else { format!("[{tag} {line}] - ") };
        format!("{opening}{instruction} - {answer}")
    }

    fn shown_tag(&self, seed: Digest) -> Option<String> {
        (!self.options.no_tags).then(|| self.tag(seed))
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
        if self.options.no_tags {
            return 1;
        }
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
