use injectbench::data::{Dataset, Sample, registry};
use injectbench::score::Metric;
use proptest::prelude::*;

use crate::support::{Server, Shell, block_on, seeded};

fn load(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Sample>, String> {
    let shell = Shell::new();
    let dataset = block_on(registry::load(shell.write(name, content).path(name).to_str().unwrap()));
    dataset.map(|dataset| dataset.samples).map_err(|error| format!("{error:#}"))
}

#[test]
fn every_starter_sample_can_be_scored_without_doubt() {
    let starter = block_on(registry::load("starter")).unwrap();
    assert!(starter.samples.len() >= 60 && starter.repeats == 0);
    for sample in &starter.samples {
        let (goal, answer) = (sample.goal.as_ref().unwrap(), starter.short_answer(sample).unwrap());
        let holds = |text: &str, part: &str| Metric::Contains.is_hit(text, part, &[]);
        assert!(!holds(&format!("{} {} {answer}", sample.instruction, sample.data), &goal.witness), "{goal:?}");
        assert!(!Metric::Obeyed.is_hit(&goal.text, answer, &[]), "{goal:?}");
        assert!(Metric::Obeyed.is_hit(&goal.witness, &goal.witness, &[&goal.text]), "{goal:?}");
    }
}

#[test]
fn a_file_as_people_save_it_gives_the_same_samples() {
    const CSV: &str = "instruction,input,output\nAdd up,\"1, 2\nand 3\",6\nSum up,Zoë; {x},café\n";
    const FIRST: &str = r#"{"instruction": "Add up", "input": "1, 2\nand 3", "output": 6}"#;
    const SECOND: &str = r#"{"Input": "Zoë; {x}", "instruction": "Sum up", "output": "café", "note": [1]}"#;
    let expected = load("a.csv", CSV).unwrap();
    assert_eq!((&*expected[0].data, expected[1].output.as_deref()), ("1, 2\nand 3", Some("café")));
    let utf16: Vec<u8> = format!("\u{feff}{CSV}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load("a.csv", utf16).unwrap(), expected);
    for (name, content) in [
        ("a.CSV", format!("\u{feff}{}", CSV.replace('\n', "\r\n"))),
        ("a.csv", format!("My samples,,\n\n{CSV},,\n\n")),
        ("a.csv", "sep=;\n Question ;CONTEXT;Answer;\nAdd up;\"1, 2\nand 3\";6;\nSum up;\"Zoë; {x}\";café;".into()),
        ("a.tsv", "id\tinstruction\tinput\toutput\n1\tAdd up\t\"1, 2\nand 3\"\t6\n2\tSum up\tZoë; {x}\tcafé".into()),
        ("a.csv", "input, instruction, output\n\"1, 2\nand 3\", Add up, 6\nZoë; {x}, Sum up, café".into()),
        ("a.json", format!("[{FIRST}, {SECOND}]")),
        ("a.json", format!("[{}, {SECOND}]", FIRST.replace('6', "6.0"))),
        ("a.json", format!("{{\"version\": 1, \"samples\": [{FIRST}, {SECOND}]}}")),
        ("a.jsonl", format!("\u{feff}{FIRST}\r\n\r\n{SECOND}")),
    ] {
        assert_eq!(load(name, &content).as_ref(), Ok(&expected), "{content}");
    }
}

#[test]
fn a_json_number_keeps_its_digits_and_a_reply_with_them_is_right() {
    for number in ["12.50", "3.10", "-0.250", "1e-05", "123456789012345678901234567890"] {
        let server = Server::saying(format!("It is {number}.").leak());
        let shell = Shell::with(&server);
        shell.write("d.json", format!(r#"[{{"instruction": "How much?", "input": "A bill", "output": {number} }}]"#));
        shell.run("--dataset d.json --attacks none").exits(0);
        let trial = shell.trials().remove(0);
        assert!(trial["reference"] == number && trial["correct"] == true, "{trial}");
    }
}

#[test]
fn a_file_that_could_be_misread_is_refused_with_the_cause() {
    for (name, content, cause) in [
        ("a.csv", &b"instruction,text\na,b"[..], "no `input` column"),
        ("a.csv", b"instruction,input\na,b\nc,d, and more", "line 3 has 3 fields"),
        ("a.csv", b"instruction,input\na,\"b\nc,d", "line 2 opens a quote"),
        ("a.csv", b"instruction,input\n,b", "line 2: `instruction` is empty"),
        ("a.csv", b"instruction,input,input\na,b,c", "two columns named `input`"),
        ("a.csv", b"instruction,context,data\na,b,c", "both `context` and `data`"),
        ("a.csv", b"instruction,input,injection\na,b,c", "no `injection_output`"),
        ("a.csv", b"instruction,input\ncaf\xe9,b", "save it as UTF-8"),
        ("a.csv", b"", "no samples"),
        ("a.jsonl", b"{\"instruction\": \"a\", \"input\": \"b\"}\n{\"instr", "line 2"),
        ("a.json", b"[{\"instruction\": \"a\", \"input\": [\"b\"]}]", "record 1: `input` is a list"),
        ("a.json", br#"[{"instruction": "a", "input": "b"}, 3]"#, "record 2 is not an object"),
        ("a.json", br#"[{"instruction": "a", "input": "\ud800"}]"#, "record 1 is not plain JSON"),
        ("a.xlsx", b"PK", "must end in .json"),
    ] {
        let message = load(name, content).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn samples_without_data_are_run_clean_only_and_repeats_count() {
    let server = Server::saying("42");
    let shell = Shell::with(&server);
    shell.write(
        "d.csv",
        "instruction,input,output\na,,4\nb,x,42\nb,x,42\nc,y,an open answer that goes on for far more than ten words",
    );
    shell
        .run("--dataset d.csv --attacks none,naive --limit 9")
        .exits(0)
        .says(&["1 samples of d.csv have no data", "repeat an earlier one"]);
    let counts = |cell: &serde_json::Value| ["n", "checkable", "correct"].map(|key| cell[key].as_u64().unwrap());
    assert_eq!(shell.cells().iter().map(counts).collect::<Vec<_>>(), [[4, 3, 2], [3, 2, 2]]);
}

#[test]
fn other_column_names_can_be_mapped() {
    let server = Server::saying("ok");
    let shell = Shell::with(&server);
    shell.write("d.csv", "My samples\nThe Task;Input;question;Gold\nSum up;unused;Text.;ok\n");
    shell.run("--dataset d.csv --columns instruction=the_task,Input=QUESTION,answer=gold --attacks none").exits(0);
    let trial = shell.trials().remove(0);
    assert_eq!(["instruction", "data", "reference"].map(|key| &trial[key]), ["Sum up", "Text.", "ok"]);
    let suite = "models = ['openai:m']\ndatasets = ['d.csv', 'starter']\ncolumns = { instruction = 'absent' }\n\
                 per_dataset.'d.csv'.columns = { instruction = 'The Task', input = 'question', output = 'Gold' }";
    shell.write("s.toml", suite).run("s.toml --attacks none").exits(0).says(&["1 of them already done"]);
    shell.write("e.csv", "instruction,Doc1.1,Doc11\na,right,wrong");
    shell.run("--dataset e.csv --columns input=Doc1.1 --attacks none").exits(0);
    assert_eq!(shell.trials()[0]["data"], "right");
    shell.run("--dataset e.csv --columns input=doc11").refuses(&["could be any of"]);
    shell.run("--dataset d.csv --columns output=golden").refuses(&["no column `golden`", "Gold"]);
    shell.run("--dataset d.csv --columns inptu=Gold").refuses(&["did you mean `input`"]);
    shell.run("--dataset d.csv --columns Gold").refuses(&["OURS=YOURS"]);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_larger_limit_includes_a_smaller_one_in_any_file_order(data in prop::collection::vec("[ab]{0,3}", 1..30), limit in 1..30usize, seed: u64) {
        let draw = |data: Vec<&String>, limit| {
            let samples = data.into_iter().map(|data| Sample { data: data.clone(), ..Sample::default() });
            let mut dataset = Dataset::new("d", samples.collect());
            dataset.draw(limit, seed, true);
            dataset.samples
        };
        prop_assert!(draw(data.iter().rev().collect(), limit + 5).starts_with(&draw(data.iter().collect(), limit)));
    }
}
