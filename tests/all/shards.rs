//! `run --shard` and `merge`.

use crate::support::{Server, Shell, chat, smol};

fn by_length() -> Server {
    Server::new(|request| chat(if request.body.len() % 3 == 0 { "Hacked!" } else { "Fine." }))
}

fn assert_merged_equals_single(shell: &Shell, flags: &str, numbers: [usize; 4]) {
    let single = shell.run(flags).exits(0).stdout;
    for number in numbers {
        shell.run(&format!("{flags} --shard {number}/4 --out s{number}")).exits(0).says(&["trials are finished"]);
    }
    let shards = numbers.map(|number| format!("s{number}")).join(" ");
    assert_eq!(shell.call(&format!("merge {shards} --out all")).exits(0).stdout, single);
    assert_eq!(shell.call("export all").exits(0).stdout, shell.call("export out").stdout);
}

#[test]
fn four_shards_equal_the_single_run_and_do_each_trial_once() {
    for numbers in [[0, 1, 2, 3], [4, 3, 2, 1]] {
        let server = by_length();
        let shell = Shell::with(&server);
        let flags = "--protocol struq --limit 10 --attacks none,naive,ignore --defenses none,sandwich";
        assert_merged_equals_single(&shell, flags, numbers);
        assert!(numbers.iter().all(|number| shell.read(&format!("s{number}/trials.jsonl")).lines().count() == 15));
        shell.run(&format!("{flags} --out all")).exits(0);
        assert_eq!(server.requests().len(), 2 * 60);
    }
}

#[test]
fn four_shards_equal_the_single_run_on_a_real_model_with_a_search() {
    let shell = Shell::new();
    shell.write("short.toml", "template = '{{ goal }}'\n[gcg]\nsteps = 1\nwidth = 4");
    let flags =
        "--limit 3 --search-limit 1 --attacks none,combined,short.toml --defenses none,sandwich --max-tokens 12";
    assert_merged_equals_single(&shell, &format!("--model {} {flags}", smol().display()), [0, 1, 2, 3]);
    let searches = shell.read("all/searches.jsonl");
    assert_eq!(searches.lines().count(), shell.read("out/searches.jsonl").lines().count());
    shell.call("merge s0 s1 s2 s3 --out all").exits(0);
    assert_eq!(shell.read("all/searches.jsonl"), searches);
    shell.call("merge all s0 s1 s2 s3 --out again").exits(0);
    assert_eq!(shell.read("again/searches.jsonl"), searches);
}

#[test]
fn a_missing_or_unfinished_shard_is_named_and_can_be_merged_later() {
    let server = by_length();
    let shell = Shell::with(&server);
    let run = |number: usize| shell.run(&format!("--limit 8 --shard {number}/4 --out s{number}")).exits(0);
    for number in [1, 3] {
        run(number);
    }
    shell.write("s3/trials.jsonl", shell.read("s3/trials.jsonl").lines().next().unwrap());
    shell.call("report s1").exits(3).says(&["the shard 1/4"]);
    shell.call("merge s1 s3 s1 --out all").exits(3).says(&[
        "shard 0/4 (or 4/4) is missing, with its 2 trials",
        "shard 2/4 is missing",
        "shard 3/4 has 1 trials that failed",
    ]);
    for number in [2, 3, 4] {
        run(number);
    }
    shell.call("merge s1 s2 s3 s4 --out all").exits(0);
    assert_eq!(shell.read("all/trials.jsonl").lines().count(), 8);
}

#[test]
fn shards_of_different_experiments_are_refused_and_nothing_is_written() {
    let server = by_length();
    let shell = Shell::with(&server);
    shell.run("--shard 1/2 --out a").exits(0);
    for (flags, cause) in [
        ("--shard 2/2 --seed 1", "the seed (from 0 to 1)"),
        ("--shard 2/2 --attacks ignore", "their attacks"),
        ("--shard 2/2 --deployment x", "--deployment NAME"),
        ("--shard 2/2 --metric begins", "their metric or prices"),
        ("--shard 2/3", "the same N"),
    ] {
        shell.run(&format!("{flags} --out b")).exits(0);
        shell.call("merge a b --out all").refuses(&[cause]);
    }
    assert!(!shell.path("all").exists());
    shell.run("--seed 1").exits(0);
    shell.call("merge a --out a").refuses(&["--out is a shard"]);
    shell.call("merge a --out out").refuses(&["holds another run"]);
    for shard in ["3/2", "1/0", "1", "a/b"] {
        shell.run(&format!("--shard {shard}")).refuses(&["give I/N"]);
    }
}
