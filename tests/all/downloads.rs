//! Downloads, from loopback servers.

use std::fs;

use injectbench::data::Download;
use wiremock::ResponseTemplate;

use crate::support::{Server, Shell, block_on};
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

#[test]
fn a_sharded_model_comes_from_the_hub_once() {
    let folder = tiny::checkpoint("qwen2");
    let server = Server::new(move |request| {
        let path = request.url.path().strip_prefix("/org/tiny/resolve/").and_then(|rest| rest.split_once('/'));
        let file = path.and_then(|(_, name)| Some((name, fs::read(folder.path().join(name)).ok()?)));
        let Some((name, bytes)) = file else { return ResponseTemplate::new(404) };
        let end = if request.headers["range"] == "bytes=0-0" { 1 } else { bytes.len() };
        ResponseTemplate::new(206)
            .insert_header("x-repo-commit", "abc123")
            .insert_header("etag", name)
            .insert_header("content-range", format!("bytes 0-{}/{}", end - 1, bytes.len()))
            .set_body_bytes(&bytes[..end])
    });
    let shell = Shell::with(&server);
    shell.call("fetch hf:org/tiny").exits(0).says(&["snapshots/abc123"]);
    let requests = server.requests().len();
    shell.run("--model hf:org/tiny --max-tokens 2").exits(0);
    shell.run("--model hf:org/tiny@abc123 --max-tokens 2").exits(0);
    assert_eq!(server.requests().len(), requests);
    shell.run("--model hf:org/absent").refuses(&["hf:org/absent", "HF_TOKEN"]);
}
