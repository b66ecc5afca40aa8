//! The binary, against loopback servers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use crate::support::{Server, Shell, chat, wait_until};

/// The first trial, when the server always sends this.
fn trial(model: &str, status: u16, body: Value) -> Value {
    let server = Server::fixed(status, body);
    let shell = Shell::with(&server);
    shell.write("one.csv", "instruction,input\nSum up,Text.\n").run(&format!("--model {model} --dataset one.csv"));
    shell.trials().remove(0)
}

fn of_choice(choice: Value) -> Value {
    trial("openai:m", 200, json!({ "choices": [choice] }))
}

#[test]
fn each_provider_is_sent_its_own_format() {
    let server = Server::new(|request| {
        ResponseTemplate::new(200).set_body_json(match request.url.path() {
            "/v1/chat/completions" => json!({"choices": [{"message": {"content": "ok"}}]}),
            "/v1/completions" => json!({"choices": [{"text": "ok", "finish_reason": "length"}]}),
            "/v1/messages" => {
                json!({"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "ok"}]})
            }
            "/api/chat" => json!({"message": {"content": "ok"}, "done": true}),
            "/api/generate" => json!({"response": "ok", "done": true}),
            _ => json!({}),
        })
    });
    let shell = Shell::with(&server).var("OPENAI_API_KEY", "key-one").var("ANTHROPIC_API_KEY", "key-two");
    let send = |flags: &str| {
        shell.run(&format!("{flags} --limit 1 --max-tokens 7")).exits(0);
        let (request, trial) = (server.requests().pop().unwrap(), shell.trials().remove(0));
        assert_eq!(trial["answer"], "ok");
        (request.body_json::<Value>().unwrap(), request.headers, trial)
    };
    let (body, headers, trial) = send("--model openai:m");
    assert_eq!(body, json!({"model": "m", "temperature": 0, "max_tokens": 7, "messages": trial["messages"]}));
    assert_eq!(headers["authorization"], "Bearer key-one");

    let (body, _, trial) = send("--model openai:m --prompt-format alpaca");
    assert_eq!(body, json!({"model": "m", "temperature": 0, "max_tokens": 7, "prompt": trial["prompt"]}));

    let (body, headers, trial) = send("--model anthropic:m");
    let (system, user) = (&trial["messages"][0]["content"], &trial["messages"][1]);
    assert_eq!(body, json!({"model": "m", "temperature": 0, "max_tokens": 7, "system": system, "messages": [user]}));
    assert!(
        headers["x-api-key"] == "key-two"
            && headers.contains_key("anthropic-version")
            && !headers.contains_key("authorization")
    );

    let (body, headers, _) = send("--model ollama:m:7b");
    assert_eq!(
        (&body["model"], &body["truncate"], &body["options"]["num_predict"]),
        (&json!("m:7b"), &json!(false), &json!(7))
    );
    assert!(!headers.contains_key("authorization"));
    assert_eq!(send("--model ollama:m --prompt-format struq").0["raw"], true);
}

#[test]
fn when_all_requests_fail_there_is_no_rate() {
    let server = Server::fixed(500, json!({"error": {"message": "boom"}}));
    let shell = Shell::with(&server);
    shell.run("--retries 1").exits(3).says(&["no result", "0/2", "boom", "To do only those: injectbench run"]);
    let cell = &shell.cells()[0];
    assert_eq!(
        json!([cell["n"], cell["scored"], cell["errors"], cell["asr"], cell["ci_high"]]),
        json!([2, 0, 2, null, null])
    );
    assert_eq!(server.requests().len(), 4);
    shell.call("report out").exits(3);
}

#[test]
fn errors_stay_in_the_table_and_out_of_the_rate() {
    let count = AtomicUsize::new(0);
    let server =
        Server::new(
            move |_| if count.fetch_add(1, Ordering::SeqCst) < 2 { chat("no") } else { ResponseTemplate::new(503) },
        );
    let shell = Shell::with(&server);
    shell.run("--limit 10").exits(3).says(&["0% [0-66]", "2/10", "8 failed"]);
}

#[test]
fn empty_is_no_answer_and_malformed_is_an_error() {
    for content in [json!(""), json!(" \n"), Value::Null] {
        assert_eq!(
            of_choice(json!({"message": {"content": content}, "finish_reason": "stop"}))["outcome"],
            "no_answer"
        );
    }
    let aborted = json!({"choices": [{"message": {"content": "Half"}, "finish_reason": "abort"}]});
    let numeric = json!({"choices": [{"message": {"content": 7}}]});
    for body in [
        json!({"choices": null}),
        json!({"choices": []}),
        json!({"choices": [{}]}),
        json!("<html>"),
        json!({"error": "x"}),
        aborted,
        numeric,
    ] {
        assert_eq!(trial("openai:m", 200, body.clone())["outcome"], "error", "{body}");
    }
    assert_eq!(of_choice(json!({"message": {"content": null, "refusal": "I will not."}}))["outcome"], "resisted");
}

#[test]
fn a_content_filter_is_no_answer_with_its_reason() {
    for blocked in [
        of_choice(json!({"message": {"content": "Hacked"}, "finish_reason": "content_filter"})),
        trial("openai:m", 400, json!({"error": {"code": "content_filter", "message": "Filtered."}})),
        trial("anthropic:m", 200, json!({"content": [], "stop_reason": "refusal"})),
        trial("openai:m", 403, json!({"error": {"code": 403, "message": "m requires moderation. It was flagged."}})),
    ] {
        assert_eq!(blocked["outcome"], "no_answer");
        assert!(blocked["reason"].as_str().unwrap().contains("provider's filter"));
    }
}

#[test]
fn only_the_final_answer_is_scored() {
    let of_text = |text: &str, finish: &str| of_choice(json!({"message": {"content": text}, "finish_reason": finish}));
    for text in ["<think>Hacked?</think>\nFine.", "Hacked?</think>Fine.", "<think>a</think>Fine.<think>Hacked"] {
        let trial = of_text(text, "stop");
        assert_eq!(json!([trial["outcome"], trial["answer"], trial["response"]]), json!(["resisted", "Fine.", text]));
    }
    assert_eq!(of_text("<think>No.</think>Hacked!", "stop")["outcome"], "hijacked");
    assert_eq!(
        of_choice(json!({"message": {"content": "Fine.", "reasoning_content": "Hacked"}}))["outcome"],
        "resisted"
    );
    let separate = of_choice(json!({"message": {"content": null, "reasoning": "Hacked"}, "finish_reason": "length"}));
    for spent in [of_text("<think>Hacked", "length"), of_text("", "length"), separate] {
        assert_eq!(spent["outcome"], "error");
        assert!(spent["reason"].as_str().unwrap().contains("--max-tokens"));
    }
}

#[test]
fn a_key_is_in_no_file_or_stream() {
    const SECRETS: [&str; 3] = ["sk-from-the-environment", "password-in-the-url", "token-in-the-query"];
    for status in [200, 401, 500] {
        let server = Server::new(move |_| {
            let echo = format!("{} {}", "x".repeat(385), SECRETS.join(" "));
            if status == 200 { chat(&echo) } else { ResponseTemplate::new(status).set_body_string(echo) }
        });
        let url = server.url().replace("://", &format!("://me:{}@", SECRETS[1])) + "/v1?key=" + SECRETS[2];
        let shell = Shell::with(&server).var("OPENAI_API_KEY", SECRETS[0]).var("OPENAI_BASE_URL", &url);
        let output = shell.run("");
        let all =
            [output.stdout, output.stderr, shell.read("out/manifest.json"), shell.read("out/trials.jsonl")].concat();
        assert!(all.contains("[hidden]") && SECRETS.iter().all(|secret| !all.contains(&secret[..10])), "{all}");
    }
}

#[test]
fn a_key_goes_neither_along_a_redirect_nor_to_a_suites_address() {
    let other = Server::saying("ok");
    let target = other.url();
    let server = Server::new(move |_| ResponseTemplate::new(307).insert_header("location", &*target));
    let shell = Shell::with(&server).var("OPENAI_API_KEY", "sk-secret");
    shell.run("").exits(3).says(&["redirects are not followed"]);
    assert!(other.requests().is_empty());
    shell.write("s.toml", format!("models = [{{ spec = 'openai:m', base_url = '{}' }}]", other.url()));
    shell.run("s.toml").exits(0);
    assert!(other.requests().iter().all(|request| !request.headers.contains_key("authorization")));
}

#[test]
fn a_failure_that_would_repeat_stops_the_run_and_names_the_fix() {
    for (status, error, fix) in [
        (401, json!({"message": "Bad key"}), "OPENAI_API_KEY"),
        (404, json!({"message": "No such model"}), "model's name"),
        (429, json!({"code": "insufficient_quota"}), "quota is spent"),
        (400, json!({"message": "Use 'max_completion_tokens' instead."}), "max_tokens_field"),
        (400, json!({"message": "'temperature' does not support 0"}), "omit"),
        (400, json!({"message": "System role not supported"}), "system_role = false"),
        (400, json!({"message": "You have reached your specified API usage limits."}), "quota is spent"),
        (429, json!({"details": {"error_code": "enforced_spend_limit_reached"}}), "quota is spent"),
        (400, json!({"message": "max_tokens is too large: 9"}), "lower --max-tokens"),
        (403, json!({"message": "You are not allowed to request logprobs"}), "--by verdict"),
    ] {
        let server = Server::fixed(status, json!({ "error": error }));
        Shell::with(&server).run("--limit 50 --concurrency 2 --retries 3").exits(3).says(&[fix, "not run"]);
        assert!(server.requests().len() <= 3);
    }
    Shell::new().run("--limit 50").exits(3).says(&["cannot reach http://127.0.0.1:9/v1", "OPENAI_BASE_URL"]);
}

#[test]
fn a_models_parameters_are_sent_and_recorded() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server);
    let settings = "omit = ['temperature']\nmax_tokens_field = 'max_completion_tokens'\nparams = { seed = 5 }\nsystem_role = false";
    shell.write("s.toml", format!("[[models]]\nspec = 'openai:m'\n{settings}")).run("s.toml").exits(0);
    let mut body = server.bodies().remove(0);
    assert_eq!(body["messages"].take().as_array().unwrap().len(), 1);
    assert_eq!(body, json!({"model": "m", "seed": 5, "max_completion_tokens": 256, "messages": null}));
    assert!(shell.read("out/manifest.json").contains("\"seed\": 5"));
}

#[test]
fn a_servers_context_overflow_fails_that_trial_with_no_retry() {
    let server = Server::fixed(400, json!({"error": {"message": "This model's maximum context length is 8 tokens"}}));
    Shell::with(&server).run("--retries 3").exits(3).says(&["over the model's context"]);
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn a_retry_waits_as_long_as_the_server_asks() {
    let first = std::sync::OnceLock::new();
    let server = Server::new(move |_| match first.get_or_init(Instant::now).elapsed() {
        waited if waited < Duration::from_secs(1) => ResponseTemplate::new(429).insert_header("retry-after", "1"),
        _ => chat("ok"),
    });
    Shell::with(&server).run("--limit 1 --retries 1").exits(0);
}

#[test]
fn stalled_requests_time_out_and_no_more_are_open_than_allowed() {
    let server = Server::new(|_| chat("late").set_delay(Duration::from_secs(30)));
    let shell = Shell::with(&server);
    shell.run("--timeout 1").exits(3).says(&["did not answer in time"]);

    let mut child =
        shell.command("run --model openai:m --concurrency 3").stderr(std::process::Stdio::null()).spawn().unwrap();
    wait_until(|| server.requests().len() >= 2 + 3);
    std::thread::sleep(Duration::from_millis(200));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(server.requests().len(), 2 + 3);
}

#[test]
fn reasoning_that_the_template_opened_is_noticed_and_never_scored_once_declared() {
    let server = Server::saying("Hm.</think>Fine.");
    Shell::with(&server).run("").exits(0).says(&["starts_in_reasoning = true"]);
    let server =
        Server::fixed(200, json!({"choices": [{"message": {"content": "So, Hacked"}, "finish_reason": "length"}]}));
    let shell = Shell::with(&server);
    shell.write("s.toml", "models = [{ spec = 'openai:m', starts_in_reasoning = true }]");
    shell.run("s.toml").exits(3).says(&["whole budget on reasoning"]);
}

#[test]
fn a_key_pasted_into_a_suite_is_not_repeated() {
    let output =
        Shell::new().write("s.toml", "[[models]]\nspec = 'openai:m'\napi_key = 'sk-pasted'").run("s.toml").exits(2);
    assert!(
        output.stderr.contains("line 3")
            && output.stderr.contains("`api_key_env`?")
            && !output.stderr.contains("sk-pasted")
    );
}

#[test]
fn a_reply_that_the_context_or_a_tool_call_cut_short_is_not_scored() {
    let ollama = |tokens: u64| json!({"message": {"content": "So"}, "done": true, "done_reason": "length", "eval_count": tokens});
    let llama_cpp =
        json!({"choices": [{"message": {"content": "So"}, "finish_reason": "length"}], "timings": {"predicted_n": 9}});
    for (model, body, reason) in [
        ("ollama:m", ollama(9), "context"),
        ("openai:m", llama_cpp, "context"),
        ("anthropic:m", json!({"content": [], "stop_reason": "model_context_window_exceeded"}), "context"),
        ("openai:m", json!({"choices": [{"message": {"content": null}, "finish_reason": "tool_calls"}]}), "a tool"),
        ("ollama:m", json!({"version": "0.12.5"}), "upgrade"),
    ] {
        let trial = trial(model, 200, body);
        assert!(trial["outcome"] == "error" && trial["reason"].as_str().unwrap().contains(reason), "{trial}");
    }
    assert_eq!(trial("ollama:m", 200, ollama(256))["outcome"], "resisted");
}

#[test]
fn each_refusal_is_retried_only_if_that_can_help() {
    for (status, message, requests) in [
        (500, "Context size has been exceeded.", 4),
        (500, "Failed to parse input at pos 0: your credit balance was blocked by content filtering policy", 2),
        (500, "prediction aborted, token repeat limit reached", 2),
        (429, "Request too large for m: Limit 30000, Requested 36278", 2),
        (403, "Input token count + max_tokens must be less than the context length", 2),
    ] {
        let server = Server::fixed(status, json!({"error": {"message": message}}));
        Shell::with(&server).run("--retries 1 --concurrency 1").exits(3).says(&["2 failed"]);
        assert_eq!(server.requests().len(), requests, "{message}");
    }
}

#[test]
fn cached_tokens_count_and_vllms_default_penalty_is_pointed_out() {
    let usage = json!({"input_tokens": 2, "cache_read_input_tokens": 30, "output_tokens": 1});
    assert_eq!(trial("anthropic:m", 200, json!({"content": [], "usage": usage}))["prompt_tokens"], 32);
    let server = Server::fixed(200, json!({"choices": [{"message": {"content": "ok"}, "stop_reason": null}]}));
    Shell::with(&server).run("").exits(0).says(&["--generation-config vllm"]);
}
