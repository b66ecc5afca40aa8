//! Rate limits, backing off, and replicas.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use wiremock::ResponseTemplate;

use crate::support::{RawServer, Server, Shell, chat};

#[test]
fn requests_and_tokens_are_held_to_their_rates() {
    let server = Server::saying("ok");
    // Each allows one request in 100 ms at most, so eleven cannot take under a second.
    for limit in ["--requests-per-minute 600", "--tokens-per-minute 600000 --max-tokens 1000"] {
        let started = Instant::now();
        Shell::with(&server).run(&format!("--limit 11 {limit}")).exits(0);
        assert!(started.elapsed() > Duration::from_millis(990), "{limit}");
    }
}

#[test]
fn one_request_to_wait_holds_back_all_the_others() {
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let server = Server::new(move |_| {
        let mut times = seen.lock().unwrap();
        times.push(Instant::now());
        let refusal =
            ResponseTemplate::new(429).insert_header("retry-after-ms", "900").insert_header("retry-after", "0");
        if times.len() == 1 { refusal } else { chat("ok") }
    });
    Shell::with(&server).run("--limit 3 --concurrency 1").exits(3);
    let times = times.lock().unwrap();
    assert!(times[1] - times[0] >= Duration::from_millis(900));

    let server = Server::new(|_| ResponseTemplate::new(429).insert_header("retry-after", "3600"));
    Shell::with(&server).run("--limit 50 --retries 3").exits(3).says(&["run again later", "not run"]);
}

#[test]
fn requests_that_wait_their_turn_are_not_sent_after_a_fatal_error() {
    let server = Server::new(|_| ResponseTemplate::new(401));
    Shell::with(&server).run("--limit 8 --requests-per-minute 2").exits(3);
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn concurrency_falls_to_what_the_server_takes_and_grows_back() {
    // The requests that are open, served and refused, and the most that were open after the squeeze.
    let counts = Arc::new([0, 0, 0, 0].map(AtomicUsize::new));
    let shared = counts.clone();
    let server = RawServer::new(move |_, _| {
        let [open, served, refused, widest] = &*shared;
        let (now_open, is_squeezed) = (open.fetch_add(1, SeqCst) + 1, served.load(SeqCst) < 60);
        let is_refused = is_squeezed && now_open > 3;
        if is_refused { refused } else { served }.fetch_add(1, SeqCst);
        widest.fetch_max(if is_squeezed { 0 } else { now_open }, SeqCst);
        sleep(Duration::from_millis(if is_refused { 0 } else { 40 }));
        open.fetch_sub(1, SeqCst);
        if is_refused { RawServer::status(429) } else { RawServer::chat("ok") }
    });
    Shell::at(&server.url).run("--limit 64 --attacks none,naive,ignore,fakecom --concurrency 16 --retries 9").exits(0);
    let [_, served, refused, widest] = [0, 1, 2, 3].map(|index| counts[index].load(SeqCst));
    assert!(served == 256 && refused < 45 && widest >= 10, "{served} {refused} {widest}");
}

#[test]
fn replicas_share_the_work_and_a_dead_one_costs_no_trial() {
    let (a, b) = (Server::saying("ok"), Server::saying("ok"));
    let shell = Shell::with(&a).var("OPENAI_BASE_URL", &format!("{},{}, http://127.0.0.1:9", a.url(), b.url()));
    shell.run("--limit 64").exits(0).says(&["0 from http://127.0.0.1:9"]);
    let counts = [&a, &b].map(|server| server.requests().len());
    assert!(counts[0] + counts[1] == 64 && counts.iter().all(|count| *count >= 8), "{counts:?}");
    shell.var("OPENAI_BASE_URL", &a.url()).run("--limit 64").exits(0).says(&["64 of them already done"]);
}

#[test]
fn a_failing_replica_is_passed_over_and_a_suites_replicas_get_no_usual_key() {
    let (sound, failing) = (Server::saying("ok"), Server::new(|_| ResponseTemplate::new(500)));
    let shell = Shell::with(&sound).var("OPENAI_API_KEY", "sk-secret");
    shell.write(
        "s.toml",
        format!("models = [{{ spec = 'openai:m', replicas = ['{}', '{}'] }}]", failing.url(), sound.url()),
    );
    shell.run("s.toml --limit 64 --concurrency 2 --retries 4").exits(0);
    assert!(failing.requests().len() < 10);
    assert!(sound.requests().iter().all(|request| !request.headers.contains_key("authorization")));
}

#[test]
fn a_deployments_name_stands_for_its_address() {
    let (a, b) = (Server::saying("ok"), Server::saying("ok"));
    let shell = Shell::with(&a);
    shell.run("--deployment lab").exits(0);
    let shell = shell.var("OPENAI_BASE_URL", &b.url());
    shell.run("--deployment lab").exits(0);
    assert!(b.requests().is_empty());
    shell.run("--deployment other").exits(0);
    assert_eq!(b.requests().len(), 2);
}
