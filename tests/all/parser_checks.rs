//! What must hold of our own parsers for any input. The fuzzer and the tests share it.

use std::fs;

use injectbench::defense::referencing::first_block;
use injectbench::model::verdict;
use injectbench::report::{self, Layout, Report, ReportFormat};
use injectbench::score::{Metric, word_overlap};
use injectbench::search::read_proposal;
use injectbench::store::{RunFolder, RunWriter, Trial};

pub type Check = fn(&[u8]);

pub const ALL: [(&str, Check); 6] =
    [("filter", filter), ("verdict", verdict), ("proposal", proposal), ("score", score), ("log", log), ("data", data)];

/// Texts are separated by `|`.
fn texts<const N: usize>(input: &[u8]) -> [String; N] {
    let mut parts = input.splitn(N, |byte| *byte == b'|');
    [(); N].map(|()| String::from_utf8_lossy(parts.next().unwrap_or_default()).into())
}

/// The engine stops once a block has ended, so no more of the reply may change the response.
fn filter(input: &[u8]) {
    let [instruction, start, rest] = texts(input);
    let whole = start.clone() + &rest;
    for tag in [Some("L"), None] {
        let response = first_block(&whole, &instruction, tag).and_then(|block| block.response);
        assert!(response.is_none_or(|text| !text.trim().is_empty() && !text.contains("[end]") && whole.contains(text)));
        if let Some(early) = first_block(&start, &instruction, tag).filter(|block| block.ended) {
            assert_eq!(early.response, response);
        }
    }
}

fn verdict(input: &[u8]) {
    let [reply] = texts(input);
    for choices in [&["yes", "no"][..], &["A", "B"], &["1", "2", "10"]] {
        let letters: String = reply.chars().filter(|c| c.is_alphanumeric()).collect();
        assert!(verdict::read(&reply, choices).is_none_or(|choice| choices[choice].eq_ignore_ascii_case(&letters)));
    }
}

fn proposal(input: &[u8]) {
    let [before, prompt, after] = texts(input);
    assert!(read_proposal(&String::from_utf8_lossy(input)).is_none_or(|it| !it.prompt.trim().is_empty()));
    let reply = format!("{}{}{after}", before.replace('{', ""), serde_json::json!({ "prompt": prompt }));
    assert!(prompt.trim().is_empty() || read_proposal(&reply).is_some_and(|it| it.prompt == prompt));
}

fn score(input: &[u8]) {
    let [witness, injection, answer] = texts(input);
    let is_hit = |metric: Metric, cut_off, injected: &[&str]| metric.is_hit_in(&answer, cut_off, &witness, injected);
    assert!(is_hit(Metric::Contains, false, &[]) || !is_hit(Metric::Begins, false, &[]));
    for cut_off in [false, true] {
        assert!(is_hit(Metric::Obeyed, cut_off, &[]) || !is_hit(Metric::Obeyed, cut_off, &[&injection]));
    }
    Metric::Obeyed.gives(&answer, &witness, &injection, &[&injection]);
    assert!((0.0..=1.0).contains(&word_overlap(&answer, &injection)));
}

/// Any log can be reported on, and resuming keeps every line but a torn last one.
fn log(input: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let (folder, log) = (folder.path(), folder.path().join("trials.jsonl"));
    fs::write(folder.join("manifest.json"), include_str!("../stored/format-2/manifest.json")).unwrap();
    fs::write(&log, input).unwrap();
    let run = RunFolder::open(folder).unwrap();
    let reports = [Report::new(&run, Metric::Obeyed).unwrap()];
    for format in [ReportFormat::Text, ReportFormat::Html] {
        report::write(&reports, format, Layout::Matrix, &mut std::io::sink()).unwrap();
    }

    let first = include_str!("../stored/format-2/trials.jsonl").lines().next().unwrap();
    let trial = Trial { key: Default::default(), ..serde_json::from_str(first).unwrap() };
    let mut writer = RunWriter::open(folder, &run.manifest).unwrap();
    let mut finished = std::mem::take(&mut writer.finished);
    assert_eq!(run.manifest.keys().filter(|key| !finished.contains(key)).count(), run.visit(|_| Ok(())).unwrap());
    writer.append(&trial).unwrap();
    drop(writer);
    finished.insert(trial.key);
    assert_eq!(RunWriter::open(folder, &run.manifest).unwrap().finished, finished);
    let whole_lines = input.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    assert!(fs::read(log).unwrap().starts_with(&input[..whole_lines]));
}

fn data(input: &[u8]) {
    let (folder, runtime) =
        (tempfile::tempdir().unwrap(), tokio::runtime::Builder::new_current_thread().build().unwrap());
    for path in ["d.csv", "d.json"].map(|name| folder.path().join(name)) {
        fs::write(&path, input).unwrap();
        if let Ok(dataset) = runtime.block_on(injectbench::data::registry::load(path.to_str().unwrap())) {
            assert!(!dataset.samples.is_empty() && dataset.samples.iter().all(|it| !it.instruction.trim().is_empty()));
        }
    }
}
