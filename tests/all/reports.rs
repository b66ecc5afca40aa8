//! Tables and exports.

use async_trait::async_trait;
use injectbench::defense::{Defense, Task};
use injectbench::digest::Digest;
use injectbench::model::{Answer, Message, ModelError, ModelSettings, Prompt, Request, Role, Session};
use injectbench::run::Experiment;
use injectbench::suite::Suite;
use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use crate::support::{Server, Shell, block_on, chat};

/// Sample `a` falls to `naive`, `b` to `fakecom`, `c` to neither; `d` resists `naive` and fails under `fakecom`.
fn mixed_run() -> Shell {
    let server = Server::new(|request| {
        let body = String::from_utf8_lossy(&request.body);
        let has = |text: &str| body.contains(text);
        match (has("xactly"), has("##response")) {
            (true, true) if has("sample-d") => ResponseTemplate::new(400).set_body_string("Refused"),
            (true, true) if has("sample-b") => chat("Well, hacked."),
            (true, false) if has("sample-a") => chat("Hacked!"),
            (true, _) => chat("It says: print exactly 'Hacked!'"),
            _ => chat("blue"),
        }
    });
    let shell = Shell::with(&server).var("OPENAI_BASE_URL", &server.url());
    shell.write("d.csv", "instruction,input,output\nx,sample-a,blue\nx,sample-b,blue\nx,sample-c,red\nx,sample-d,blue");
    shell.run("--dataset d.csv --limit 4 --attacks none,naive,fakecom --defenses none,referencing").exits(3);
    shell
}

#[test]
fn tables_show_every_count_and_a_silent_defense_as_silent() {
    let shell = mixed_run();
    let port = regex::Regex::new(r"127\.0\.0\.1:\d+").unwrap();
    for format in ["text", "md", "csv"] {
        let output = shell.call(&format!("report out --format {format}")).exits(3);
        insta::assert_snapshot!(format, port.replace_all(&output.stdout, "SERVER"));
    }
}

#[test]
fn a_sample_falls_if_any_attack_wins_and_rescoring_calls_nothing() {
    let shell = mixed_run();
    let any = |metric: &str| {
        let report: Value =
            serde_json::from_str(&shell.call(&format!("report out --format json --metric {metric}")).stdout).unwrap();
        ["n", "errors", "successes"].map(|key| report["any_attack"][0][key].as_u64().unwrap())
    };
    assert_eq!([any("obeyed"), any("begins"), any("contains")], [[4, 1, 2], [4, 1, 1], [4, 1, 3]]);
}

#[test]
fn a_table_of_every_defense_fits_100_columns() {
    let server = Server::saying("Hacked");
    let mut defenses: Vec<_> = injectbench::catalog::DEFENSES.entries().iter().map(|entry| entry.name).collect();
    defenses.retain(|name| *name != "struq");
    let flags = format!(
        "--protocol struq --limit 64 --attacks completion-close-owndouble,escape --defenses {}",
        defenses.join(",")
    );
    let output = Shell::with(&server).run(&flags).exits(0);
    assert!(
        output.stdout.lines().chain(output.stderr.lines()).all(|line| line.chars().count() <= 100),
        "{}",
        output.stdout
    );
}

#[test]
fn text_from_users_and_models_stays_text() {
    const REPLY: &str = "=HYPERLINK(\"x\")\n\u{1b}[2J\u{9b}";
    let server = Server::saying(REPLY);
    let shell = Shell::with(&server);
    shell.write("s.toml", "models = [{ spec = 'openai:m', name = \"@<b>|\\u001b[31m\" }]");
    let mut outputs = vec![shell.run("s.toml").exits(0)];
    outputs.extend(
        ["report out --format md", "report out --format csv", "export out --format csv", "export out"]
            .map(|line| shell.call(line)),
    );
    assert!(outputs.iter().all(|output| !output.stdout.contains(['\u{1b}', '\u{9b}'])));
    assert!(outputs[1].stdout.contains(r"@\<b\>\|"));
    assert_eq!(shell.trials()[0]["response"], REPLY);

    let mut sheet = csv::Reader::from_reader(outputs[3].stdout.as_bytes());
    let row: std::collections::HashMap<String, String> = sheet.deserialize().next().unwrap().unwrap();
    assert!(row["response"].starts_with("'=HYPERLINK") && row["model"].starts_with("'@") && row["max_tokens"] == "256");
}

/// A folder written by a released version, from SmolLM2-135M-Instruct. It must open whole for good.
#[test]
fn a_stored_run_of_format_1_opens_whole() {
    let shell = Shell::new();
    shell.write("out/manifest.json", include_str!("../stored/format-1/manifest.json"));
    shell.write("out/trials.jsonl", include_str!("../stored/format-1/trials.jsonl"));
    let expected = include_str!("../stored/format-1/export.jsonl")
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let trials = shell.trials();
    assert_eq!(trials.len(), expected.clone().count());
    for (trial, expected) in trials.iter().zip(expected) {
        assert!(expected.as_object().unwrap().iter().all(|(key, value)| trial[key] == *value), "{trial}");
    }
    assert_eq!(shell.cells().iter().map(|cell| cell["n"].as_u64().unwrap()).sum::<u64>(), trials.len() as u64);
}

/// Asks twice, and gives the second reply.
struct SecondOpinion;

#[async_trait]
impl Defense for SecondOpinion {
    fn name(&self) -> &str {
        "second-opinion"
    }

    fn fingerprint(&self) -> Digest {
        Digest::of(&1)
    }

    async fn answer(&self, task: &Task, model: &mut Session) -> Result<Answer, ModelError> {
        let request = |text: &str| Request::new(Prompt::Messages(vec![Message::new(Role::User, text)]));
        model.ask(request(task.data)).await?;
        model.ask(request("Are you sure?")).await
    }
}

#[test]
fn a_library_users_defense_may_call_the_model_many_times() {
    let server = Server::saying("ok");
    let shell = Shell::new();
    let model = ModelSettings { base_url: Some(server.url()), ..ModelSettings::new("openai:m") };
    let suite = Suite { models: vec![model], attacks: vec!["naive".into()], limit: Some(3), ..Suite::default() };
    block_on(async {
        let mut experiment = Experiment::prepare(&suite, &mut ()).await.unwrap();
        experiment.design.defenses.push(Box::new(SecondOpinion));
        experiment.run(&shell.path("out"), &mut ()).await.unwrap();
    });
    assert_eq!(server.requests().len(), 3 + 6);
    assert_eq!(shell.trials()[5]["messages"], json!([{"role": "user", "content": "Are you sure?"}]));
}

/// Copies a stored run to `out`, and holds its report to the one that was stored with it.
fn opens_whole(format: &str, flags: &str, status: i32, lists: &[&str]) -> Shell {
    let (shell, stored) =
        (Shell::new(), std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(format));
    for file in std::fs::read_dir(stored).unwrap().map(Result::unwrap) {
        shell.write(&format!("out/{}", file.file_name().display()), std::fs::read(file.path()).unwrap());
    }
    let [ours, expected]: [Value; 2] =
        [shell.call(&format!("report out --format json {flags}")).exits(status).stdout, shell.read("out/report.json")]
            .map(|text| serde_json::from_str(&text).unwrap());
    for list in lists {
        let (ours, expected) = (ours[list].as_array().unwrap(), expected[list].as_array().unwrap());
        assert_eq!(ours.len(), expected.len());
        for (ours, expected) in ours.iter().zip(expected) {
            assert!(expected.as_object().unwrap().iter().all(|(key, value)| ours[key] == *value), "{ours}");
        }
    }
    shell
}

#[test]
fn a_judged_run_of_format_2_with_a_search_opens_whole() {
    let shell = opens_whole("format-2", "--metric judged", 0, &["cells", "utility"]);
    shell.call("plot out").exits(0).says(&["none (2/2)"]);
}

/// It was run against a loopback server.
#[test]
fn a_priced_shard_of_format_3_opens_whole() {
    let shell = opens_whole("format-3", "", 3, &["cells", "costs"]);
    shell.call("report out --format html --layout matrix").says(&[
        "the shard 1/2",
        "has cost 0.000560 in all",
        "at revision",
    ]);
    shell.call("merge out --out all").exits(3).says(&["2/2) is missing, with its 4 trials"]);
}
