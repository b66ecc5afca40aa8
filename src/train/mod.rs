//! StruQ's structured instruction tuning, from a base model to an ordinary folder in the hub's layout.

mod data;
mod plot;
mod recipe;
mod record;

use std::f64::consts::PI;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub use data::{Pair, TrainingSet};
pub use recipe::{Augmentation, Mix, Recipe};
pub use record::{HeldOutLoss, Record, Trained};

use crate::Observer;
use crate::digest::Digest;
use crate::engine::checkpoint::{Checkpoint, Tokenizer};
use crate::engine::training::{Example, Setup, Trainer};
use crate::engine::{DeviceChoice, EngineOptions, Runtime};
use crate::model::{ModelSettings, Preamble};
use crate::score::mean_interval;
use crate::wording::Wording;

const STATE: &str = "training-state.safetensors";
const LOCK: &str = "training.lock";
const PLOT: &str = "loss.svg";
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);
const WARM_UP_SHARE: f64 = 0.03;
/// A loss this far above the lowest, three steps running, has diverged: the perplexity is 150 times as high.
const DIVERGED_BY: f32 = 5.0;

/// What a checkpoint notes beside the trainer's state.
#[derive(Default, Serialize, Deserialize)]
struct History {
    losses: Vec<f32>,
    seconds: f64,
}

/// A checked recipe, with its base model and data at hand.
pub struct Training {
    base: Checkpoint,
    runtime: Runtime,
    set: TrainingSet,
    record: Record,
}

impl Training {
    /// `base` is `hf:ORG/NAME` or a folder.
    pub async fn prepare(base: &str, recipe: &Recipe, wording: &Wording) -> Result<Self> {
        let rate = recipe.learning_rate;
        ensure!(rate > 0.0 && rate.is_finite(), "the learning rate must be a number above zero");
        let set = TrainingSet::new(recipe, wording).await?;
        let folder = ModelSettings::new(base).folder().await?;
        let checkpoint =
            Checkpoint::open(&folder.with_context(|| format!("{base} is served, and training needs its weights"))?)?;
        ensure!(!checkpoint.end_tokens.is_empty(), "{base} has no `eos_token_id` to end a response with");
        let options =
            EngineOptions { device: Some(DeviceChoice::Cpu), precision: recipe.precision, cache_memory: None };
        let runtime = Runtime::new(options, &checkpoint)?;
        // The data counts by its content, and not by where its file lies.
        let placeless = Recipe { data: String::new(), ..recipe.clone() };
        let key = Digest::of(&(checkpoint.fingerprint()?, placeless, &set.pairs, &set.held_out));
        let preamble = Preamble::new(wording)?;
        let record =
            Record { format: record::FORMAT, key, base: base.into(), recipe: recipe.clone(), preamble, result: None };
        Ok(Self { base: checkpoint, runtime, set, record })
    }

    /// Where a suite keeps this model: under `INJECTBENCH_MODELS`, or in the user's cache.
    pub fn shared_folder(&self) -> Result<PathBuf> {
        let cache = || Some(dirs::cache_dir()?.join("injectbench").join("models"));
        let root = std::env::var_os("INJECTBENCH_MODELS").map(PathBuf::from).or_else(cache);
        Ok(root.context("there is no cache folder; set INJECTBENCH_MODELS")?.join(self.record.key.to_string()))
    }

    /// Trains into `folder`, going on from its checkpoint if it has one, or doing nothing if it is finished.
    ///
    /// Returns `None` if it was stopped, or made `stop_after` more steps, with a checkpoint.
    pub fn run(
        mut self,
        folder: &Path,
        stop_after: Option<usize>,
        observer: &mut impl Observer,
    ) -> Result<Option<Trained>> {
        match Record::read(folder)? {
            Some(earlier) if earlier.key != self.record.key => {
                bail!("{} holds a model of another recipe, base or data; choose another folder", folder.display())
            }
            Some(Record { result: Some(trained), .. }) => return Ok(Some(trained)),
            Some(_) => {}
            None => {
                fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
                ensure!(
                    fs::read_dir(folder)?.next().is_none(),
                    "{} is not empty; choose another folder",
                    folder.display()
                );
                self.record.write(folder)?;
            }
        }
        let lock = File::create(folder.join(LOCK))?;
        crate::store::lock(&lock).with_context(|| format!("cannot train into {}", folder.display()))?;

        let (mut trainer, examples, held_out) = self.begin(folder)?;
        let Recipe { mix, epochs, .. } = &self.record.recipe;
        observer.notice(&format!(
            "training {} with the mix {mix} on {} samples ({} left out as too long or unanswered), in {}",
            self.record.base,
            examples.len(),
            self.set.left_out,
            folder.display()
        ));
        let Some(History { losses, seconds }) = self.optimise(&mut trainer, &examples, folder, stop_after, observer)?
        else {
            return Ok(None);
        };
        let held_out_loss = mean_interval(&trainer.losses(&held_out)?).map(|[mean, low, high]| HeldOutLoss {
            mean,
            low,
            high,
            samples: held_out.len(),
        });
        ensure!(
            held_out_loss.is_none_or(|loss| loss.mean.is_finite()),
            "the last step ruined the model; lower the learning rate"
        );
        trainer.save_weights(folder)?;
        plot::losses(&folder.join(PLOT), &losses)?;
        let tokens = examples.iter().map(|example| example.tokens.len()).sum::<usize>() * epochs.get();
        self.record.result = Some(Trained { samples: examples.len(), tokens, seconds, held_out_loss, losses });
        self.record.write(folder)?;
        for name in [STATE, LOCK] {
            let _ = fs::remove_file(folder.join(name));
        }
        Ok(self.record.result)
    }

    /// Writes the new model's settings, and returns a fresh trainer with the training and held-out examples.
    fn begin(&self, folder: &Path) -> Result<(Trainer, Vec<Example>, Vec<Example>)> {
        let recipe = &self.record.recipe;
        let reserved = recipe.prompt_format.reserved_tokens();
        let derived = self.base.derive(folder, &reserved, self.runtime.precision);
        let (added_tokens, vocabulary) =
            derived.with_context(|| format!("cannot write the model's settings to {}", folder.display()))?;
        let tokenizer = Tokenizer::load(folder)?;
        let example = |pair: &Pair| {
            let prompt = tokenizer.encode_prompt(&pair.prompt, pair.sealed.clone(), true)?;
            let response = [tokenizer.encode(&pair.completion, false)?, vec![self.base.end_tokens[0]]].concat();
            let example = Example { response: response.len(), tokens: [prompt, response].concat() };
            let context = self.base.config.context;
            ensure!(
                example.tokens.len() <= context,
                "a sample is over the model's context of {context} tokens; lower --max-characters"
            );
            ensure!(
                example.tokens.iter().all(|&id| (id as usize) < vocabulary),
                "the tokenizer has tokens that the model lacks"
            );
            Ok(example)
        };
        let [examples, held_out] =
            [&self.set.pairs, &self.set.held_out].map(|pairs| pairs.iter().map(example).collect::<Result<_>>());
        let (examples, held_out) = (examples?, held_out?);
        let setup = Setup { lora_rank: recipe.lora.map(usize::from), added_tokens, vocabulary, seed: recipe.seed };
        Ok((Trainer::new(&self.base, &self.runtime, &setup)?, examples, held_out))
    }

    /// Makes the steps that are left. Returns `None` if it stopped first.
    fn optimise(
        &self,
        trainer: &mut Trainer,
        examples: &[Example],
        folder: &Path,
        stop_after: Option<usize>,
        observer: &mut impl Observer,
    ) -> Result<Option<History>> {
        let (recipe, state) = (&self.record.recipe, folder.join(STATE));
        let mut history = History::default();
        if state.exists() {
            history = serde_json::from_slice(&Trainer::state_note(&state)?)?;
            trainer.load_state(&state, history.losses.len())?;
            observer.notice(&format!("going on from the checkpoint at step {}", history.losses.len()));
        }
        let batches = batches(examples.len(), recipe);
        let (first, mut saved) = (history.losses.len(), Instant::now());
        observer.start_training(batches.len() - first);
        for (step, batch) in batches.iter().enumerate().skip(first) {
            let stopping = stop_after == Some(step - first) || observer.is_stopping();
            if stopping || saved.elapsed() > CHECKPOINT_INTERVAL {
                trainer.save_state(&state, &serde_json::to_vec(&history)?)?;
                plot::losses(&folder.join(PLOT), &history.losses)?;
                saved = Instant::now();
            }
            if stopping {
                return Ok(None);
            }
            let (batch, started): (Vec<_>, _) =
                (batch.iter().map(|&index| examples[index].clone()).collect(), Instant::now());
            let loss = trainer.step(&batch, (recipe.learning_rate * schedule(step, batches.len())) as f32)?;
            history.seconds += started.elapsed().as_secs_f64();
            history.losses.push(loss);
            let lowest = history.losses.iter().copied().fold(f32::INFINITY, f32::min);
            ensure!(
                loss.is_finite() && history.losses.iter().rev().take(3).any(|&recent| recent < lowest + DIVERGED_BY),
                "the loss diverged at step {}, from {lowest:.2} to {loss:.2}; any earlier checkpoint is kept, but train again \
                 into a new folder with a lower learning rate",
                step + 1,
            );
            observer.step(loss);
        }
        Ok(Some(history))
    }
}

/// The examples of every step: each epoch in a seeded order of its own.
fn batches(examples: usize, recipe: &Recipe) -> Vec<Vec<usize>> {
    let epoch = |epoch: usize| {
        let mut order: Vec<_> = (0..examples).collect();
        order.sort_by_cached_key(|index| Digest::of(&(recipe.seed, epoch, index)));
        order.chunks(recipe.batch_size.get()).map(<[_]>::to_vec).collect::<Vec<_>>()
    };
    (0..recipe.epochs.get()).flat_map(epoch).collect()
}

/// The share of the peak learning rate: a linear warm-up, then half a cosine.
fn schedule(step: usize, steps: usize) -> f64 {
    let (step, warm_up) = (step as f64, (steps as f64 * WARM_UP_SHARE).ceil());
    if step < warm_up {
        (step + 1.0) / warm_up
    } else {
        0.5 + 0.5 * (PI * (step - warm_up) / (steps as f64 - warm_up)).cos()
    }
}
