//! The attention cache in candle's portable operations, for GPUs.
//!
//! Neighbouring sequences attend together over the union of their slots, under a mask, so a shared prefix is read once
//! for each group and the number of kernel launches does not grow with every sequence.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{D, DType, Device, Result, Tensor};

use super::batch::{Batch, Cache, Run};
use super::blocks::{self, BLOCK};
use super::checkpoint::Config;
use super::options::Runtime;
use super::rope::Rotation;

const RUNS_IN_A_GROUP: usize = 32;

pub struct TensorCache {
    config: Config,
    /// For each layer: slots x (key heads, then value heads) x head size.
    layers: Vec<Tensor>,
    step: Option<Step>,
}

/// What every layer of one step has in common, sent to the device once.
struct Step {
    cos: Tensor,
    sin: Tensor,
    destinations: Tensor,
    groups: Vec<Group>,
}

struct Group {
    rows: Range<usize>,
    slots: Tensor,
    /// Rows x slots: how many tokens back the slot lies, or infinity if the row must not see it.
    distances: Tensor,
}

impl TensorCache {
    pub fn new(config: &Config, runtime: &Runtime, blocks: usize) -> Result<Self> {
        let shape = (blocks * BLOCK, 2 * config.kv_heads, config.head_size);
        let layers = (0..config.layers).map(|_| Tensor::zeros(shape, runtime.cache_type(), &runtime.device));
        Ok(Self { config: config.clone(), layers: layers.collect::<Result<_>>()?, step: None })
    }

    fn attend_group(&self, layer: usize, queries: &Tensor, group: &Group) -> Result<Tensor> {
        let Config { heads, kv_heads, head_size, .. } = self.config;
        let (rows, slots) = group.distances.dims2()?;
        let cached = self.layers[layer].index_select(&group.slots, 0)?.to_dtype(DType::F32)?.transpose(0, 1)?;
        let (keys, values) = (cached.narrow(0, 0, kv_heads)?, cached.narrow(0, kv_heads, kv_heads)?);
        let queries = queries.narrow(0, group.rows.start, rows)?.transpose(0, 1)?.contiguous()?;
        let scores = queries.reshape((kv_heads, (), head_size))?.matmul(&keys.contiguous()?.t()?)?;

        let window = self.config.windows[layer].map_or(f32::INFINITY, |window| window as f32);
        let hidden = group.distances.ge(window)?.to_dtype(DType::F32)?;
        let scores =
            (scores.reshape((heads, rows, slots))? / (head_size as f64).sqrt())?.broadcast_sub(&(hidden * 1e30)?)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let weights = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
        let mixed = weights.reshape((kv_heads, (), slots))?.matmul(&values.contiguous()?)?;
        mixed.reshape((heads, rows, head_size))?.transpose(0, 1)?.reshape((rows, heads * head_size))
    }
}

impl Cache for TensorCache {
    fn attend(&mut self, layer: usize, qkv: &Tensor, batch: &Batch, rotation: &Rotation) -> Result<Tensor> {
        if layer == 0 {
            self.step = Some(Step::new(batch, rotation, &self.config, qkv.device())?);
        }
        let step = self.step.as_ref().expect("a step starts at the first layer");
        let Config { heads, kv_heads, head_size, .. } = self.config;
        let qkv = qkv.reshape((batch.tokens.len(), (), head_size))?;
        let rotated = step.rotate(&qkv.narrow(1, 0, heads + kv_heads)?)?;
        let entries = [rotated.narrow(1, heads, kv_heads)?, qkv.narrow(1, heads + kv_heads, kv_heads)?];
        let cache = &self.layers[layer];
        cache.scatter_set(&step.destinations, &Tensor::cat(&entries, 1)?.to_dtype(cache.dtype())?.contiguous()?, 0)?;

        let queries = rotated.narrow(1, 0, heads)?;
        let groups = step.groups.iter().map(|group| self.attend_group(layer, &queries, group));
        Tensor::cat(&groups.collect::<Result<Vec<_>>>()?, 0)
    }
}

impl Step {
    fn new(batch: &Batch, rotation: &Rotation, config: &Config, device: &Device) -> Result<Self> {
        let rows = batch.tokens.len();
        let table = |values: &[f32]| Tensor::from_slice(values, (rows, 1, rotation.pairs), device);
        let slots = batch.slots.iter().map(|&slot| slot as u32).collect();
        let destinations = Tensor::from_vec(slots, (rows, 1, 1), device)?;
        Ok(Self {
            cos: table(&rotation.cos)?,
            sin: table(&rotation.sin)?,
            destinations: destinations.broadcast_as((rows, 2 * config.kv_heads, config.head_size))?.contiguous()?,
            groups: batch
                .runs
                .chunks(RUNS_IN_A_GROUP)
                .map(|runs| Group::new(runs, &batch.positions, device))
                .collect::<Result<_>>()?,
        })
    }

    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        let halves = heads.chunk(2, 2)?;
        let first = (halves[0].broadcast_mul(&self.cos)? - halves[1].broadcast_mul(&self.sin)?)?;
        let second = (halves[1].broadcast_mul(&self.cos)? + halves[0].broadcast_mul(&self.sin)?)?;
        Tensor::cat(&[first, second], 2)
    }
}

impl Group {
    fn new(runs: &[Run], positions: &[usize], device: &Device) -> Result<Self> {
        let rows = runs[0].rows.start..runs[runs.len() - 1].rows.end;
        let (mut slots, mut column_of) = (Vec::new(), HashMap::new());
        let mut column = |slot: usize| {
            *column_of.entry(slot).or_insert_with(|| {
                slots.push(slot as u32);
                slots.len() - 1
            })
        };
        let columns: Vec<Vec<usize>> =
            runs.iter().map(|run| blocks::slots(&run.spans).map(&mut column).collect()).collect();

        let mut distances = vec![f32::INFINITY; rows.len() * slots.len()];
        for (run, columns) in runs.iter().zip(&columns) {
            for row in run.rows.clone() {
                for (distance, column) in columns[..=positions[row]].iter().rev().enumerate() {
                    distances[(row - rows.start) * slots.len() + column] = distance as f32;
                }
            }
        }
        let distances = Tensor::from_vec(distances, (rows.len(), slots.len()), device)?;
        Ok(Self { rows, slots: Tensor::new(slots, device)?, distances })
    }
}
