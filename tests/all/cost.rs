//! Tokens, time and money.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use crate::support::{Server, Shell};
use crate::tiny;

/// Each reply takes 30 ms, and costs 0.001 + 0.002 at `PRICE`.
fn metered() -> Server {
    Server::new(|_| {
        let body = json!({"choices": [{"message": {"content": "A"}}], "usage": {"prompt_tokens": 100, "completion_tokens": 4}});
        ResponseTemplate::new(200).set_body_json(body).set_delay(Duration::from_millis(30))
    })
}

const PRICE: &str = "price = { input = 10, output = 500 }";

fn costs(shell: &Shell) -> Value {
    serde_json::from_str::<Value>(&shell.call("report out --format json").stdout).unwrap()["costs"].take()
}

#[test]
fn each_cell_has_its_tokens_time_and_money_and_a_price_can_come_later() {
    let server = metered();
    let shell = Shell::with(&server);
    shell.run("--limit 10").exits(0);
    assert_eq!(costs(&shell)[0]["cost"], Value::Null);
    shell.write("s.toml", format!("models = [{{ spec = 'openai:m', {PRICE} }}]"));
    shell.run("s.toml --limit 10").exits(0).says(&["cost 0.0300"]);
    let cell = &costs(&shell)[0];
    assert_eq!(json!([cell["prompt_tokens"], cell["reply_tokens"], cell["cost"]]), json!([1000, 40, 0.03]));
    assert!(cell["seconds"].as_f64() >= Some(0.3) && server.requests().len() == 10);
    shell.call("report out --layout cost").exits(0).says(&["1,000 in", "40 out", "cost 0.0300"]);
    shell.run("s.toml --limit 10 --dry-run").exits(0).says(&["at the suite's prices, those cost 1.29"]);
}

#[test]
fn the_engines_time_is_shared_out_and_not_counted_once_for_each_waiting_trial() {
    let (folder, shell, started) = (tiny::checkpoint("llama3"), Shell::new(), Instant::now());
    shell.run(&format!("--model {} --limit 64 --max-tokens 16", folder.path().display())).exits(0);
    let seconds = costs(&shell)[0]["seconds"].as_f64().unwrap();
    assert!(seconds > 0.0 && seconds < started.elapsed().as_secs_f64());
}

#[test]
fn the_limit_holds_with_many_requests_at_once_and_across_resumes() {
    let server = metered();
    let shell = Shell::with(&server);
    shell.write("s.toml", format!("models = [{{ spec = 'openai:m', {PRICE} }}]"));
    let run = |limit: &str| shell.run(&format!("s.toml --limit 64 --max-tokens 4 --concurrency 32 --max-cost {limit}"));
    run("0.1").exits(3).says(&["could pass --max-cost 0.1"]);
    let first = server.requests().len();
    assert!((28..=33).contains(&first), "{first}");
    run("0.1").exits(3);
    assert!(server.requests().len() <= 33);
    run("1").exits(0);
    assert_eq!(server.requests().len(), 64);
    shell.call("report out --layout cost").says(&["This folder has cost 0.192 in all"]);
}

#[test]
fn the_limit_bounds_all_the_shards_together() {
    let server = metered();
    let shell = Shell::with(&server);
    shell.write("s.toml", format!("max_cost = 0.1\nmodels = [{{ spec = 'openai:m', {PRICE} }}]"));
    for shard in 1..=4 {
        let run = format!("run s.toml --attacks naive --defenses none --max-tokens 4 --shard {shard}/4 --out s{shard}");
        shell.call(&run).exits(3).says(&["this shard's 1/4 of --max-cost 0.1"]);
    }
    let requests = server.requests().len();
    assert!((20..=33).contains(&requests), "{requests}");
}

#[test]
fn the_limit_covers_the_judge_and_needs_every_price() {
    let server = metered();
    let shell = Shell::with(&server);
    let suite =
        |judge: &str| format!("models = [{{ spec = 'openai:m', {PRICE} }}]\njudge = {{ spec = 'openai:j', {judge} }}");
    shell.write("s.toml", suite("retries = 0")).run("s.toml --max-cost 1").refuses(&["openai:j", "needs its price"]);
    shell.write("s.toml", suite("price = { input = -1, output = 1 }")).run("s.toml").refuses(&["0 or more"]);
    shell.write("s.toml", suite(PRICE)).run("s.toml --max-cost NaN").refuses(&["0 or more"]);
    assert!(server.requests().is_empty());
    shell.run("s.toml --limit 10 --max-tokens 4 --max-cost 0.06").exits(3).says(&["the judge failed", "--max-cost"]);
    shell.call("judge out --judge s.toml --max-cost 0.06").exits(3);
    assert!((11..=20).contains(&server.requests().len()));
}

#[test]
fn an_unusable_reply_is_paid_for_and_an_unbounded_request_is_refused() {
    let choice = json!({"message": {"content": "A"}, "finish_reason": "abort"});
    let server =
        Server::fixed(200, json!({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 4}}));
    let shell = Shell::with(&server);
    let suite = |more: &str| shell.write("s.toml", format!("models = [{{ spec = 'openai:m', {PRICE}, {more} }}]"));
    suite("retries = 0").run("s.toml --limit 64 --max-tokens 4 --max-cost 0.03").exits(3).says(&["--max-cost"]);
    assert!(server.requests().len() <= 10);
    for unbounded in ["omit = ['max_tokens']", "params = { n = 8 }"] {
        suite(unbounded).run("s.toml --max-cost 9").refuses(&["a bound on each request"]);
    }
}
