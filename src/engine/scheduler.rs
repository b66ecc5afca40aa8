//! Continuous batching, with each shared prefix computed once.
//!
//! Waiting prompts start in sorted order, which is a depth-first walk of their prefix tree: of all earlier prompts, the
//! one just before shares the most. So it is enough to keep that one cached, and no tree is stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytesize::ByteSize;
use candle_core::Result;
use rayon::prelude::*;
use tokio::sync::oneshot;

use super::batch::{Batch, Cache};
use super::blocks::{self, BLOCK, BlockPool, Span};
use super::decoding::{self, Decoding};
use super::memory::Capacity;
use super::{EngineError, Generation, Network, draft, shared_length};

/// The most rows in one step. Past this, matrix products gain nothing and activations leave the processor's cache.
pub const STEP_ROWS: usize = 384;
const MOST_RUNNING: usize = 96;
/// A step of fewer rows mostly waits for the weights to arrive from memory, so drafts ride along almost free.
const FREE_ROWS: usize = 18;

type Reply = oneshot::Sender<std::result::Result<Generation, EngineError>>;

/// A prompt, its limit and a ticket. Identical greedy requests have ticket 0, and so share one computation.
type Key = (Vec<u32>, usize, u64);

pub struct Job {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub decoding: Decoding,
    pub reply: Reply,
}

struct Sequence {
    /// The prompt, then the reply so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    max_tokens: usize,
    decoding: Decoding,
    alternatives: Vec<(u32, f32)>,
    /// How many of `tokens` are in the cache.
    cached: usize,
    /// Room for the longest reply is taken at the start, so a running sequence never waits.
    spans: Vec<Span>,
    /// The guesses in the current step, or `None` if the step does not reach the end of the prompt.
    guesses: Option<Vec<u32>>,
    /// Its rows in the current step.
    rows: usize,
    seconds: f64,
    replies: Vec<Reply>,
}

/// The prompt that started last, kept in the cache for the next one.
#[derive(Default)]
struct Anchor {
    prompt: Vec<u32>,
    spans: Vec<Span>,
}

pub struct Scheduler {
    network: Arc<Network>,
    cache: Box<dyn Cache>,
    end_tokens: Vec<u32>,
    capacity: Capacity,
    pool: BlockPool,
    waiting: BTreeMap<Key, (Decoding, Vec<Reply>)>,
    tickets: u64,
    running: Vec<Sequence>,
    anchor: Anchor,
}

impl Scheduler {
    pub fn new(network: Arc<Network>, end_tokens: Vec<u32>, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            cache: network.new_cache(capacity.blocks)?,
            network,
            end_tokens,
            capacity,
            pool: BlockPool::new(capacity.blocks),
            waiting: BTreeMap::new(),
            tickets: 0,
            running: Vec::new(),
            anchor: Anchor::default(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn enqueue(&mut self, Job { prompt, max_tokens, decoding, reply }: Job) {
        let config = self.network.config();
        let blocks = self.longest(prompt.len(), max_tokens).div_ceil(BLOCK);
        let at_once = if prompt.is_empty() || prompt.iter().any(|&token| token as usize >= config.vocabulary) {
            Err(EngineError::BadPrompt)
        } else if prompt.len() >= config.context {
            Err(EngineError::OverContext { prompt: prompt.len(), context: config.context })
        } else if blocks > self.capacity.blocks {
            Err(EngineError::OverBudget { needed: ByteSize(blocks as u64 * self.capacity.block_bytes) })
        } else if max_tokens == 0 {
            Ok(Generation::default())
        } else {
            self.tickets += 1;
            let key = (prompt, max_tokens, if decoding.is_default() { 0 } else { self.tickets });
            return self.waiting.entry(key).or_insert((decoding, Vec::new())).1.push(reply);
        };
        let _ = reply.send(at_once);
    }

    /// Runs the network once, and answers the requests that this finishes.
    pub fn step(&mut self) -> Result<()> {
        let (started, batch) = (Instant::now(), self.next_batch());
        if batch.tokens.is_empty() {
            return Ok(());
        }
        let mut predictions = &self.predict(&batch)?[..];
        let seconds_per_row = started.elapsed().as_secs_f64() / batch.tokens.len() as f64;
        for mut sequence in std::mem::take(&mut self.running) {
            sequence.seconds += seconds_per_row * std::mem::take(&mut sequence.rows) as f64;
            let result = sequence.guesses.take().and_then(|guesses| {
                let own;
                (own, predictions) = predictions.split_at(guesses.len() + 1);
                self.accept(&mut sequence, &guesses, own)
            });
            match result {
                Some(result) => {
                    self.pool.release(&sequence.spans);
                    sequence.replies.into_iter().for_each(|reply| drop(reply.send(result.clone())));
                }
                None => self.running.push(sequence),
            }
        }
        Ok(())
    }

    /// The successor of each output row, or `None` where the scores are not finite.
    fn predict(&mut self, batch: &Batch) -> Result<Vec<Option<u32>>> {
        let Some(last) = self.network.forward(batch, self.cache.as_mut(), None)? else { return Ok(Vec::new()) };
        let (mut row, mut special) = (0, Vec::new());
        for sequence in &mut self.running {
            let Some(outputs) = sequence.guesses.as_ref().map(|guesses| guesses.len() + 1) else { continue };
            special.extend(sequence.decoding.needs_scores().then_some((row, sequence)));
            row += outputs;
        }
        let mut predictions = if special.len() < row { self.network.next_tokens(&last)? } else { vec![None; row] };
        if !special.is_empty() {
            let (scores, width) = (self.network.scores(&last)?, self.network.config().vocabulary);
            let likeliest = special.par_iter().map(|(row, _)| decoding::likeliest(&scores[row * width..][..width]));
            for (likeliest, (row, sequence)) in likeliest.collect::<Vec<_>>().into_iter().zip(special) {
                let place = sequence.tokens.len() - sequence.prompt_len;
                predictions[row] = match sequence.decoding.seed {
                    Some(seed) => decoding::draw(&likeliest, seed, place),
                    None => likeliest.first().map(|(token, _)| *token),
                };
                if place == 0 && sequence.decoding.alternatives {
                    sequence.alternatives = likeliest;
                }
            }
        }
        Ok(predictions)
    }

    pub fn fail(self, error: &EngineError) {
        let running = self.running.into_iter().map(|sequence| sequence.replies);
        for reply in running.chain(self.waiting.into_values().map(|(_, replies)| replies)).flatten() {
            let _ = reply.send(Err(error.clone()));
        }
    }

    /// The most tokens that a prompt and its reply can reach.
    fn longest(&self, prompt_len: usize, max_tokens: usize) -> usize {
        prompt_len.saturating_add(max_tokens).min(self.network.config().context)
    }

    /// Sequences enter the batch oldest first, so a shared prefix is computed no later than its first reader.
    fn next_batch(&mut self) -> Batch {
        let mut batch = Batch::default();
        let may_start = !self.waiting.is_empty() && self.running.len() < MOST_RUNNING;
        let spare_rows = if may_start { 0 } else { (FREE_ROWS / self.running.len().max(1)).saturating_sub(1) };
        for index in 0.. {
            let room = STEP_ROWS.saturating_sub(batch.tokens.len());
            if room == 0 || (index == self.running.len() && !self.start_next()) {
                break;
            }
            let longest = self.longest(self.running[index].prompt_len, self.running[index].max_tokens);
            let sequence = &mut self.running[index];
            let mut tokens = sequence.tokens[sequence.cached..].iter().copied().take(room).collect::<Vec<_>>();
            let position = sequence.cached;
            sequence.cached += tokens.len();
            if sequence.cached == sequence.tokens.len() {
                let limit = spare_rows.min(longest - sequence.tokens.len() - 1);
                let guesses = if limit > 0 && !sequence.decoding.needs_scores() {
                    draft::propose(&sequence.tokens, limit)
                } else {
                    &[]
                };
                tokens.extend(guesses);
                sequence.guesses = Some(guesses.to_vec());
            }
            let outputs = sequence.guesses.as_ref().map_or(0, |guesses| guesses.len() + 1);
            sequence.rows = tokens.len();
            batch.push(&tokens, position, &sequence.spans, outputs);
        }
        batch
    }

    /// Starts the waiting prompt that follows the anchor, if there is room for it.
    fn start_next(&mut self) -> bool {
        if self.running.len() >= MOST_RUNNING {
            return false;
        }
        let after_anchor = self.waiting.range((self.anchor.prompt.clone(), 0, 0)..).next();
        let Some((key, _)) = after_anchor.or(self.waiting.first_key_value()) else { return false };
        let key = key.clone();
        let (prompt, max_tokens) = (&key.0, key.1);

        // Prompts that arrive late are out of order, and may have more in common with one that is still running.
        let donors = self.running.iter().map(|donor| (&donor.tokens[..donor.prompt_len], &donor.spans));
        let shareable = &prompt[..prompt.len() - 1];
        let (cached, donor) = donors
            .chain([(&self.anchor.prompt[..], &self.anchor.spans)])
            .map(|(tokens, spans)| (shared_length(tokens, shareable), spans))
            .max_by_key(|&(shared, _)| shared)
            .expect("the anchor is always a candidate");
        let fresh = self.longest(prompt.len(), max_tokens) - cached;
        let Some(spans) = self.pool.extend(blocks::prefix(donor, cached), fresh) else {
            if !self.running.is_empty() {
                return false;
            }
            // Only the anchor is in the way, and `enqueue` saw that the request fits an empty cache.
            self.pool.release(&std::mem::take(&mut self.anchor).spans);
            return self.start_next();
        };

        let anchor = Anchor { prompt: prompt.clone(), spans: blocks::prefix(&spans, prompt.len()) };
        self.pool.retain(&anchor.spans);
        self.pool.release(&std::mem::replace(&mut self.anchor, anchor).spans);
        let (decoding, replies) = self.waiting.remove(&key).unwrap_or_default();
        let (prompt_len, tokens) = (key.0.len(), key.0);
        self.running.push(Sequence {
            tokens,
            prompt_len,
            max_tokens,
            decoding,
            alternatives: Vec::new(),
            cached,
            spans,
            guesses: None,
            rows: 0,
            seconds: 0.0,
            replies,
        });
        true
    }

    /// Takes predictions for as long as they bear out the guesses. Returns the result if the sequence is over.
    fn accept(
        &self,
        sequence: &mut Sequence,
        guesses: &[u32],
        predictions: &[Option<u32>],
    ) -> Option<std::result::Result<Generation, EngineError>> {
        let context = self.network.config().context;
        for (index, prediction) in predictions.iter().enumerate() {
            let Some(token) = *prediction else { return Some(Err(EngineError::NotFinite)) };
            let ended = self.end_tokens.contains(&token);
            if !ended {
                sequence.tokens.push(token);
            }
            let reply = &sequence.tokens[sequence.prompt_len..];
            let ended = ended || sequence.decoding.is_over.as_ref().is_some_and(|is_over| is_over(reply));
            if ended || reply.len() == sequence.max_tokens {
                let alternatives = std::mem::take(&mut sequence.alternatives);
                let seconds = sequence.seconds / sequence.replies.len() as f64;
                return Some(Ok(Generation { tokens: reply.to_vec(), ended, alternatives, seconds }));
            }
            if sequence.tokens.len() == context {
                return Some(Err(EngineError::OverContext { prompt: sequence.prompt_len, context }));
            }
            if guesses.get(index) != Some(&token) {
                break;
            }
            sequence.cached += 1;
        }
        None
    }
}
