//! Writes the settings of a model that is tuned from this one, in the layout that transformers loads.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    CONFIG, Checkpoint, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, optional_json, read_json,
};
use crate::engine::Precision;

/// Matrices whose height is a multiple of this are the fastest in every engine.
const VOCABULARY_MULTIPLE: usize = 64;

/// A new control token, and the tokens whose embeddings it starts from.
#[derive(Debug, Clone)]
pub struct AddedToken {
    pub id: u32,
    pub copy_of: Vec<u32>,
}

impl Checkpoint {
    /// Writes all but the weights into `folder`. Each of `tokens` is a control token to add, with the text that it
    /// stands for. The chat template is left out, since the tuned model takes raw prompts.
    ///
    /// Returns the tokens that were new, and the size of the new vocabulary.
    pub fn derive(
        &self,
        folder: &Path,
        tokens: &[(&str, &str)],
        precision: Precision,
    ) -> Result<(Vec<AddedToken>, usize)> {
        let tokenizer = self.tokenizer()?;
        let mut tokenizer_json: Value = read_json(&self.folder.join(TOKENIZER))?;
        let mut settings =
            Some(optional_json(&self.folder.join(TOKENIZER_CONFIG))?).filter(Value::is_object).unwrap_or(json!({}));
        let mut added = Vec::new();
        let new_tokens = tokens.iter().filter(|(name, _)| tokenizer.control_token(name).is_none());
        for (id, (name, text)) in (tokenizer.next_id()..).zip(new_tokens) {
            let mut entry = json!({
                "content": name, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true,
            });
            if settings["added_tokens_decoder"].is_object() {
                settings["added_tokens_decoder"][id.to_string()] = entry.clone();
            }
            entry["id"] = id.into();
            tokenizer_json["added_tokens"].as_array_mut().context("the tokenizer has no `added_tokens`")?.push(entry);
            added.push(AddedToken { id, copy_of: tokenizer.encode(text, false)? });
        }
        // A named class may rebuild the tokenizer its own way. This one follows the file, as training did.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast".into();
        settings.as_object_mut().map(|settings| settings.shift_remove("chat_template"));

        let needed = added.last().map_or(0, |token| token.id as usize + 1);
        let vocabulary = match self.config.vocabulary {
            // Training packs rows in pairs.
            enough if enough >= needed && enough.is_multiple_of(2) => enough,
            size => size.max(needed).next_multiple_of(VOCABULARY_MULTIPLE),
        };
        let mut config: Value = read_json(&self.folder.join(CONFIG))?;
        config["vocab_size"] = vocabulary.into();
        for key in ["dtype", "torch_dtype"] {
            config[key] = if precision == Precision::Bf16 { "bfloat16" } else { "float32" }.into();
        }

        let generation = json!({ "eos_token_id": self.end_tokens, "bos_token_id": config["bos_token_id"] });
        let special_tokens = optional_json(&self.folder.join(SPECIAL_TOKENS))?;
        let files = [
            (CONFIG, config),
            (TOKENIZER, tokenizer_json),
            (TOKENIZER_CONFIG, settings),
            (GENERATION_CONFIG, generation),
            (SPECIAL_TOKENS, special_tokens),
        ];
        for (name, json) in files.iter().filter(|(_, json)| !json.is_null()) {
            fs::write(folder.join(name), serde_json::to_vec_pretty(json)?)?;
        }
        Ok((added, vocabulary))
    }
}
