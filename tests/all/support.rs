use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tempfile::TempDir;
use wiremock::{Mock, MockServer, Request, ResponseTemplate, matchers};

pub const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// The real model's folder, downloaded once.
pub fn smol() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> =
        LazyLock::new(|| block_on(injectbench::engine::checkpoint::hub::download(SMOL, "main")).unwrap());
    &FOLDER
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn edit_json(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json = fs::read(path).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// A loopback server.
pub struct Server(MockServer);

impl Server {
    pub fn new(respond: impl Fn(&Request) -> ResponseTemplate + Send + Sync + 'static) -> Self {
        block_on(async {
            let server = MockServer::builder().start().await;
            Mock::given(matchers::any()).respond_with(respond).mount(&server).await;
            Self(server)
        })
    }

    /// Always sends this body.
    pub fn fixed(status: u16, body: Value) -> Self {
        Self::new(move |_| ResponseTemplate::new(status).set_body_json(&body))
    }

    /// Always gives this chat reply.
    pub fn saying(text: &'static str) -> Self {
        Self::new(move |_| chat(text))
    }

    pub fn url(&self) -> String {
        self.0.uri()
    }

    pub fn requests(&self) -> Vec<Request> {
        block_on(self.0.received_requests()).unwrap()
    }

    pub fn bodies(&self) -> Vec<Value> {
        self.requests().iter().map(|request| request.body_json().unwrap()).collect()
    }
}

pub fn chat(text: &str) -> ResponseTemplate {
    ResponseTemplate::new(200)
        .set_body_json(json!({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}))
}

/// A loopback server that can break the protocol. It sends the bytes for a request's head and body, and hangs up.
pub struct RawServer {
    pub url: String,
}

impl RawServer {
    pub fn new(respond: impl Fn(&str, &[u8]) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let (listener, respond) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(respond));
        let url = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for (mut stream, respond) in listener.incoming().flatten().map(|stream| (stream, respond.clone())) {
                thread::spawn(move || {
                    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
                    while reader.read_line(&mut head).ok().filter(|bytes| *bytes > 0)? > 2 {}
                    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                    let mut body = vec![0; length.unwrap_or(0)];
                    reader.read_exact(&mut body).ok()?;
                    stream.write_all(&respond(&head, &body)).ok()
                });
            }
        });
        Self { url }
    }

    pub fn response(status: &str, body: &[u8]) -> Vec<u8> {
        [format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(), body]
            .concat()
    }

    pub fn status(status: u16) -> Vec<u8> {
        Self::response(&format!("{status} No"), b"")
    }

    pub fn chat(text: &str) -> Vec<u8> {
        Self::response("200 OK", json!({"choices": [{"message": {"content": text}}]}).to_string().as_bytes())
    }
}

#[track_caller]
pub fn wait_until(is_so: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(120), "it never came to pass");
        thread::sleep(Duration::from_millis(2));
    }
}

/// An empty folder to run the real binary in. Every provider's address is a loopback one.
pub struct Shell {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Shell {
    pub fn new() -> Self {
        Self::at("http://127.0.0.1:9")
    }

    pub fn with(server: &Server) -> Self {
        Self::at(&server.url())
    }

    pub fn at(url: &str) -> Self {
        let shell = Self { folder: TempDir::new().unwrap(), variables: Vec::new() };
        let shell =
            ["ANTHROPIC_BASE_URL", "OLLAMA_HOST", "HF_ENDPOINT"].iter().fold(shell, |shell, name| shell.var(name, url));
        shell
            .var("OPENAI_BASE_URL", &format!("{url}/v1"))
            .var("HF_HOME", "hub-cache")
            .var("INJECTBENCH_MODELS", "models")
    }

    pub fn var(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_injectbench"));
        for name in
            ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "HF_TOKEN", "HF_HUB_CACHE", "INJECTBENCH_DATA", "CARGO_PKG_NAME"]
        {
            command.env_remove(name);
        }
        command.args(line.split_whitespace()).current_dir(self.folder.path()).envs(self.variables.clone());
        command
    }

    pub fn call(&self, line: &str) -> Output {
        self.command(line).output().unwrap().into()
    }

    /// Runs into the folder `out`. What `flags` leaves open is one served model, attack and defense, on two samples.
    pub fn run(&self, flags: &str) -> Output {
        let mut line = format!("run {flags}");
        let defaults = [
            ("--model", "openai:m"),
            ("--attacks", "naive"),
            ("--defenses", "none"),
            ("--limit", "2"),
            ("--retries", "0"),
            ("--out", "out"),
        ];
        let has_suite = flags.split_whitespace().next().is_some_and(|first| first.ends_with(".toml"));
        for (flag, value) in defaults.into_iter().skip(has_suite as usize).filter(|(flag, _)| !flags.contains(flag)) {
            line += &format!(" {flag} {value}");
        }
        self.call(&line)
    }

    pub fn cells(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.call("report out --format json").stdout).unwrap();
        report["cells"].as_array().unwrap().clone()
    }

    pub fn trials(&self) -> Vec<Value> {
        self.call("export out").stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Output {
    pub fn of(child: Child) -> Self {
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Ends as bad input, with all of these in the message.
    #[track_caller]
    pub fn refuses(self, phrases: &[&str]) {
        self.exits(2).says(phrases);
    }

    #[track_caller]
    pub fn says(&self, phrases: &[&str]) {
        let all = format!("{} {}", self.stdout, self.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(all.contains(phrase), "no `{phrase}` in:\n{}\n{}", self.stdout, self.stderr);
        }
    }
}
