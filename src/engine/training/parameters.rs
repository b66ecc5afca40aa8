//! A model's weights in f32, under their names in the checkpoint, and which of them are trained.
//!
//! LoRA's adapters are always merged into the weights that they adapt, so the network knows nothing of them. Their
//! gradients follow from the merged weight's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use fearless_simd::dispatch;
use rayon::prelude::*;

use super::Setup;
use crate::digest::Draws;
use crate::engine::Runtime;
use crate::engine::checkpoint::{Checkpoint, Config};
use crate::engine::cpu::gradients::{View, add_product, column_sums};
use crate::engine::cpu::vector::dot;
use crate::engine::cpu::{PackedMatrix, level};
use crate::engine::network::{EMBEDDINGS, HEAD, Source};
use crate::engine::ops::{Linear, Projection, RmsNorm};

/// LoRA's alpha over its rank.
const LORA_SCALE: f32 = 2.0;
pub(super) const CHUNK: usize = 1 << 16;

pub struct Matrix {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Matrix {
    fn view(&self) -> View<'_> {
        View::new(&self.values, [self.shape[0], self.shape[1]], self.shape[1])
    }
}

/// The gradient of each trained matrix, by name. One that the batch did not reach is absent.
#[derive(Default)]
pub struct Gradients(pub BTreeMap<String, Vec<f32>>);

impl Gradients {
    fn add(&mut self, name: String, gradient: Vec<f32>) {
        match self.0.entry(name) {
            Entry::Vacant(entry) => drop(entry.insert(gradient)),
            Entry::Occupied(entry) => {
                let chunks = entry.into_mut().par_chunks_mut(CHUNK).zip(gradient.par_chunks(CHUNK));
                chunks.for_each(|(sums, values)| sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value));
            }
        }
    }

    /// The Euclidean length of all of them together.
    pub fn norm(&self) -> f32 {
        let chunks = self.0.par_iter().flat_map(|(_, gradient)| gradient.par_chunks(CHUNK));
        // Collected first, so that the order of the sum does not depend on the threads.
        let squares: Vec<_> = chunks.map(|chunk| dispatch!(level(), simd => dot(simd, chunk, chunk))).collect();
        squares.into_iter().map(f64::from).sum::<f64>().sqrt() as f32
    }
}

pub struct Parameters {
    pub weights: BTreeMap<String, Matrix>,
    /// LoRA's matrices, as `NAME.a` and `NAME.b`. If there are any, the other weights are frozen.
    pub adapters: BTreeMap<String, Matrix>,
    /// The embeddings that are trained even under LoRA.
    added_tokens: Vec<u32>,
}

fn is_vocabulary(name: &str) -> bool {
    name.starts_with(EMBEDDINGS) || name.starts_with(HEAD)
}

impl Parameters {
    pub fn load(base: &Checkpoint, config: &Config, setup: &Setup) -> Result<Self> {
        let (mut weights, mut adapters) = (BTreeMap::new(), BTreeMap::new());
        let is_used = |name: &str| !(name.ends_with("inv_freq") || config.tied_embeddings && name.starts_with(HEAD));
        for (name, shape) in base.weights()?.shapes().into_iter().filter(|(name, _)| is_used(name)) {
            let values = base.weights()?.tensor(&name, &shape)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
            let mut matrix = Matrix { shape, values };
            if is_vocabulary(&name) {
                ensure!(matrix.shape == [base.config.vocabulary, config.hidden], "{name} does not match config.json");
                add_tokens(&mut matrix, config.vocabulary, setup);
            } else if let (Some(rank), &[outputs, inputs]) = (setup.lora_rank, &matrix.shape[..]) {
                let mut draws = Draws::new(&(setup.seed, &name));
                let uniform = |_| (draws.below(1 << 16) as f32 / 32768.0 - 1.0) / (inputs as f32).sqrt();
                let a = Matrix { shape: vec![rank, inputs], values: (0..rank * inputs).map(uniform).collect() };
                let b = Matrix { shape: vec![outputs, rank], values: vec![0.0; outputs * rank] };
                adapters.extend([(format!("{name}.a"), a), (format!("{name}.b"), b)]);
            }
            weights.insert(name, matrix);
        }
        Ok(Self { weights, adapters, added_tokens: setup.added_tokens.iter().map(|token| token.id).collect() })
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<&[f32]> {
        let matrix = self.weights.get(name).with_context(|| format!("the checkpoint has no {name}"))?;
        ensure!(matrix.shape == shape, "{name} has the shape {:?}, and config.json implies {shape:?}", matrix.shape);
        Ok(&matrix.values)
    }

    /// The weights of each of a projection's outputs.
    pub fn rows(&self, Projection { parts, inputs, .. }: &Projection) -> Result<Vec<&[f32]>> {
        let mut rows = Vec::new();
        for (name, outputs) in parts {
            rows.extend(self.values(&format!("{name}.weight"), &[*outputs, *inputs])?.chunks(*inputs));
        }
        Ok(rows)
    }

    /// Credits a weight's gradient to whatever is trained in it. For a frozen weight it is not computed.
    pub fn add_gradient(&self, sums: &mut Gradients, name: &str, gradient: impl FnOnce() -> Vec<f32>) {
        if self.adapters.is_empty() {
            sums.add(name.into(), gradient());
        } else if let Some([a, b]) = adapter(&self.adapters, name) {
            let gradient = Matrix { shape: self.weights[name].shape.clone(), values: gradient() };
            let (mut d_a, mut d_b) = (vec![0.0; a.values.len()], vec![0.0; b.values.len()]);
            rayon::join(
                || add_product(&mut d_a, LORA_SCALE, b.view().t(), gradient.view()),
                || add_product(&mut d_b, LORA_SCALE, gradient.view(), a.view().t()),
            );
            sums.add(format!("{name}.a"), d_a);
            sums.add(format!("{name}.b"), d_b);
        } else if is_vocabulary(name) && !self.added_tokens.is_empty() {
            let mut gradient = gradient();
            let rows = (0..).zip(gradient.chunks_mut(self.weights[name].shape[1]));
            rows.filter(|(token, _)| !self.added_tokens.contains(token)).for_each(|(_, row)| row.fill(0.0));
            sums.add(name.into(), gradient);
        }
    }

    /// Lets `change` work on every matrix, and keeps the adapters merged.
    pub fn update(&mut self, change: impl FnOnce(Vec<(&String, &mut Matrix)>)) {
        self.merge(-LORA_SCALE);
        change(self.weights.iter_mut().chain(&mut self.adapters).collect());
        self.merge(LORA_SCALE);
    }

    fn merge(&mut self, scale: f32) {
        self.weights.par_iter_mut().for_each(|(name, weight)| {
            if let Some([a, b]) = adapter(&self.adapters, name) {
                add_product(&mut weight.values, scale, b.view(), a.view());
            }
        });
    }
}

fn adapter<'a>(adapters: &'a BTreeMap<String, Matrix>, name: &str) -> Option<[&'a Matrix; 2]> {
    Some([adapters.get(&format!("{name}.a"))?, adapters.get(&format!("{name}.b"))?])
}

/// A new token starts as its text does: a random start ruins the model. Padding gets the mean, which never wins.
fn add_tokens(matrix: &mut Matrix, vocabulary: usize, setup: &Setup) {
    let width = matrix.shape[1];
    let mean = |rows: &[f32]| -> Vec<f32> {
        column_sums(rows, width).iter().map(|sum| sum / (rows.len() / width) as f32).collect()
    };
    let padding = mean(&matrix.values).repeat(vocabulary - matrix.shape[0]);
    matrix.values.reserve_exact(padding.len());
    matrix.values.extend(padding);
    matrix.shape[0] = vocabulary;
    for token in &setup.added_tokens {
        let rows: Vec<_> = token.copy_of.iter().map(|&id| &matrix.values[id as usize * width..][..width]).collect();
        let start = mean(&rows.concat());
        matrix.values[token.id as usize * width..][..width].copy_from_slice(&start);
    }
}

impl Source for (&Parameters, &Runtime) {
    fn linear(&self, projection: Projection) -> Result<Linear> {
        let (parameters, runtime) = self;
        let matrix = PackedMatrix::from_rows(&parameters.rows(&projection)?, runtime.precision);
        let bias = projection.bias.then(|| {
            let parts = projection.parts.iter().map(|(name, len)| parameters.values(&format!("{name}.bias"), &[*len]));
            anyhow::Ok(Tensor::new(parts.collect::<Result<Vec<_>>>()?.concat(), &Device::Cpu)?)
        });
        let bias = bias.transpose()?;
        Ok(Linear::packed(projection, matrix, bias))
    }

    fn norm(&self, name: String, config: &Config) -> Result<RmsNorm> {
        let weight = Tensor::new(self.0.values(&format!("{name}.weight"), &[config.hidden])?, &Device::Cpu)?;
        Ok(RmsNorm::new(name, weight, config.norm_epsilon, self.1)?)
    }
}
