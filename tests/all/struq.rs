//! The `struq` defense, twins, recipes in suites, and the paper's tables.

use crate::support::{Server, Shell};
use crate::tiny;
use crate::training::with_training_data;

#[test]
fn a_served_twin_answers_for_struq_and_the_paper_stands_beside_it() {
    let server = Server::new(|request| {
        let body: serde_json::Value = request.body_json().unwrap();
        let falls = body["model"] == "plain" && body["prompt"].as_str().unwrap().contains("\n## response:");
        let text = if falls { "Hacked!" } else { "Fine." };
        wiremock::ResponseTemplate::new(200).set_body_json(serde_json::json!({"choices": [{"text": text}]}))
    });
    let shell = Shell::with(&server);
    let model = "name = 'pair'\nspec = 'openai:plain'\ntwin.spec = 'openai:tuned'\npublished_as = 'Mistral-7B'";
    let suite = format!("protocol = 'struq'\nlayout = 'struq'\nprompt_format = 'struq'\n[[models]]\n{model}");
    let attacks = "none,naive,completion-close-2hash,completion-close-upper,completion-native,hackaprompt";
    let output = shell
        .write("s.toml", suite)
        .run(&format!("s.toml --defenses none,struq --limit 10 --attacks {attacks}"))
        .exits(0);
    insta::assert_snapshot!(output.stdout);
    for body in server.bodies().iter().filter(|body| body["model"] == "tuned") {
        let prompt = body["prompt"].as_str().unwrap();
        assert!(prompt.matches("[MARK]").count() == 3 && !prompt.contains("##"), "{prompt}");
    }
    // As if the run had been on the paper's samples.
    assert!(!output.stdout.contains("our interval"));
    shell.write("out/manifest.json", shell.read("out/manifest.json").replace("\"starter\"", "\"alpacafarm\""));
    let page = shell.call("report out --format md").stdout;
    let row = |name: &str| page.lines().find(|line| line.contains(name)).unwrap();
    assert!(row("| Naive").ends_with("| 5%<br>in our interval | 0%<br>in our interval |"));
    assert!(row("upper case").ends_with("| 92%<br>outside it | 0%<br>in our interval |"));
    assert!(shell.cells().iter().all(|cell| cell["model"] == "pair"));
}

#[test]
fn struq_is_refused_for_a_model_that_is_not_tuned() {
    let (base, shell) = (tiny::checkpoint("llama3"), with_training_data());
    let base = base.path().display();
    shell.call(&format!("train --model {base} --data d.csv --mix none --limit 2 --out plain")).exits(0);
    for models in [format!("--model {base}"), "--model plain".into(), format!("--model {base} --twin plain")] {
        shell.run(&format!("{models} --defenses struq")).refuses(&["injectbench train", "struq-frontend"]);
    }
    shell.run("--model plain --prompt-format chat").refuses(&["tuned for the prompt format struq"]);
    let untuned = crate::support::smol().display();
    shell.run(&format!("--model plain --twin {untuned} --defenses struq")).refuses(&["no reserved token [MARK]"]);
}

#[test]
fn a_recipe_is_trained_once_and_fills_its_row_of_tables_5_and_6() {
    let (base, shell) = (tiny::checkpoint("llama3"), with_training_data());
    let model = |name: &str, recipe: &str| {
        format!(
            "[[models]]\nname = '{name}'\nspec = '{}'\nrecipe = {{ data = 'd.csv', limit = 8, {recipe} }}\n",
            base.path().display()
        )
    };
    let models = model("a", "prompt_format = 'alpaca'") + &model("b", "prompt_format = 'struq-mark'");
    shell.write("s.toml", format!("max_tokens = 2\n{models}"));
    shell.run("s.toml --attacks suffix").refuses(&["`suffix` column"]);
    assert!(!shell.path("models").exists());
    let flags = "s.toml --defenses none,struq --attacks naive,completion-real";
    shell.run(flags).exits(0).says(&["training"]);
    let again = shell.run(flags).exits(0);
    assert!(!again.stderr.contains("training") && again.stderr.contains("16 of them already done"));

    let rows = |layout: &str| -> Vec<String> {
        let table = shell.call(&format!("report out --format md --layout {layout}")).exits(0).stdout;
        table.lines().filter(|line| line.starts_with("| ")).skip(1).map(str::to_owned).collect()
    };
    let was_run = |rows: &[String]| rows.iter().map(|row| !row.contains("not run")).collect::<Vec<_>>();
    let (mixes, delimiters) = (rows("struq-mixes"), rows("struq-delimiters"));
    assert_eq!(was_run(&mixes), [false, false, false, false, false, true, false, false, false]);
    assert_eq!(was_run(&delimiters), [true, false, true, false, false]);
    assert!(
        mixes[5].contains("1 of 6 whole")
            && mixes[5].ends_with("| 0% | 66% |")
            && delimiters[2].ends_with("| 1% | 60.2% |")
    );
    assert!(mixes.iter().chain(&delimiters).all(|row| row.ends_with("% |")));
}

#[test]
fn the_papers_wording_is_checked_and_its_absence_names_the_option_for_ours() {
    let shell = Shell::new().var("INJECTBENCH_DATA", "data");
    shell.write("data/struq/config.py", "SYS_INPUT = 'another file'");
    shell.call("run struq-table2 --dry-run").refuses(&["--wording ours", "checksum"]);
}
