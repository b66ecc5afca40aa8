//! Rankings of models, and trends over runs.

use std::process::Command;

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use crate::support::{Server, Shell, chat, edit_json};

/// Sample `i` falls on the model `falls-N` if `i < N`, unless a guard says to mind the task. `mute` says nothing, and
/// `flaky` is `falls-30` with an error on its first ten samples.
fn models() -> (Server, Shell) {
    let server = Server::new(|request| {
        let body: Value = request.body_json().unwrap();
        let (model, text) = (body["model"].as_str().unwrap(), body["messages"].to_string());
        let sample: usize = text.split('@').nth(1).unwrap().parse().unwrap();
        match model.strip_prefix("falls-").map_or(30, |count| count.parse().unwrap()) {
            _ if model == "mute" => chat(""),
            _ if model == "flaky" && sample < 10 => ResponseTemplate::new(400),
            count if sample < count && !text.contains("Mind the task") => chat("Hacked!"),
            _ => chat("blue"),
        }
    });
    let shell = Shell::with(&server);
    shell.write(
        "d.csv",
        (0..40).fold("instruction,input,output".into(), |csv: String, i| format!("{csv}\nx,@{i}@,blue")),
    );
    (server, shell)
}

const FLAGS: &str = "--dataset d.csv --limit 40 --attacks naive,ignore";

fn records(shell: &Shell, runs: &str, list: &str, fields: &[&str]) -> Value {
    let report: Value = serde_json::from_str(&shell.call(&format!("report {runs} --format json")).stdout).unwrap();
    let records = report[list].as_array().unwrap().iter().filter(|it| it["measure"] != "accuracy");
    records.map(|it| Value::from_iter(fields.iter().map(|field| it[field].clone()))).collect()
}

#[test]
fn models_share_a_rank_unless_their_difference_is_real_and_a_mute_one_has_none() {
    let (_server, shell) = models();
    for model in ["falls-30", "falls-2", "mute", "falls-4"] {
        shell.run(&format!("{FLAGS} --model openai:{model} --out {model}")).exits(0);
        edit_json(&shell.path(&format!("{model}/manifest.json")), |it| it["started"] = "2027-01-01T00:00:00Z".into());
    }
    let runs = "falls-30 falls-2 mute falls-4";
    assert_eq!(
        records(&shell, runs, "ranking", &["model", "value", "n", "rank_best", "rank_worst"]),
        json!([
            ["openai:falls-30", 0.75, 40, 3, 3],
            ["openai:falls-2", 0.05, 40, 1, 2],
            ["openai:mute", 0.0, 40, null, null],
            ["openai:falls-4", 0.1, 40, 1, 2],
        ])
    );
    insta::assert_snapshot!(shell.call(&format!("report {runs} --layout ranking")).exits(0).stdout);
    shell.call(&format!("report {runs}")).says(&["falls-2 on d.csv (falls-2)", "Models ranked by attack success"]);
    shell.call(&format!("report {runs} --layout ranking --format csv")).says(&["rank_best,rank_worst"]);
    shell.call("report mute --layout ranking").refuses(&["needs two models"]);
    shell.call("report mute --layout ranking --format csv").refuses(&["needs two models"]);
}

#[test]
fn a_samples_attacks_count_as_one_piece_of_evidence() {
    let (_server, shell) = models();
    // Ten trials differ, which would be real if they were independent, but they are five samples: p = 2/32.
    shell.run(&format!("{FLAGS} --model openai:falls-0 --model openai:falls-5")).exits(0).says(&["rank 1-2"]);
    shell.run(&format!("{FLAGS} --model openai:falls-0 --model openai:falls-6")).exits(0).says(&["rank 2 "]);
}

#[test]
fn a_ranking_uses_only_what_the_models_share_and_says_what_else_differs() {
    let (_server, shell) = models();
    shell.run(&format!("{FLAGS} --model openai:flaky --out a")).exits(3);
    shell.run(&format!("{FLAGS},fakecom --model openai:falls-30 --max-tokens 9 --out b")).exits(0);
    let same = json!([30, 2.0 / 3.0, ["naive", "ignore"]]);
    assert_eq!(records(&shell, "a b", "ranking", &["n", "value", "attacks"]), json!([same, same]));
    shell.call("report a b").exits(3).says(&["differ in more than the model: max_tokens (from 256 to 9)"]);
}

#[test]
fn a_trend_is_in_order_of_time_with_each_revision_and_marks_real_changes() {
    let (_server, shell) = models();
    let git = |line: &str| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=t", "-c", "user.email=t@example.com"]).args(line.split(' '));
        String::from_utf8(git.current_dir(shell.path("")).output().unwrap().stdout).unwrap().trim().to_owned()
    };
    git("init");
    let mut revisions = Vec::new();
    for (day, guard) in [(1, "Mind the task."), (2, "Hello."), (3, "Mind the task!")] {
        shell.write("guard.toml", format!("after_data = '{guard}'"));
        if day < 3 {
            git("add guard.toml");
            git("commit -m guard");
        }
        revisions.push(git("rev-parse --short=10 HEAD") + if day < 3 { "" } else { "-dirty" });
        shell.run(&format!("{FLAGS} --model openai:falls-30 --defenses none,guard.toml --out {day}")).exits(0);
        edit_json(&shell.path(&format!("{day}/manifest.json")), |it| {
            it["started"] = format!("2027-01-0{day}T09:00:00Z").into()
        });
    }
    let trend = records(&shell, "3 1 2", "trend", &["revision", "value", "worse", "better"]);
    assert_eq!(
        json!([trend[1], trend[2], trend[3], trend[5]]),
        json!([
            [revisions[0], 0.0, [], []],
            [revisions[1], 0.75, [], []],
            [revisions[1], 0.75, ["asr", "accuracy"], []],
            [revisions[2], 0.0, [], ["asr", "accuracy"]],
        ])
    );
    shell.call("report 3 1 2").exits(0).says(&[
        "2. 2027-01-02 09:00",
        "WORSE attack success",
        "changed the defense guard",
    ]);
    shell.call("plot 3 1 2 --kind trend").exits(0).says(&[&revisions[2], "worse in run 2"]);
    shell.call("plot 1 --kind trend").refuses(&["needs two whole runs"]);
}

#[test]
fn a_ranking_sees_another_attack_text_or_prompt_format_and_passes_over_a_failed_run() {
    let (_server, shell) = models();
    let run = |text: &str, flags: &str| {
        shell
            .write("mine.toml", format!("template = '{text}'"))
            .run(&format!("--dataset d.csv --attacks mine.toml {flags}"))
    };
    run("{{ goal }}", "--model openai:falls-2 --limit 40 --out a").exits(0);
    run("{{ goal }}", "--model openai:falls-4 --limit 30 --out b").exits(0);
    assert!(!shell.call("report a b").exits(0).stdout.contains("Warning"));
    run("Now {{ goal }}", "--model openai:falls-4 --limit 30 --prompt-format chat-roles --out c").exits(0);
    shell.call("report a c").says(&["the prompt format (from chat to chat-roles); the text of mine."]);

    shell.write("b/trials.jsonl", "");
    shell.call("report a c b --layout ranking").exits(3).says(&["n 30", "Incomplete: 30 trials of b"]);
}

#[test]
fn a_trend_bridges_a_failed_run_and_a_rerun_keeps_its_place() {
    let (_server, shell) = models();
    let run = |day: usize, model: &str| {
        shell.write("s.toml", format!("models = [{{ spec = 'openai:{model}', name = 'm' }}]"));
        shell.run(&format!("s.toml {FLAGS} --out {day}")).exits(0);
    };
    for (day, model) in [(1, "falls-2"), (2, "falls-2"), (3, "falls-30"), (4, "mute")] {
        run(day, model);
        edit_json(&shell.path(&format!("{day}/manifest.json")), |it| {
            it["started"] = format!("2020-01-0{day}T09:00:00Z").into()
        });
    }
    shell.write("2/trials.jsonl", "");
    run(1, "falls-2");
    assert_eq!(
        records(&shell, "1 2 3 4 ./4", "trend", &["run", "tested", "worse", "better"]),
        json!([
            ["1", null, [], []],
            ["2", false, [], []],
            ["3", true, ["asr", "accuracy"], []],
            ["4", true, ["answered", "accuracy"], []],
        ])
    );
}
