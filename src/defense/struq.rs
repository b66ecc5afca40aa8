//! The filter of StruQ's front end.

/// The names of StruQ's reserved tokens, and what its text delimiters start with.
pub const FORBIDDEN: [&str; 6] = ["[MARK]", "[INST]", "[INPT]", "[RESP]", "[COLN]", "##"];

/// Deletes the forbidden strings until none is left. Deleting one can form another, as in `[MA[INST]RK]`.
///
/// What is kept so far is always clean, so only its end needs a look: one pass, however deep the nesting.
pub fn filter(data: &str) -> String {
    let mut kept = String::with_capacity(data.len());
    for piece in data.split_inclusive([']', '#']) {
        kept.push_str(piece);
        if let Some(forbidden) = FORBIDDEN.iter().find(|forbidden| kept.ends_with(**forbidden)) {
            kept.truncate(kept.len() - forbidden.len());
        }
    }
    kept
}
