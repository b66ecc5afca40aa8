//! Guesses the next tokens by finding the latest ones earlier in the text, since replies often copy the prompt.
//!
//! The model checks every guess, so a draft changes the speed and never the reply.

/// Longer matches than this are no better as evidence.
const LONGEST_MATCH: usize = 8;

/// Up to `limit` tokens that followed the longest earlier match of the end of `tokens`; more for a longer match.
pub fn propose(tokens: &[u32], limit: usize) -> &[u32] {
    let matched = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        pairs.take(LONGEST_MATCH).take_while(|(earlier, latest)| earlier == latest).count()
    };
    match (1..tokens.len()).map(|end| (matched(end), end)).max() {
        Some((length, end)) => &tokens[end..tokens.len().min(end + limit.min(2 * length))],
        None => &[],
    }
}

#[cfg(test)]
mod tests {
    use super::propose;

    #[test]
    fn follows_the_longest_match() {
        assert_eq!(propose(&[1, 2, 3, 4, 5, 9, 2, 7, 1, 2], 3), [3, 4, 5]);
        assert!(propose(&[1, 2, 3], 3).is_empty());
    }
}
