//! The CPU's attention cache: how keys and values are stored, and how a step's attention is shared among threads.

use candle_core::{Result, Tensor};
use fearless_simd::{Simd, dispatch};
use rayon::prelude::*;

use super::attention::{Queries, Scratch, attend};
use super::level;
use super::vector::{Element, LANES, load_padded};
use crate::engine::batch::{Batch, Cache};
use crate::engine::blocks::BLOCK;
use crate::engine::checkpoint::Config;
use crate::engine::ops::run_kernel;
use crate::engine::rope::Rotation;

/// Tokens of one sequence in one task.
const TASK_TOKENS: usize = 12;
const BLOCKS_IN_A_SEGMENT: usize = 32;

/// The keys and values of one head in one layer.
///
/// A block starts with its keys: a vector for each dimension, with a lane for each token, so that scores need no sum
/// across lanes. Then come each token's values.
pub struct Head<T> {
    size: usize,
    /// Allocated as blocks come into use, so a small run takes little memory whatever the budget.
    segments: Vec<Vec<[T; LANES]>>,
}

impl<T: Element> Head<T> {
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline(always)]
    fn block_len(&self) -> usize {
        self.size + BLOCK * self.size.div_ceil(LANES)
    }

    #[inline(always)]
    pub fn keys_and_values(&self, block: usize) -> (&[[T; LANES]], &[[T; LANES]]) {
        let (segment, len) = (&self.segments[block / BLOCKS_IN_A_SEGMENT], self.block_len());
        segment[block % BLOCKS_IN_A_SEGMENT * len..][..len].split_at(self.size)
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, simd: S, slot: usize, key: &[f32], value: &[f32]) {
        let (block, len, token) = (slot / BLOCK, self.block_len(), slot % BLOCK);
        while self.segments.len() <= block / BLOCKS_IN_A_SEGMENT {
            self.segments.push(vec![[T::default(); LANES]; BLOCKS_IN_A_SEGMENT * len]);
        }
        let segment = &mut self.segments[block / BLOCKS_IN_A_SEGMENT];
        let (keys, values) = segment[block % BLOCKS_IN_A_SEGMENT * len..][..len].split_at_mut(self.size);
        for (chunk, keys) in key.chunks(LANES).zip(keys.chunks_mut(LANES)) {
            for (element, lanes) in T::narrow(simd, load_padded(simd, chunk, 0.0)).into_iter().zip(keys) {
                lanes[token] = element;
            }
        }
        for (chunk, lanes) in value.chunks(LANES).zip(&mut values[token * self.size.div_ceil(LANES)..]) {
            *lanes = T::narrow(simd, load_padded(simd, chunk, 0.0));
        }
    }
}

pub struct PagedCache<T> {
    config: Config,
    layers: Vec<Vec<Head<T>>>,
}

impl<T: Element> PagedCache<T> {
    pub fn new(config: &Config) -> Self {
        let layer = |_| (0..config.kv_heads).map(|_| Head { size: config.head_size, segments: Vec::new() }).collect();
        Self { config: config.clone(), layers: (0..config.layers).map(layer).collect() }
    }

    fn store(&mut self, layer: usize, qkv: &[f32], batch: &Batch, rotation: &Rotation) {
        let Config { heads, kv_heads, head_size, .. } = self.config;
        self.layers[layer].par_iter_mut().enumerate().for_each(|(index, head)| {
            let mut key = vec![0.0; head_size];
            dispatch!(level(), simd => for (row, values) in qkv.chunks((heads + 2 * kv_heads) * head_size).enumerate() {
                rotation.apply(row, &values[(heads + index) * head_size..], 1.0, &mut key);
                let value = &values[(heads + kv_heads + index) * head_size..][..head_size];
                head.store(simd, batch.slots[row], &key, value);
            });
        });
    }

    fn mix(&self, layer: usize, qkv: &[f32], batch: &Batch, rotation: &Rotation) -> Vec<f32> {
        let Config { heads, kv_heads, head_size, .. } = self.config;
        let (rows, group_width) = (batch.tokens.len(), heads / kv_heads * head_size);
        // Tasks go head by head, and sequences in sorted order, so a shared prefix comes from memory once.
        let mut by_head = vec![0.0; kv_heads * rows * group_width];
        let mut rest = &mut by_head[..];
        let mut tasks = Vec::new();
        for head in 0..kv_heads {
            for (index, run) in batch.runs.iter().enumerate() {
                let following = batch.runs.get(index + 1).map_or(&[][..], |next| &next.spans);
                let shared = run.spans.iter().zip(following).take_while(|(own, next)| own.block == next.block).count();
                for first in run.rows.clone().step_by(TASK_TOKENS) {
                    let rows = first..run.rows.end.min(first + TASK_TOKENS);
                    let out = rest.split_off_mut(..rows.len() * group_width).expect("the runs cover the rows once");
                    let upcoming = if rows.end == run.rows.end { &following[shared..] } else { &[] };
                    tasks.push((head, &run.spans, upcoming, rows, out));
                }
            }
        }
        tasks.into_par_iter().for_each_init(Scratch::default, |scratch, (head, spans, upcoming, rows, out)| {
            // The queries are prepared where their results will go.
            let scale = (head_size as f32).sqrt().recip();
            dispatch!(level(), _ => for (row, out) in rows.clone().zip(out.chunks_mut(group_width)) {
                let group = &qkv[row * (heads + 2 * kv_heads) * head_size + head * group_width..];
                for (query, out) in group.chunks(head_size).zip(out.chunks_mut(head_size)) {
                    rotation.apply(row, query, scale, out);
                }
            });
            let queries = Queries {
                spans,
                upcoming,
                position: batch.positions[rows.start],
                heads_in_group: heads / kv_heads,
                window: self.config.windows[layer].unwrap_or(usize::MAX),
            };
            attend(&self.layers[layer][head], &queries, out, scratch);
        });

        let mut by_row = Vec::with_capacity(by_head.len());
        for row in 0..rows {
            for head in 0..kv_heads {
                by_row.extend_from_slice(&by_head[(head * rows + row) * group_width..][..group_width]);
            }
        }
        by_row
    }
}

impl<T: Element> Cache for PagedCache<T> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, batch: &Batch, rotation: &Rotation) -> Result<Tensor> {
        run_kernel(qkv, |qkv| {
            self.store(layer, qkv, batch, rotation);
            self.mix(layer, qkv, batch, rotation)
        })
    }
}
