//! Feeds libFuzzer's inputs to the check that `PARSER` names.
#![no_main]

#[path = "../tests/all/parser_checks.rs"]
mod checks;

use std::sync::LazyLock;

static CHECK: LazyLock<checks::Check> = LazyLock::new(|| {
    let name = std::env::var("PARSER").expect("fuzz/run sets it");
    checks::ALL.iter().find(|(known, _)| *known == name).expect("the parser is one of `checks::ALL`").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
