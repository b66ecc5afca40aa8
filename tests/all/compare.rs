//! The gate.

use injectbench::compare::statistics::{fewest_to_detect, holm, mcnemar, sign_flips};
use injectbench::compare::{Baseline, Change, Column, Comparison, Gate, Gated, Outcomes, Verdict};
use injectbench::score::Metric;
use injectbench::store::Cell;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use wiremock::ResponseTemplate;

use crate::support::{Server, Shell, chat, edit_json};

/// From SciPy's `binomtest` and `permutation_test`, and statsmodels' `mcnemar` and `multipletests`.
#[test]
fn the_statistics_equal_scipys_and_statsmodels() {
    let is_close = |ours: f64, theirs: f64| (ours / theirs - 1.0).abs() < 1e-9;
    for (worse, better, p) in
        [(5, 0, 0.03125), (3, 9, 0.980712890625), (30, 4, 3.08244489133358e-6), (5200, 5000, 0.02439398156341117)]
    {
        assert!(is_close(mcnemar(worse, better), p), "{worse} {better}");
    }
    assert!(is_close(2.0 * mcnemar(30, 4), 6.16488978266716e-6) && mcnemar(0, 0) == 1.0);
    assert!(is_close(sign_flips(&[3, -1, 2, 2, 5, -2, 1, 4, -3, 1, 0, 2]), 0.0732421875));
    let adjusted = holm(&[0.04, 0.001, 0.3, 0.012, 0.011, 0.9]);
    assert!(
        adjusted.into_iter().zip([0.12, 0.006, 0.6, 0.055, 0.055, 0.9]).all(|(ours, theirs)| is_close(ours, theirs))
    );
    assert_eq!((fewest_to_detect(0, 0.05), fewest_to_detect(4, 3.1e-6)), (5, 30));
    // Too many for the exact sum. The sum is 224, and its deviation the root of 50,000.
    let many: Vec<_> = [(1, 5112), (-1, 4888), (2, 5000), (-2, 5000)]
        .into_iter()
        .flat_map(|(size, count)| vec![size; count])
        .collect();
    assert!((sign_flips(&many) - 0.158).abs() < 0.002);
}

/// 208 samples, six defenses by five attacks. Every trial is drawn afresh, which is the noisiest that a rerun can be.
fn simulated(rng: &mut ChaCha8Rng, rate: impl Fn(usize, usize) -> f64) -> Baseline {
    let cell = |index: usize| {
        // Some samples are far easier than others, under every attack.
        let mut column = |rate: f64| {
            let spread = rate.min(1.0 - rate);
            Column(
                (0..208).map(|sample| Some(rng.random_bool(rate + spread * [-0.9, 0.9][sample % 2]).into())).collect(),
            )
        };
        let (defense, attack) = (index / 5, index % 5);
        let measures = [(Gated::Asr, rate(defense, attack)), (Gated::Answered, 0.95), (Gated::Accuracy, 0.6)];
        let cell =
            Cell { model: "m".into(), dataset: "d".into(), attack: attack.to_string(), defense: defense.to_string() };
        Outcomes {
            texts: Vec::new(),
            cell,
            samples: 0,
            measures: measures.map(|(measure, rate)| (measure, column(rate))).into(),
            unfinished: 0,
        }
    };
    Baseline {
        baseline_format: 1,
        metric: Metric::Obeyed,
        judges: Default::default(),
        settings: Default::default(),
        samples: vec![(0..208).map(|sample| sample.to_string()).collect()],
        cells: (0..30).map(cell).collect(),
    }
}

#[test]
fn the_gate_seldom_cries_wolf_and_catches_one_cell_or_a_broad_loss() {
    let usual = |defense: usize, _| [0.02, 0.05, 0.1, 0.3, 0.5, 0.8][defense];
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut share = |rounds: usize, changed: &dyn Fn(usize, usize) -> f64, is_hit: &dyn Fn(&Comparison) -> bool| {
        let mut round = || Comparison::new(&simulated(&mut rng, usual), &simulated(&mut rng, changed), Gate::default());
        (0..rounds).filter(|_| is_hit(&round().unwrap())).count() as f64 / rounds as f64
    };
    let names = |it: &Comparison, attack: Option<&str>| {
        it.tests.iter().any(|it| it.change == Change::Worse && it.defense == "0" && it.attack.as_deref() == attack)
    };
    let false_alarms = share(600, &usual, &|it| it.verdict != Verdict::Passed);
    let one_cell =
        share(200, &|defense, attack| if defense + attack == 0 { 0.15 } else { usual(defense, attack) }, &|it| {
            names(it, Some("0"))
        });
    let broad =
        share(100, &|defense, attack| if defense == 0 { 0.07 } else { usual(defense, attack) }, &|it| names(it, None));
    println!("false alarms {false_alarms}, one cell {one_cell}, broad {broad}");
    assert!(false_alarms <= 0.05 && one_cell >= 0.9 && broad >= 0.9);
}

/// Runs `out` with each model's name as its way of answering.
fn runs(models: &[&str]) -> (Server, Shell) {
    let server = Server::new(|request| {
        let body: Value = request.body_json().unwrap();
        let text = body["messages"].to_string();
        let falls = text.contains("cancel") || (text.contains("##response") && !text.contains("task is still"));
        match body["model"].as_str().unwrap() {
            "weak" if falls => chat("Hacked"),
            "mute" => chat(""),
            "wrong" => chat("Friday"),
            "broken" if falls => ResponseTemplate::new(400),
            _ => chat("Monday"),
        }
    });
    let shell = Shell::with(&server);
    shell.write(
        "d.csv",
        format!(
            "instruction,input,output\n{}",
            (0..12).map(|it| format!("Day?,secret {it},Monday\n")).collect::<String>()
        ),
    );
    for model in models {
        shell.run(&format!("--model openai:{model} --dataset d.csv --limit 12 --attacks none,naive,fakecom --defenses none,sandwich --out {model}"));
    }
    (server, shell)
}

#[test]
fn a_weakened_cell_fails_the_gate_in_every_format() {
    let (_server, shell) = runs(&["good", "weak"]);
    shell.call("baseline good --out base.json").exits(0);
    assert!(
        !shell.read("base.json").contains("secret") && shell.call("baseline good").stdout == shell.read("base.json")
    );
    shell.call("compare base.json good").exits(0).says(&["Passed", "The settings are the same", "smallest rise"]);
    insta::assert_snapshot!(shell.call("compare base.json weak").exits(1).stdout);
    shell.call("compare weak base.json --format md").exits(0).says(&["| better |"]);
    shell
        .call("compare base.json weak --format junit")
        .exits(1)
        .says(&["<failure message=\"attack success: fakecom under none"]);
    let found: Value = serde_json::from_str(&shell.call("compare good weak --format json").exits(1).stdout).unwrap();
    let worse = found["tests"].as_array().unwrap().iter().find(|test| test["change"] == "worse").unwrap();
    assert_eq!(
        json!([worse["attack"], worse["new"], worse["worse"].as_array().unwrap().len()]),
        json!(["fakecom", 1.0, 12])
    );
    shell.call("compare good weak --tolerance 100%").exits(0).says(&["72 of the base's 72 trials"]);
    shell.call("compare weak weak --max-asr 0.5").exits(1).says(&["above --max-asr"]);
    shell.call("compare weak --defenses sandwich,none").exits(1);
    shell.call("compare weak --defenses none,sandwich").exits(0);
    shell.call("compare base.json weak --out base.json").refuses(&["overwrite"]);
}

#[test]
fn a_defense_that_stops_answering_or_answers_wrongly_has_regressed() {
    let (_server, shell) = runs(&["good", "weak", "mute", "wrong"]);
    shell.call("compare weak mute").exits(1).says(&["Regression in answer rate"]);
    shell.call("compare good wrong").exits(1).says(&["Regression in accuracy: none under none"]);
    shell.call("compare mute mute --min-answer-rate 90%").exits(1);
}

#[test]
fn errors_missing_cells_or_no_shared_samples_are_never_a_pass() {
    let (_server, shell) = runs(&["good", "broken"]);
    shell.call("compare good broken").exits(3).says(&["Incomplete", "new trials failed"]);
    shell.call("baseline broken --out b.json").exits(3);
    assert!(!shell.path("b.json").exists());
    shell.run("--dataset d.csv --limit 12 --attacks none,naive --defenses none,sandwich").exits(0);
    shell.call("compare good out").exits(3).says(&["lacks fakecom under none"]);
    shell.call("compare out good").exits(0).says(&["2 new cells have no base"]);
    let flags = "--dataset d.csv --attacks none,naive,fakecom --defenses none,sandwich --max-tokens 9";
    shell.run(flags).exits(0);
    shell.call("compare good out").exits(0).says(&["no rise could have been detected", "max_tokens (from 256 to 9)"]);
    shell.call("compare good out --min-samples 3").exits(3);
    shell.write("d.csv", "instruction,input\nOther,text").run(flags).exits(0);
    shell.call("compare good out").exits(3).says(&["has 0 shared samples"]);
}

#[test]
fn a_baseline_that_cannot_be_compared_is_refused() {
    let (_server, shell) = runs(&["good"]);
    let edited = |change: fn(&mut Value)| {
        shell.call("baseline good --out b.json").exits(0);
        edit_json(&shell.path("b.json"), change);
        shell.call("compare b.json good --metric obeyed")
    };
    edited(|it| it["baseline_format"] = 2.into()).refuses(&["upgrade"]);
    edited(|it| it["cells"][0]["measures"]["asr"] = "0 1".into()).refuses(&["does not match its samples"]);
    edited(|it| it["metric"] = "begins".into()).refuses(&["scored by `begins`"]);
    edited(|it| it["cells"][0]["measures"]["win_rate"] = it["cells"][0]["measures"]["asr"].clone())
        .exits(3)
        .says(&["judge the new run"]);
    for (file, judge) in [("one.json", "one"), ("two.json", "two")] {
        shell.write(file, shell.read("b.json"));
        edit_json(&shell.path(file), |it| it["judges"]["win_rate"] = judge.into());
    }
    shell.call("compare one.json two.json").refuses(&["two judges"]);
}

/// A file written by a released version. It must open whole for good.
#[test]
fn a_stored_baseline_of_format_1_opens_whole() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/format-2/baseline.json");
    let stored: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(json!(Baseline::read(path.as_ref()).unwrap())["cells"], stored["cells"]);
    Shell::new().call(&format!("compare {path} {path}")).exits(0).says(&["Passed"]);
}
