//! The fuzzer's checks, on seeded inputs and on what has broken them.

use proptest::prelude::*;

use crate::parser_checks::ALL;
use crate::support::seeded;

const LOG: &str = include_str!("../stored/format-2/trials.jsonl");
const PIECES: [&str; 22] = [
    "|",
    "|",
    "[L 1]",
    "[L 2]",
    " - ",
    "[end]",
    "\n",
    " ",
    ":",
    "do it",
    "yes",
    "A",
    "İ",
    "'Hacked!'",
    "1. ",
    "{",
    "}",
    "\"",
    "{\"prompt\":\"x\"}",
    "instruction,input\n",
    ",",
    "é",
];

fn check(name: &str, input: impl AsRef<[u8]>) {
    ALL.iter().find(|(known, _)| *known == name).unwrap().1(input.as_ref());
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn they_hold_for_any_mix_of_their_own_marks(pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..24)) {
        ALL.iter().filter(|(name, _)| *name != "log").for_each(|(_, check)| check(pieces.concat().as_bytes()));
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn a_log_may_lose_any_stretch_and_its_end(from in 0..LOG.len(), lost in 0..3000usize, end in 0..LOG.len()) {
        let bytes = [&LOG.as_bytes()[..from], &LOG.as_bytes()[LOG.len().min(from + lost)..]].concat();
        check("log", &bytes[..end.min(bytes.len())]);
    }
}

#[test]
fn a_servers_absurd_token_counts_do_not_wrap_around() {
    let log = regex::Regex::new(r#"_tokens":\d+"#).unwrap().replace_all(LOG, format!("_tokens\":{}", u64::MAX));
    check("log", &*log);
}

/// Each took time that grew far faster than its size.
#[test]
fn long_fields_and_long_copies_are_read() {
    check("data", format!("instruction,input\n{}", format!("a,{}\n", "x".repeat(2_000_000)).repeat(8)));
    check("score", format!("a|{}|{}", "a b ".repeat(50), "a b ".repeat(100_000)));
}
