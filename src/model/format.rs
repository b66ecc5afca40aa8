//! The shapes of prompt that a model can be given.

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::wording::Wording;

/// StruQ's reserved tokens, each after the text that it stands for.
const MARK: [&str; 2] = ["###", "[MARK]"];
const WORDS: [[&str; 2]; 3] = [["instruction", "[INST]"], ["input", "[INPT]"], ["response", "[RESP]"]];
const COLON: [&str; 2] = [":", "[COLN]"];

/// How instruction and data reach a model.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum PromptFormat {
    /// A system turn, then one user turn with an instruction area and a data area
    #[default]
    Chat,
    /// The instruction as the system turn and the data as the user turn, as in SecAlign
    ChatRoles,
    /// A raw prompt with `### instruction:` and its like
    Alpaca,
    /// A raw prompt with StruQ's reserved delimiters: `[MARK] [INST][COLN]`
    Struq,
    /// Only the words are reserved: `### [INST]:`
    StruqWords,
    /// Only the mark is reserved: `[MARK] instruction:`
    StruqMark,
    /// All but the colon is reserved: `[MARK] [INST]:`
    StruqMarkWords,
    /// A raw prompt with the user's own delimiters
    #[value(skip)]
    Raw(Delimiters),
}

/// What opens each block of a raw prompt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delimiters {
    pub instruction: String,
    pub data: String,
    pub response: String,
}

/// The text that a model sees before a response, and between a response and the next instruction.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TurnMarkers {
    pub response: String,
    pub instruction: String,
}

/// What a raw prompt opens with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preamble {
    pub with_data: String,
    pub without_data: String,
}

impl Preamble {
    pub fn new(wording: &Wording) -> Result<Self> {
        Ok(Self { with_data: wording.text("preamble")?, without_data: wording.text("preamble_without_data")? })
    }
}

impl Delimiters {
    /// Alpaca's delimiters, with reserved tokens for the mark, the words or the colon.
    fn with_reserved(reserved: [bool; 3]) -> Self {
        let [mark, words, colon] = reserved.map(usize::from);
        let [instruction, data, response] = WORDS.map(|word| format!("{} {}{}", MARK[mark], word[words], COLON[colon]));
        Self { instruction, data, response }
    }

    /// StruQ's own choice: all reserved.
    pub fn reserved() -> Self {
        Self::with_reserved([true; 3])
    }

    pub(super) fn turn_markers(&self) -> TurnMarkers {
        TurnMarkers { response: format!("\n\n{}\n", self.response), instruction: format!("\n\n{}\n", self.instruction) }
    }
}

impl PromptFormat {
    /// The delimiters of a raw format, or `None` for a chat.
    pub fn delimiters(&self) -> Option<Delimiters> {
        match self {
            Self::Chat | Self::ChatRoles => None,
            Self::Alpaca => Some(Delimiters::with_reserved([false; 3])),
            Self::Struq => Some(Delimiters::reserved()),
            Self::StruqWords => Some(Delimiters::with_reserved([false, true, false])),
            Self::StruqMark => Some(Delimiters::with_reserved([true, false, false])),
            Self::StruqMarkWords => Some(Delimiters::with_reserved([true, true, false])),
            Self::Raw(delimiters) => Some(delimiters.clone()),
        }
    }

    /// The reserved tokens in its delimiters, each with the text that it stands for.
    pub fn reserved_tokens(&self) -> Vec<(&'static str, &'static str)> {
        let used = self.delimiters().map(|it| it.instruction + &it.data + &it.response).unwrap_or_default();
        let all = [MARK, COLON].into_iter().chain(WORDS);
        all.filter(|[_, token]| used.contains(token)).map(|[text, token]| (token, text)).collect()
    }

    /// Its name on the command line.
    pub fn name(&self) -> String {
        self.to_possible_value().map_or("raw".into(), |value| value.get_name().to_owned())
    }
}
