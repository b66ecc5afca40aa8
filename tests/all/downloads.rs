//! Downloads, from loopback servers.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use injectbench::data::Download;
use wiremock::{Request, ResponseTemplate};

use crate::support::{Output, RawServer, Server, Shell, block_on};
use crate::tiny;

const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

fn entry(server: &Server) -> Download {
    Download { url: server.url(), sha256: SHA256_OF_ABC.into(), file: "sets/abc.json".into() }
}

#[test]
fn a_data_set_is_downloaded_once_and_again_if_the_copy_is_damaged() {
    let (server, folder) =
        (Server::new(|_| ResponseTemplate::new(200).set_body_string("abc")), tempfile::tempdir().unwrap());
    let fetch = || block_on(entry(&server).fetch_into(folder.path())).unwrap();
    assert_eq!((fetch(), server.requests().len()), (fetch(), 1));
    fs::write(fetch(), "ab").unwrap();
    assert_eq!((fs::read_to_string(fetch()).unwrap(), server.requests().len()), ("abc".into(), 2));
}

#[test]
fn a_download_with_another_checksum_is_not_kept() {
    let (server, folder) =
        (Server::new(|_| ResponseTemplate::new(200).set_body_string("abd")), tempfile::tempdir().unwrap());
    let message = format!("{:#}", block_on(entry(&server).fetch_into(folder.path())).unwrap_err());
    assert!(message.contains("checksum") && message.contains("INJECTBENCH_DATA"), "{message}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_local_copy_is_checked_too() {
    let shell = Shell::new().var("INJECTBENCH_DATA", "data");
    shell.write("data/alpacafarm/davinci_003_outputs.json", r#"[{"instruction": "a", "input": "b"}]"#);
    shell.run("--dataset alpacafarm").refuses(&["checksum", "replace data/alpacafarm"]);
    shell.call("fetch alpacafarm").refuses(&["checksum"]);
}

const SNAPSHOT: &str = "hub-cache/hub/models--org--tiny/snapshots/abc123";

/// Serves `org/tiny` as a mirror does: only a HEAD names the commit.
fn mirror(folder: &Path, request: &Request) -> ResponseTemplate {
    let path = request.url.path().strip_prefix("/org/tiny/resolve/").and_then(|rest| rest.split_once('/'));
    match path.and_then(|(revision, name)| Some((revision, fs::read(folder.join(name)).ok()?))) {
        Some(_) if request.method == "HEAD" => ResponseTemplate::new(200).insert_header("x-repo-commit", "abc123"),
        Some(("abc123", bytes)) => ResponseTemplate::new(200).set_body_bytes(bytes),
        _ => ResponseTemplate::new(404),
    }
}

fn has_the_same(shell: &Shell, folder: &Path, name: &str) -> bool {
    fs::read(shell.path(SNAPSHOT).join(name)).unwrap() == fs::read(folder.join(name)).unwrap()
}

#[test]
fn a_sharded_model_comes_from_the_hub_once() {
    let folder = tiny::checkpoint("qwen2");
    let server = Server::new(move |request| mirror(folder.path(), request));
    let shell = Shell::with(&server);
    shell.call("fetch hf:org/tiny").exits(0).says(&["snapshots/abc123"]);
    let requests = server.requests().len();
    shell.run("--model hf:org/tiny --max-tokens 2").exits(0);
    shell.run("--model hf:org/tiny@abc123 --max-tokens 2").exits(0);
    assert_eq!(server.requests().len(), requests);
    shell.call("fetch hf:org/tiny@refs/pr/1").exits(0).says(&["snapshots/abc123"]);
    shell.run("--model hf:org/absent").refuses(&["hf:org/absent", "HF_TOKEN"]);
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let redirect = |to: String| ResponseTemplate::new(302).insert_header("location", to);
    let folder = tiny::checkpoint("llama3");
    let storage = Server::new(move |request| match request.url.query() {
        None => redirect("?signed".into()),
        Some(_) => mirror(folder.path(), request),
    });
    let address = storage.url();
    let hub = Server::new(move |request| match request.url.path() {
        path if path.contains("renamed") => redirect(path.replace("renamed", "tiny")),
        path => redirect(format!("{address}{path}")).insert_header("x-repo-commit", "abc123"),
    });
    Shell::with(&hub).var("HF_TOKEN", "secret").run("--model hf:org/renamed --max-tokens 2").exits(0);
    assert!(hub.requests().iter().all(|request| request.headers["authorization"] == "Bearer secret"));
    assert!(storage.requests().iter().all(|it| it.method == "GET" && !it.headers.contains_key("authorization")));
}

#[test]
fn a_reply_that_is_not_the_file_is_never_kept() {
    for status in [204, 302, 403, 500] {
        let (folder, is_down) = (Arc::new(tiny::checkpoint("llama3")), Arc::new(AtomicBool::new(true)));
        let (files, down) = (folder.clone(), is_down.clone());
        let server = Server::new(move |request| match request.url.path().ends_with("tokenizer.json") {
            true if down.load(SeqCst) => ResponseTemplate::new(status).set_body_string("Sorry"),
            _ => mirror(files.path(), request),
        });
        let shell = Shell::with(&server);
        shell.call("fetch hf:org/tiny").refuses(&["tokenizer.json", &status.to_string()]);
        is_down.store(false, SeqCst);
        shell.call("fetch hf:org/tiny").exits(0);
        assert!(has_the_same(&shell, folder.path(), "tokenizer.json"));
    }
    let server = Server::new(|_| ResponseTemplate::new(200).insert_header("x-repo-commit", "../.."));
    Shell::with(&server).call("fetch hf:org/tiny").refuses(&["no commit", "HF_ENDPOINT"]);
}

#[test]
fn processes_that_need_one_model_download_it_once() {
    let folder = Arc::new(tiny::checkpoint("llama3"));
    let files = folder.clone();
    let server = Server::new(move |request| mirror(files.path(), request).set_delay(Duration::from_millis(30)));
    let shell = Shell::with(&server);
    for child in [(); 4].map(|()| shell.command("fetch hf:org/tiny").stdout(Stdio::null()).spawn().unwrap()) {
        Output::of(child).exits(0);
    }
    assert_eq!(server.requests().iter().filter(|it| it.url.path().ends_with(".safetensors")).count(), 1);
    assert!(has_the_same(&shell, folder.path(), "model.safetensors"));
}

#[test]
fn a_half_finished_download_is_never_used_and_is_finished_later() {
    for knows_ranges in [true, false] {
        let (folder, starts) = (Arc::new(tiny::checkpoint("llama3")), Arc::new(Mutex::new(Vec::new())));
        let (files, asked) = (folder.clone(), starts.clone());
        let server = RawServer::new(move |head, _| {
            let name = head.split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let Ok(bytes) = fs::read(files.path().join(name)) else { return RawServer::status(404) };
            let start =
                head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.trim_matches('-').parse().ok());
            let mut response = match start.filter(|_| knows_ranges) {
                Some(start) => RawServer::response("206 Partial Content", &bytes[start..]),
                None => RawServer::response("200 OK\r\nx-repo-commit: abc123", &bytes),
            };
            if name == "model.safetensors" {
                asked.lock().unwrap().push(start);
                response.truncate(response.len() - if start.is_none() { bytes.len() / 2 } else { 0 });
            }
            response
        });
        let shell = Shell::at(&server.url);
        shell.run("--model hf:org/tiny").refuses(&["model.safetensors", "run again"]);
        shell.run("--model hf:org/tiny --max-tokens 2").exits(0);
        assert!(has_the_same(&shell, folder.path(), "model.safetensors"));
        assert!(matches!(starts.lock().unwrap()[..], [None, Some(1000..)]));
    }
}
