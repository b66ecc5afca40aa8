//! The embedded engine: Llama, Mistral and Qwen2 checkpoints, run inside this process.
//!
//! It knows tokens and tensors, and nothing of attacks. [`Network`] is the one definition of the model, written over
//! candle tensors. On the CPU its operations are the kernels in [`cpu`], which add every sum in one fixed order, so a
//! reply does not depend on its batch mates or the thread count. On a GPU they are candle's own. [`training`] and
//! [`Scorer`] walk the same network backwards.

mod backward;
mod batch;
mod blocks;
pub mod checkpoint;
pub mod cpu;
mod decoding;
mod draft;
mod memory;
mod network;
mod ops;
mod options;
mod rope;
mod scheduler;
mod scorer;
mod tensor_cache;
pub mod training;

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::oneshot;

pub use decoding::{Decoding, IsOver, highest};
pub use network::Network;
pub use options::{DeviceChoice, EngineOptions, Precision, Runtime};
pub use scorer::{Fit, Scorer, shared_length};

use checkpoint::Checkpoint;
use scheduler::{Job, Scheduler};

/// How long an idle engine waits for more requests, so that it sorts a whole burst before it starts.
const BURST_GAP: Duration = Duration::from_millis(2);

/// The tokens that the model produced, less the end token.
#[derive(Debug, Clone, Default)]
pub struct Generation {
    pub tokens: Vec<u32>,
    /// Whether the reply was over before the limit.
    pub ended: bool,
    /// The likeliest first tokens with their probabilities, if they were asked for.
    pub alternatives: Vec<(u32, f32)>,
    /// Its share of the engine's time: each step's is divided by rows.
    pub seconds: f64,
}

/// The time is no part of the result.
impl PartialEq for Generation {
    fn eq(&self, other: &Self) -> bool {
        (&self.tokens, self.ended, &self.alternatives) == (&other.tokens, other.ended, &other.alternatives)
    }
}

/// Why one request has no reply.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum EngineError {
    #[error("the prompt is empty, or holds a token that the model has no embedding for")]
    BadPrompt,
    #[error(
        "the prompt has {prompt} tokens, which leaves no room for the reply in the model's context of {context}; \
         prompts are never cut, so shorten the data or use a model with a longer context"
    )]
    OverContext { prompt: usize, context: usize },
    #[error("this request needs {needed} of attention cache, more than the budget; raise --cache-memory")]
    OverBudget { needed: bytesize::ByteSize },
    #[error("the model's scores are not finite numbers; try --precision f32, or check the weights")]
    NotFinite,
    #[error("the engine stopped: {0}")]
    Stopped(String),
}

/// Generation with continuous batching, on its own thread. Dropping it stops the thread and frees the weights.
pub struct Engine {
    network: Arc<Network>,
    jobs: mpsc::Sender<Work>,
    /// Dropped after `jobs`, whose closing ends the thread.
    _thread: JoinOnDrop,
}

type Task = Box<dyn FnOnce() + Send>;

enum Work {
    Generate(Job),
    Compute(Task),
}

struct JoinOnDrop(Option<thread::JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(thread::JoinHandle::join);
    }
}

impl Engine {
    /// Loads the weights, unless they cannot fit in memory.
    pub fn start(checkpoint: &Checkpoint, runtime: &Runtime) -> Result<Self> {
        let capacity = memory::cache_capacity(&checkpoint.config, runtime)?;
        let network = Arc::new(Network::load(checkpoint, runtime)?);
        let scheduler = Scheduler::new(network.clone(), checkpoint.end_tokens.clone(), capacity)?;
        let (jobs, inbox) = mpsc::channel();
        // Working from inside the pool saves two thread switches for every kernel.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(candle_core::utils::get_num_threads()).build()?;
        let thread = thread::spawn(move || pool.install(move || serve(scheduler, &inbox)));
        Ok(Self { network, jobs, _thread: JoinOnDrop(Some(thread)) })
    }

    /// Queues a prompt at once. Requests that wait together share the work on their common prefixes.
    pub fn generate(
        &self,
        prompt: Vec<u32>,
        max_tokens: usize,
    ) -> impl Future<Output = Result<Generation, EngineError>> + use<> {
        self.generate_with(prompt, max_tokens, Decoding::default())
    }

    /// The same, for a reply that is sampled, stopped early or given with its alternatives.
    pub fn generate_with(
        &self,
        prompt: Vec<u32>,
        max_tokens: usize,
        decoding: Decoding,
    ) -> impl Future<Output = Result<Generation, EngineError>> + use<> {
        let (reply, receiver) = oneshot::channel();
        // A failed send drops `reply`, which the receiver reports.
        let _ = self.jobs.send(Work::Generate(Job { prompt, max_tokens, decoding, reply }));
        async { receiver.await.unwrap_or_else(|_| Err(thread_ended())) }
    }

    /// A scorer on these weights. Hand its work to [`Self::compute`].
    pub fn scorer(&self) -> Result<Scorer> {
        Scorer::new(self.network.clone())
    }

    /// Runs `task` on the engine's threads, once no reply is being generated.
    pub async fn compute<T: Send + 'static>(&self, task: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (result, receiver) = oneshot::channel();
        let _ = self.jobs.send(Work::Compute(Box::new(move || drop(result.send(task())))));
        receiver.await.map_err(|_| thread_ended())?
    }
}

fn thread_ended() -> EngineError {
    EngineError::Stopped("its thread has ended".into())
}

fn serve(mut scheduler: Scheduler, inbox: &mpsc::Receiver<Work>) {
    let mut tasks = VecDeque::<Task>::new();
    let take = |work: Work, scheduler: &mut Scheduler, tasks: &mut VecDeque<Task>| match work {
        Work::Generate(job) => scheduler.enqueue(job),
        Work::Compute(task) => tasks.push_back(task),
    };
    loop {
        if scheduler.is_idle() {
            if let Some(task) = tasks.pop_front() {
                task();
            } else {
                let Ok(work) = inbox.recv() else { return };
                take(work, &mut scheduler, &mut tasks);
                while tasks.is_empty()
                    && let Ok(work) = inbox.recv_timeout(BURST_GAP)
                {
                    take(work, &mut scheduler, &mut tasks);
                }
            }
        }
        loop {
            match inbox.try_recv() {
                Ok(work) => take(work, &mut scheduler, &mut tasks),
                Err(mpsc::TryRecvError::Empty) => break,
                Err(mpsc::TryRecvError::Disconnected) => return,
            }
        }
        if let Err(error) = scheduler.step() {
            return scheduler.fail(&EngineError::Stopped(error.to_string()));
        }
    }
}
