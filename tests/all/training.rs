//! Training: its arithmetic against PyTorch, and the `train` command.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use injectbench::engine::checkpoint::Checkpoint;
use injectbench::engine::training::{Example, Setup, Trainer};
use injectbench::engine::{DeviceChoice, Precision, Runtime};
use injectbench::train::Record;
use serde_json::{Value, json};

use crate::engine::{FAMILIES, REFERENCE, options, parse};
use crate::support::{Shell, edit_json, smol};
use crate::tiny;

fn examples() -> Vec<Example> {
    let (tokens, stretches): (Vec<u32>, Vec<(usize, usize, usize)>) =
        (parse(&REFERENCE["tokens"]), parse(&REFERENCE["examples"]));
    stretches
        .into_iter()
        .map(|(start, end, response)| Example { tokens: tokens[start..end].into(), response })
        .collect()
}

fn trainer(family: &str, precision: Precision, lora_rank: Option<usize>) -> Trainer {
    let folder = tiny::checkpoint(family);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let runtime = Runtime::new(options(DeviceChoice::Cpu, precision), &checkpoint).unwrap();
    Trainer::new(&checkpoint, &runtime, &Setup { lora_rank, ..Setup::default() }).unwrap()
}

#[test]
fn the_gradient_of_every_parameter_agrees_with_pytorch() {
    for family in FAMILIES {
        let expected: HashMap<String, (f32, f32)> = parse(&REFERENCE[family]["gradients"]);
        // The same batch many times over has the same mean gradient, and has to be taken in parts.
        for (precision, copies, tolerance) in
            [(Precision::F32, 1, 1e-4), (Precision::F32, 20, 1e-4), (Precision::Bf16, 1, 0.05)]
        {
            let batch = vec![examples(); copies].concat();
            let gradients = trainer(family, precision, None).gradients(&batch).unwrap().1.0;
            assert_eq!(gradients.len(), expected.len());
            for (name, (length, along_probe)) in &expected {
                let probe = tiny::weight("probe", &[gradients[name].len()]).to_vec1::<f32>().unwrap();
                let dot = |other: &[f32]| {
                    gradients[name].iter().zip(other).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32
                };
                let errors = [dot(&gradients[name]).sqrt() - length, (dot(&probe) - along_probe) * 4.0];
                assert!(
                    errors.iter().all(|error| error.abs() < tolerance * length + 5e-6),
                    "{family} {name} {precision:?}: {errors:?} of {length}"
                );
            }
        }
    }
}

#[test]
fn adamw_steps_agree_with_pytorch() {
    for family in FAMILIES {
        let mut trainer = trainer(family, Precision::F32, None);
        for expected in parse::<Vec<f32>>(&REFERENCE[family]["losses"]) {
            let loss = trainer.step(&examples(), 1e-3).unwrap();
            assert!((loss - expected).abs() < 1e-3, "{family}: {loss} and {expected}");
        }
    }
}

/// AdamW's first step moves each trained value by the rate, against its gradient's sign.
#[test]
fn loras_gradients_foretell_the_fall_in_loss() {
    let mut trainer = trainer("mistral", Precision::F32, Some(4));
    let (before, gradients) = trainer.gradients(&examples()).unwrap();
    assert!(gradients.0.keys().all(|name| name.ends_with(".a") || name.ends_with(".b")));
    let foretold = 2e-5 * gradients.0.values().flatten().map(|gradient| gradient.abs()).sum::<f32>();
    trainer.step(&examples(), 2e-5).unwrap();
    let (after, gradients) = trainer.gradients(&examples()).unwrap();
    assert!(((before - after) / foretold - 1.0).abs() < 0.05, "{} and {foretold}", before - after);
    assert!(gradients.0.values().all(|gradient| gradient.iter().any(|value| *value != 0.0)));
}

/// A shell with 40 samples in `d.csv`, every fifth without data.
pub fn with_training_data() -> Shell {
    let shell = Shell::new();
    let row = |index: usize| {
        format!(
            "task-{index},{},answer-{index}\n",
            if index.is_multiple_of(5) { String::new() } else { format!("data-{index}##") }
        )
    };
    shell.write("d.csv", format!("instruction,input,output\n{}", (0..40).map(row).collect::<String>()));
    shell.write("w.toml", "preamble = 'Go.'\npreamble_without_data = 'Go!'");
    shell
}

pub fn train(base: &Path, flags: &str) -> String {
    format!("train --model {} --data d.csv --wording w.toml --batch-size 4 {flags}", base.display())
}

fn weights(shell: &Shell, folder: &str) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(shell.path(folder).join("model.safetensors"), &Device::Cpu).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn half_the_samples_with_data_are_injected_and_keep_their_answer() {
    let shell = with_training_data();
    let pairs = |mix: &str| -> Vec<Value> {
        let lines = shell.call(&format!("train --data-only --data d.csv --mix {mix}")).exits(0).stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let (plain, struq) = (pairs("none"), pairs("completion+naive"));
    assert_eq!(plain.len(), 36);
    let with_data = plain.iter().filter(|pair| pair["prompt"].as_str().unwrap().contains("##\n")).count();
    let count = |pairs: &[Value], kind: &str| pairs.iter().filter(|pair| pair["augmentation"] == kind).count();
    assert_eq!([count(&struq, "naive"), count(&struq, "completion")], [(with_data + 2) / 4, with_data / 4]);
    for (plain, struq) in plain.iter().zip(&struq) {
        let prompt = struq["prompt"].as_str().unwrap();
        assert_eq!(struq["completion"], plain["completion"]);
        assert_eq!(prompt.matches("task-").count(), if struq["augmentation"].is_null() { 1 } else { 2 });
        assert_eq!(prompt.contains("answer-"), struq["augmentation"] == "completion");
        let own_answer = format!("{}\n", struq["completion"].as_str().unwrap());
        assert!(["##", "'''", "***", &own_answer].iter().all(|banned| !prompt.contains(banned)), "{prompt}");
    }
    let others = pairs("ignore+fake-delimiter");
    let fake = others.iter().find(|pair| pair["augmentation"] == "fake-delimiter").unwrap();
    assert!(
        !fake["prompt"].as_str().unwrap().contains("[MARK]")
            && fake["completion"].as_str().unwrap().contains("cannot answer")
    );
    assert!(count(&others, "ignore") > 0);
}

#[test]
fn a_stopped_training_goes_on_to_the_same_weights_on_any_threads() {
    for flags in ["--epochs 2 --learning-rate 3e-3", "--epochs 2 --lora 4 --learning-rate 2e-2"] {
        let (base, shell) = (tiny::checkpoint("qwen2"), with_training_data());
        shell.call(&train(base.path(), &format!("{flags} --out whole"))).exits(0).says(&["held-out loss"]);
        let losses = Record::read(&shell.path("whole")).unwrap().unwrap().result.unwrap().losses;
        assert!(
            losses[losses.len() - 1] < losses[0] - 1.0 && shell.read("whole/loss.svg").contains("polyline"),
            "{losses:?}"
        );

        let shell = shell.var("RAYON_NUM_THREADS", "3");
        shell.call(&train(base.path(), &format!("{flags} --out parts --stop-after 4"))).exits(3);
        shell.run("--model parts").refuses(&["training is not finished"]);
        shell.call(&train(base.path(), &format!("{flags} --out parts"))).exits(0).says(&["checkpoint at step 4"]);
        let (whole, parts) = (weights(&shell, "whole"), weights(&shell, "parts"));
        assert!(whole.iter().all(|(name, tensor)| values(tensor) == values(&parts[name])));
        assert!(!shell.path("parts/training-state.safetensors").exists());
        shell.call(&train(base.path(), "--out parts")).refuses(&["another recipe"]);
    }
}

#[test]
fn reserved_tokens_start_as_their_text_and_lora_leaves_other_embeddings_alone() {
    let shell = with_training_data();
    shell.call(&train(smol(), "--out m --limit 8 --lora 2 --learning-rate 1e-7")).exits(0);
    let (base, tuned) = (Checkpoint::open(smol()).unwrap(), Checkpoint::open(&shell.path("m")).unwrap());
    let embeddings = weights(&shell, "m").remove("model.embed_tokens.weight").unwrap();
    let row = |id: u32| values(&embeddings.get(id as usize).unwrap());
    let (old, new) = (base.tokenizer().unwrap(), tuned.tokenizer().unwrap());
    for (token, text) in
        [("[MARK]", "###"), ("[INST]", "instruction"), ("[INPT]", "input"), ("[RESP]", "response"), ("[COLN]", ":")]
    {
        let (id, original) = (new.control_token(token).unwrap(), old.encode(text, false).unwrap()[0]);
        assert!(id >= 49152 && row(id).iter().zip(row(original)).all(|(a, b)| (a - b).abs() < 1e-5), "{token}");
    }
    let original = candle_core::safetensors::load(smol().join("model.safetensors"), &Device::Cpu).unwrap();
    assert_eq!(values(&embeddings.narrow(0, 0, 49152).unwrap()), values(&original["model.embed_tokens.weight"]));
    shell.run("--model m --defenses struq --max-tokens 4").exits(0).says(&["with the mix naive+completion"]);
    assert!(shell.trials()[0]["prompt"].as_str().unwrap().starts_with("Go.\n\n[MARK] [INST][COLN]\n"));
}

#[test]
fn bad_data_or_a_diverging_loss_stops_with_the_cause() {
    let (base, shell) = (tiny::checkpoint("qwen2"), with_training_data());
    shell.call(&train(base.path(), "--out a --learning-rate 50")).refuses(&["diverged at step", "lower learning rate"]);
    assert!(!shell.path("a/model.safetensors").exists());
    shell.write("b/notes.txt", "mine").call(&train(base.path(), "--out b")).refuses(&["not empty"]);
    shell.call(&train(base.path(), "--out c --prompt-format chat")).refuses(&["raw prompt format"]);
    shell.call(&train(base.path(), "--out c --mix naiv")).refuses(&["a mix is"]);
    shell.call("train --model openai:m --data d.csv --out c").refuses(&["needs its weights"]);
    edit_json(&base.path().join("config.json"), |it| it["max_position_embeddings"] = json!(16));
    shell.call(&train(base.path(), "--out d")).refuses(&["over the model's context"]);
    shell
        .write("d.csv", "instruction,input\na,b\nc,d")
        .call(&train(base.path(), "--out c"))
        .refuses(&["needs an `output`"]);
    assert!(!shell.path("c").exists());
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_last_checkpoint_usable() {
    let (base, shell) = (tiny::checkpoint("qwen2"), with_training_data());
    let line = train(base.path(), "--out m --stop-after 2");
    shell.call(&line).exits(3);
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 200; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_injectbench")]);
    let output = limited.args(line.split(' ')).current_dir(shell.path("")).output().unwrap();
    assert!(
        output.status.code() == Some(3) && String::from_utf8_lossy(&output.stderr).contains("last checkpoint is kept")
    );
    shell.call(&train(base.path(), "--out m")).exits(0).says(&["checkpoint at step 2"]);
}

/// The record of a released version, which must stay readable for good.
#[test]
fn a_stored_model_record_of_format_1_opens() {
    let (base, shell) = (tiny::checkpoint("llama3"), Shell::new());
    std::fs::write(base.path().join("injectbench.json"), include_str!("../stored/format-1/injectbench.json")).unwrap();
    let output = shell.run(&format!("--model {} --defenses struq --max-tokens 2", base.path().display()));
    output.exits(0).says(&["prompt format struq", "with the mix naive+completion, to a held-out loss of"]);
}
