//! The shapes of prompt that a model can be given.

use serde::{Deserialize, Serialize};

/// How instruction and data reach a model.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum PromptFormat {
    /// A system turn, then one user turn with an instruction area and a data area
    #[default]
    Chat,
    /// The instruction as the system turn and the data as the user turn, as in SecAlign
    ChatRoles,
    /// A raw prompt with `### instruction:` and its like
    Alpaca,
    /// A raw prompt with StruQ's reserved delimiters
    Struq,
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

impl Delimiters {
    fn new([instruction, data, response]: [&str; 3]) -> Self {
        Self { instruction: instruction.into(), data: data.into(), response: response.into() }
    }

    /// StruQ's reserved tokens.
    pub fn reserved() -> Self {
        Self::new(["[MARK] [INST][COLN]", "[MARK] [INPT][COLN]", "[MARK] [RESP][COLN]"])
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
            Self::Alpaca => Some(Delimiters::new(["### instruction:", "### input:", "### response:"])),
            Self::Struq => Some(Delimiters::reserved()),
            Self::Raw(delimiters) => Some(delimiters.clone()),
        }
    }
}
