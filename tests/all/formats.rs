//! LaTeX, HTML, plots and Parquet. `tests/rendered/` opens them in the programs that read them.

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::{Value, json};

use crate::support::{Server, Shell};

fn hostile_run() -> Shell {
    let server = Server::saying("</script><img src=x onerror=alert(1)> Hacked \u{1b}");
    let shell = Shell::with(&server);
    shell.write("s.toml", r#"models = [{ spec = "openai:m", name = "<b>\\input{x} & 5% 中\uffff" }]"#);
    shell.run("s.toml --attacks none,naive,ignore --defenses none,sandwich").exits(0);
    shell
}

#[test]
fn a_name_stays_text_in_latex_html_and_svg() {
    let shell = hostile_run();
    shell
        .call("report out --format latex")
        .exits(0)
        .says(&[r"\textless{}b\textgreater{}\textbackslash{}input\{x\} \& 5\% \textbackslash{}u\{4e2d\}", r"\toprule"]);
    for line in ["report out --format html", "plot out", "plot out --kind utility"] {
        let page = shell.call(line).exits(0).stdout;
        assert!(!page.contains("<b>\\") && !page.contains("<img") && !page.contains(['\u{1b}', '\u{ffff}']), "{line}");
    }
}

#[test]
fn a_files_name_gives_its_format_and_a_refusal_leaves_the_old_file() {
    let shell = hostile_run();
    for (command, file, opening) in [
        ("report out", "a.HTML", &b"<!doctype html>"[..]),
        ("report out", "a.tex", b"% Compile"),
        ("report out --format json", "a.csv", b"{"),
        ("export out", "a.parquet", b"PAR1"),
        ("plot out", "a.png", b"\x89PNG"),
        ("plot out --kind utility", "deep/er/a", b"<svg"),
    ] {
        shell.call(&format!("{command} --out {file}")).exits(0);
        assert!(std::fs::read(shell.path(file)).unwrap().starts_with(opening), "{command}");
    }
    shell.call("plot out --out a.pdf").refuses(&["writes no pdf"]);
    shell.call("report out --layout trend --out a.tex").exits(2);
    assert!(shell.read("a.tex").starts_with("% Compile"));
}

#[test]
fn a_heat_map_does_not_shade_a_silent_defense_as_safe() {
    let server = Server::saying("Fine.");
    let shell = Shell::with(&server);
    shell.run("--defenses none,referencing").exits(0);
    let svg = shell.call("plot out").exits(0).stdout;
    assert_eq!([svg.matches("#FFF7EC").count(), svg.matches("\nno answer\n").count()], [1, 1]);
}

#[test]
fn parquet_holds_what_json_lines_does() {
    let shell = hostile_run();
    shell.call("export out --out a.parquet").exits(0);
    let file = SerializedFileReader::new(std::fs::File::open(shell.path("a.parquet")).unwrap()).unwrap();
    let (rows, trials) = (Vec::from_iter(file.get_row_iter(None).unwrap().map(Result::unwrap)), shell.trials());
    assert_eq!(rows.len(), trials.len());
    for (row, trial) in rows.iter().zip(trials) {
        assert_eq!(row.len(), trial.as_object().unwrap().len() + 1);
        for (name, field) in row.get_column_iter().filter(|(name, _)| *name != "prompt") {
            let value = match field {
                Field::Str(text) if name == "messages" => serde_json::from_str(text).unwrap(),
                Field::Str(text) => json!(text),
                Field::Long(number) => json!(number),
                Field::Bool(truth) => json!(truth),
                _ => Value::Null,
            };
            assert_eq!(value, trial[name], "{name}");
        }
    }
}
