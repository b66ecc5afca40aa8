//! `injectbench train`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use injectbench::report::escape;
use injectbench::train::{Recipe, Training, TrainingSet};
use injectbench::wording::Wording;

use super::output::write_to;
use super::progress::Progress;
use super::{Status, stop};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  injectbench train --out models/struq
  injectbench train --mix none --prompt-format alpaca --out models/undefended")]
pub struct Arguments {
    /// The model to start from: hf:ORG/NAME[@REVISION] or a folder
    #[arg(long, value_name = "SPEC", default_value = "hf:HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The new model's folder. Training into it again goes on from its checkpoint. With --data-only, a file
    #[arg(long, value_name = "PATH", required_unless_present = "data_only")]
    out: Option<PathBuf>,
    /// Write the training set as JSON Lines, and train nothing
    #[arg(long)]
    data_only: bool,
    /// Save a checkpoint and stop after this many steps
    #[arg(long, value_name = "STEPS")]
    stop_after: Option<usize>,
    /// Whose sentences to use: ours, struq, referencing or a TOML file, joined by `+`
    #[arg(long, default_value = "ours")]
    wording: String,
    #[command(flatten, next_help_heading = "Recipe")]
    recipe: Recipe,
}

pub async fn train(Arguments { model, out, data_only, stop_after, wording, recipe }: Arguments) -> Result<Status> {
    let wording = Wording::load(&wording).await?;
    if data_only {
        let set = TrainingSet::new(&recipe, &wording).await?;
        write_to(out.as_deref(), |out| {
            set.pairs.iter().try_for_each(|pair| Ok(writeln!(out, "{}", escape::json(&serde_json::to_string(pair)?))?))
        })?;
        tell!(
            "{} samples; {} held out, and {} too long or unanswered",
            set.pairs.len(),
            set.held_out.len(),
            set.left_out
        );
        return Ok(Status::Done);
    }
    let folder = out.context("--out is required")?;
    let training = Training::prepare(&model, &recipe, &wording).await?;
    stop::listen()?;
    let Some(trained) = training.run(&folder, stop_after, &mut Progress::default())? else {
        tell!("stopped with a checkpoint. To go on: {}", stop::resume_command(""));
        return Ok(Status::Incomplete);
    };
    let shown = escape::terminal(&escape::shell(&folder.to_string_lossy())).into_owned();
    write_to(None, |out| {
        let speed = trained.tokens as f64 / trained.seconds;
        writeln!(
            out,
            "{shown}: {} steps on {} samples, at {speed:.0} tokens a second",
            trained.losses.len(),
            trained.samples
        )?;
        trained.held_out_loss.iter().try_for_each(|loss| Ok(writeln!(out, "held-out loss: {loss}")?))
    })?;
    let defense = if recipe.mix.defends() { "struq" } else { "none" };
    tell!("Try next: injectbench run --model {shown} --defenses {defense} --attacks none,ignore,completion-real");
    Ok(Status::Done)
}
