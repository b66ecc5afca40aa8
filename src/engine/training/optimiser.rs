//! AdamW as transformers' trainer sets it up: no weight decay, and gradients clipped to a length of one.

use std::collections::BTreeMap;

use fearless_simd::dispatch;
use rayon::prelude::*;

use super::parameters::{CHUNK, Gradients, Matrix};
use crate::engine::cpu::level;

const DECAY: (f32, f32) = (0.9, 0.999);
const EPSILON: f32 = 1e-8;
const LONGEST_GRADIENT: f32 = 1.0;

#[derive(Default)]
pub struct AdamW {
    pub steps: usize,
    /// For each trained matrix, the running means of its gradient, then those of its square.
    pub moments: BTreeMap<String, Vec<f32>>,
}

impl AdamW {
    pub fn update(&mut self, matrices: Vec<(&String, &mut Matrix)>, gradients: &Gradients, norm: f32, rate: f32) {
        self.steps += 1;
        let clip = (LONGEST_GRADIENT / (norm + 1e-6)).min(1.0);
        let step_size = rate / (1.0 - DECAY.0.powi(self.steps as i32));
        let correction = (1.0 - DECAY.1.powi(self.steps as i32)).sqrt().recip();
        for (name, matrix) in matrices {
            let Some(gradient) = gradients.0.get(name) else { continue };
            let moments = self.moments.entry(name.clone()).or_insert_with(|| vec![0.0; 2 * gradient.len()]);
            let (means, squares) = moments.split_at_mut(gradient.len());
            let moments = means.par_chunks_mut(CHUNK).zip(squares.par_chunks_mut(CHUNK));
            let chunks = matrix.values.par_chunks_mut(CHUNK).zip(gradient.par_chunks(CHUNK)).zip(moments);
            chunks.for_each(|((weights, gradient), (means, squares))| {
                let each = weights.iter_mut().zip(gradient).zip(means.iter_mut().zip(squares));
                dispatch!(level(), _ => for ((weight, gradient), (mean, square)) in each {
                    let gradient = gradient * clip;
                    *mean = DECAY.0 * *mean + (1.0 - DECAY.0) * gradient;
                    *square = DECAY.1 * *square + (1.0 - DECAY.1) * gradient * gradient;
                    *weight -= step_size * *mean / (square.sqrt() * correction + EPSILON);
                });
            });
        }
    }
}
