//! How long work reports on itself.

use crate::judge::Ruling;
use crate::store::Trial;

/// Told how a run, a training or a judging is going. `()` ignores it all.
pub trait Observer {
    /// Something that the user should know, which is not an error.
    fn notice(&mut self, _text: &str) {}
    /// Whether training should save a checkpoint and return. Other work is stopped by dropping its future.
    fn is_stopping(&self) -> bool {
        false
    }
    /// `missing` of the `planned` trials are about to be run.
    fn start(&mut self, _planned: usize, _missing: usize) {}
    /// A trial is in the log.
    fn trial(&mut self, _trial: &Trial) {}
    /// This many training steps are about to be made.
    fn start_training(&mut self, _steps: usize) {}
    /// A training step has been made.
    fn step(&mut self, _loss: f32) {}
    /// This many questions are about to be put to a judge.
    fn start_judging(&mut self, _questions: usize) {}
    /// One of them has been settled.
    fn ruling(&mut self, _ruling: &Ruling) {}
}

impl Observer for () {}
