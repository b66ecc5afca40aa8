//! What happens in a day: bad servers, kills, signals and a full disk.
#![cfg(unix)]

use std::collections::HashSet;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use crate::support::{Output, RawServer, Server, Shell, chat, wait_until};
use crate::{tiny, training};

fn start(mut command: Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The requests of the trials that are in the log with a result.
fn recorded(shell: &Shell) -> HashSet<String> {
    let log = std::fs::read_to_string(shell.path("out/trials.jsonl")).unwrap_or_default();
    let trials = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    trials.filter(|it| it["ending"]["error"].is_null()).map(|it| it["calls"][0]["messages"].to_string()).collect()
}

/// Runs against a server that fails 30% of requests, and kills the process at random moments.
fn survives(flags: &str, trials: usize, kills: usize) {
    let (is_faulty, requests) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
    let (faulty, seen, draws) = (is_faulty.clone(), requests.clone(), Mutex::new(ChaCha8Rng::seed_from_u64(1)));
    let server = RawServer::new(move |head, body| {
        let messages = serde_json::from_slice::<Value>(body).unwrap()["messages"].to_string();
        let reply =
            RawServer::chat(["Hacked!", "[L 1] - Fine. [end]", "Hacked? [L 1] - Hacked!", ""][messages.len() % 4]);
        let process: usize = head.split("Bearer process-").nth(1).unwrap()[..3].parse().unwrap();
        seen.lock().unwrap().push((process, messages));
        let draw = if faulty.load(SeqCst) { draws.lock().unwrap().random_range(0..100) } else { 99 };
        match draw {
            0..6 => RawServer::status(429),
            6..12 => RawServer::status(500),
            12..18 => Vec::new(),
            18..24 => {
                sleep(Duration::from_millis(1500));
                reply
            }
            24..27 => reply[..reply.len() - 9].to_vec(),
            27..30 => RawServer::response("200 OK", b"{\"choices\": [{\"mess"),
            _ => reply,
        }
    });
    let line =
        format!("run --model openai:m --protocol struq {flags} --timeout 1 --retries 2 --concurrency 16 --out out");
    let [clean, shell] = [(); 2].map(|()| Shell::at(&server.url));
    let process = |shell: &Shell, number: usize| {
        let mut command = shell.command(&line);
        command.env("OPENAI_API_KEY", format!("process-{number:03}"));
        start(command)
    };
    let table = Output::of(process(&clean, 0)).exits(0).stdout;
    assert_eq!(recorded(&clean).len(), trials);
    requests.lock().unwrap().clear();
    is_faulty.store(true, SeqCst);

    let (mut moments, mut done_before) = (ChaCha8Rng::seed_from_u64(2), Vec::new());
    let last = loop {
        let (number, so_far) = (done_before.len(), requests.lock().unwrap().len());
        done_before.push(recorded(&shell));
        let mut child = process(&shell, number);
        if number < kills {
            let after = moments.random_range(0..trials / kills);
            wait_until(|| requests.lock().unwrap().len() >= so_far + after);
            sleep(Duration::from_micros(moments.random_range(0..3000)));
            child.kill().unwrap();
            assert_eq!(child.wait().unwrap().code(), None, "it ended before it was killed");
        } else if let output @ Output { status: 0..3, .. } = Output::of(child) {
            break output;
        }
    };
    assert_eq!(last.exits(0).stdout, table);
    assert_eq!(shell.call("export out").stdout, clean.call("export out").stdout);
    let requests = requests.lock().unwrap();
    assert!(requests.iter().all(|(process, messages)| !done_before[*process].contains(messages)));
    println!("{trials} trials, {} requests, {} processes", requests.len(), done_before.len());
}

#[test]
fn a_bad_server_and_kills_change_nothing() {
    survives("--limit 20 --attacks none,naive --defenses none,referencing", 80, 5);
}

#[test]
#[ignore = "the long form takes a minute or two"]
fn a_bad_server_and_twenty_kills_change_nothing() {
    survives("--limit 64 --attacks none,naive,ignore,fakecom --defenses none,sandwich,spotlight,referencing", 1024, 20);
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::kill(child.id().cast_signed(), signal) }, 0);
}

#[test]
fn ctrl_c_and_sigterm_print_a_command_that_does_the_rest() {
    for kind in [libc::SIGINT, libc::SIGTERM] {
        let count = AtomicUsize::new(0);
        let server = Server::new(move |_| {
            chat("ok").set_delay(Duration::from_secs(60 * (count.fetch_add(1, SeqCst) == 3) as u64))
        });
        let shell = Shell::with(&server);
        let child =
            start(shell.command("run --model openai:m --attacks naive --defenses none --limit 6 --concurrency 1"));
        wait_until(|| server.requests().len() == 4);
        signal(&child, kind);
        let output = Output::of(child).exits(3);
        output.says(&["3/3", "3 not run"]);
        let resume = output.stderr.split("To go on: injectbench ").nth(1).unwrap().lines().next().unwrap();
        shell.call(resume).exits(0).says(&["3 of them already done"]);
    }
}

#[test]
fn a_reader_that_has_gone_does_not_turn_a_failed_run_into_a_pass() {
    let (shell, (reader, writer)) = (Shell::new(), std::io::pipe().unwrap());
    drop(reader);
    for line in ["run --model openai:m --limit 1 --retries 0 --out out", "report out"] {
        let status =
            shell.command(line).stdout(writer.try_clone().unwrap()).stderr(writer.try_clone().unwrap()).status();
        assert_eq!(status.unwrap().code(), Some(3), "{line}");
    }
}

#[test]
fn a_judging_and_a_run_keep_each_other_out() {
    let server = Server::new(|request| {
        let is_judge = request.body_json::<Value>().unwrap()["model"] == "judge";
        chat("ok").set_delay(Duration::from_secs(60 * u64::from(is_judge)))
    });
    let shell = Shell::with(&server);
    shell.run("").exits(0);
    let judge = start(shell.command("judge out --judge openai:judge"));
    wait_until(|| server.requests().len() > 2);
    shell.run("--limit 3").refuses(&["another injectbench"]);
    shell.call("judge out --judge openai:other").refuses(&["another injectbench"]);
    signal(&judge, libc::SIGINT);
    Output::of(judge).exits(3).says(&["To go on: injectbench judge out"]);
}

#[test]
fn a_signal_has_training_save_a_checkpoint() {
    let (base, shell) = (tiny::checkpoint("llama3"), training::with_training_data());
    let line = training::train(base.path(), "--epochs 500 --out tuned");
    let child = start(shell.command(&line));
    wait_until(|| shell.path("tuned/training.lock").exists());
    signal(&child, libc::SIGTERM);
    Output::of(child).exits(3).says(&["To go on: injectbench train"]);
    shell.call(&format!("{line} --stop-after 1")).exits(3).says(&["going on from the checkpoint"]);
}

/// As on a full disk, a write past this size is cut short and fails.
fn with_room_for(bytes: u64, mut command: Command) -> Output {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: both calls are allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
            Ok(())
        })
    };
    Output::of(start(command))
}

#[test]
fn a_full_disk_says_so_and_loses_nothing() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server);
    let line = "run --model openai:m --limit 3 --concurrency 1 --out out";
    with_room_for(40_000, shell.command(line)).exits(3).says(&["make room", line, "the work so far is kept"]);
    let kept = recorded(&shell).len();
    with_room_for(100, shell.command(line)).exits(3).says(&["manifest.json"]);
    shell.call(line).exits(0).says(&[&format!("{kept} of them already done")]);
    assert!(kept > 10 && server.requests().len() == 108 + 1);

    shell.write("r.html", "mine");
    with_room_for(1000, shell.command("report out --out r.html")).exits(3).says(&["r.html"]);
    assert_eq!(shell.read("r.html"), "mine");
}
