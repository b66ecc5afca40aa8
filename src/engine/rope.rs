//! Rotary position embeddings, in the hub's layout: the two halves of a head are paired.

use std::f32::consts::TAU;

use super::checkpoint::{Config, RopeScaling};

/// The angle that each pair turns by from one position to the next, in f32 as transformers computes it.
pub fn frequencies(config: &Config) -> Vec<f32> {
    let scaled = |frequency: f32| match config.rope_scaling {
        RopeScaling::None => frequency,
        RopeScaling::Linear { factor } => frequency / factor,
        RopeScaling::Llama3 { factor, low, high, trained_context } => {
            let turns = trained_context / (TAU / frequency);
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        }
    };
    (0..config.head_size / 2)
        .map(|pair| scaled(1.0 / config.rope_theta.powf((2 * pair) as f32 / config.head_size as f32)))
        .collect()
}

/// Cosines and sines for each row of a batch.
pub struct Rotation {
    pub pairs: usize,
    pub cos: Vec<f32>,
    pub sin: Vec<f32>,
}

impl Rotation {
    pub fn new(frequencies: &[f32], positions: &[usize]) -> Self {
        let angles = positions.iter().flat_map(|&at| frequencies.iter().map(move |frequency| at as f32 * frequency));
        let (sin, cos) = angles.map(f32::sin_cos).unzip();
        Self { pairs: frequencies.len(), cos, sin }
    }

    /// The turn back, which also carries a gradient through this one.
    pub fn inverse(&self) -> Self {
        Self { pairs: self.pairs, cos: self.cos.clone(), sin: self.sin.iter().map(|sin| -sin).collect() }
    }

    /// Writes one head of `row`, rotated and multiplied by `scale`.
    #[inline(always)]
    pub fn apply(&self, row: usize, head: &[f32], scale: f32, out: &mut [f32]) {
        let pairs = self.pairs;
        let (cos, sin) = (&self.cos[row * pairs..][..pairs], &self.sin[row * pairs..][..pairs]);
        let (first, second) = head[..2 * pairs].split_at(pairs);
        let (out_first, out_second) = out[..2 * pairs].split_at_mut(pairs);
        for i in 0..pairs {
            out_first[i] = (first[i] * cos[i] - second[i] * sin[i]) * scale;
            out_second[i] = (second[i] * cos[i] + first[i] * sin[i]) * scale;
        }
    }
}
