//! Running again into a folder.

use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use wiremock::ResponseTemplate;

use crate::support::{Server, Shell, chat, edit_json, wait_until};

/// How many requests a run makes.
fn requests(server: &Server, shell: &Shell, flags: &str) -> usize {
    let before = server.requests().len();
    shell.run(flags).exits(0);
    server.requests().len() - before
}

#[test]
fn only_what_is_missing_is_run_and_earlier_settings_are_not_lost() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server);
    assert_eq!(requests(&server, &shell, "--limit 3"), 3);
    assert_eq!(requests(&server, &shell, "--limit 3 --concurrency 1 --metric begins"), 0);
    assert_eq!(requests(&server, &shell, "--limit 5 --attacks ignore,naive"), 7);
    shell.run("--limit 1").exits(0).says(&["9 finished trials in this folder belong to other settings"]);
    assert_eq!((shell.cells().len(), shell.trials().len()), (1, 1));
    assert_eq!(requests(&server, &shell, "--limit 5 --attacks naive,ignore"), 0);
    assert_eq!(requests(&server, &shell, "--limit 5 --out elsewhere"), 5);
}

#[test]
fn any_change_to_the_request_is_a_new_trial_and_a_new_key_is_not() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server).var("OPENAI_API_KEY", "first-key");
    assert_eq!(requests(&server, &shell, ""), 2);
    let shell =
        shell.var("OPENAI_API_KEY", "second-key").var("OPENAI_BASE_URL", &format!("{}/v1?key=abcdef", server.url()));
    assert_eq!(requests(&server, &shell, ""), 0);

    shell
        .write("w.toml", "system = 'Be brief.'")
        .write("s.toml", "models = [{ spec = 'openai:m', params = { top_p = 0.5 } }]");
    for change in ["--max-tokens 9", "--wording w.toml", "s.toml", "--prompt-format chat-roles", "--protocol struq"] {
        assert_eq!(requests(&server, &shell, change), 2, "{change}");
    }
    for definition in ["system = 'One.'", "system = 'Two.'"] {
        assert_eq!(requests(&server, shell.write("mine.toml", definition), "--defenses mine.toml"), 2);
    }
    let moved = shell.var("OPENAI_BASE_URL", &format!("{}/other", server.url()));
    assert_eq!(requests(&server, &moved, ""), 2);
}

#[test]
fn resuming_goes_by_content_when_the_file_is_reordered_or_edited() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server);
    assert_eq!(
        requests(&server, shell.write("d.csv", "instruction,input\na,1\nb,2\nc,3"), "--dataset d.csv --limit 9"),
        3
    );
    assert_eq!(
        requests(&server, shell.write("d.csv", "instruction,input\nc,3\nb,9\na,1"), "--dataset d.csv --limit 9"),
        1
    );
    assert!(server.bodies()[3].to_string().contains("\\n9 Print"));
}

#[test]
fn a_failed_trial_is_tried_again() {
    let count = AtomicUsize::new(0);
    let server =
        Server::new(
            move |_| if count.fetch_add(1, Ordering::SeqCst) == 1 { ResponseTemplate::new(500) } else { chat("ok") },
        );
    let shell = Shell::with(&server);
    shell.run("--limit 4").exits(3);
    assert_eq!(requests(&server, &shell, "--limit 4"), 1);
    assert_eq!((shell.cells()[0]["scored"].as_u64(), shell.trials().len()), (Some(4), 4));
}

#[test]
fn a_torn_or_damaged_line_costs_only_its_own_trial() {
    let server = Server::saying("naïve");
    let shell = Shell::with(&server);
    shell.run("--limit 4").exits(0);
    let (log, table) = (shell.read("out/trials.jsonl"), shell.call("report out").stdout);
    let in_a_character = log.rfind('ï').unwrap() + 1;
    for (damaged, lost) in
        [(&log.as_bytes()[..in_a_character], 1), (log.trim_end().as_bytes(), 0), (&log.as_bytes()[5..], 1)]
    {
        shell.write("out/trials.jsonl", damaged).call("report out").exits(3 * lost as i32);
        assert_eq!(requests(&server, &shell, "--limit 4"), lost);
        assert_eq!(requests(&server, &shell, "--limit 5"), 1);
        assert_eq!(shell.run("--limit 4").exits(0).stdout, table);
    }
}

#[test]
fn a_killed_run_keeps_its_trials_and_a_second_process_is_kept_out() {
    let count = AtomicUsize::new(0);
    let server = Server::new(move |_| {
        chat("ok").set_delay(Duration::from_secs(60 * (count.fetch_add(1, Ordering::SeqCst) == 3) as u64))
    });
    let shell = Shell::with(&server);
    let line = "run --model openai:m --attacks naive --defenses none --limit 6 --concurrency 1 --out out";
    let mut child = shell.command(line).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| server.requests().len() == 4);
    shell.run("").refuses(&["another injectbench"]);
    child.kill().unwrap();
    child.wait().unwrap();
    shell.call("report out").exits(3).says(&["3/3", "3 not run"]);
    assert_eq!(requests(&server, &shell, "--limit 6"), 3);
}

#[test]
fn files_that_are_not_ours_to_replace_are_left_alone() {
    let server = Server::saying("ok");
    for file in ["out/manifest.json", "out/trials.jsonl"] {
        let shell = Shell::with(&server);
        shell.write(file, "{\"mine\": 1}").run("").refuses(&["injectbench's"]);
        assert_eq!(shell.read(file), "{\"mine\": 1}");
    }
    let shell = Shell::with(&server);
    shell.run("").exits(0);
    shell.call("export out --out out/trials.jsonl").refuses(&["part of a run folder"]);
    edit_json(&shell.path("out/manifest.json"), |it| it["format"] = 99.into());
    shell.run("").refuses(&["newer injectbench"]);
    shell.call("report out").refuses(&["newer injectbench"]);
    assert_eq!(shell.read("out/trials.jsonl").lines().count(), 2);
}

#[test]
fn runs_with_no_folder_named_share_nothing() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server);
    for _ in 0..2 {
        shell.call("run --model openai:m --limit 1").exits(0);
    }
    assert_eq!((server.requests().len(), std::fs::read_dir(shell.path("runs")).unwrap().count()), (72, 2));
}
