//! Attention of a few neighbouring tokens over one cached head.
//!
//! Scores are laid out by position, and values are added in order of position, so the result does not depend on where
//! a sequence's spans happen to break.

#![expect(clippy::needless_range_loop, reason = "indexed loops over constant sizes unroll into registers")]

use std::ops::Range;

use fearless_simd::{Simd, dispatch, f32x16, prelude::*};

use super::cache::Head;
use super::vector::{Element, LANES, exp, is_wide, prefetch, store_clipped};
use super::{TILE_ROWS, level, with_rows};
use crate::engine::blocks::Span;

/// Consecutive tokens of one sequence, each with the query heads that share one cached head.
pub struct Queries<'a> {
    pub spans: &'a [Span],
    /// What the next task reads and this one does not. It is fetched from memory meanwhile.
    pub upcoming: &'a [Span],
    /// The first token's position.
    pub position: usize,
    pub heads_in_group: usize,
    /// How many tokens a query sees, its own included.
    pub window: usize,
}

/// Buffers that a thread keeps from one task to the next.
#[derive(Default)]
pub struct Scratch {
    /// A tile's scores, then its weights: a row for each query, a column for each position.
    scores: Vec<f32>,
    /// The spans that a tile sees, each with its first position.
    seen: Vec<(usize, Span)>,
}

/// Replaces each query in `rows`, already rotated and scaled, with its mix of the cached values.
pub fn attend<T: Element>(head: &Head<T>, queries: &Queries, rows: &mut [f32], scratch: &mut Scratch) {
    for (index, tile) in rows.chunks_mut(TILE_ROWS * head.size()).enumerate() {
        let first = index * TILE_ROWS;
        with_rows!(tile.len() / head.size(), attend_tile::<_, T>(head, queries, first, tile, scratch));
    }
}

fn attend_tile<const ROWS: usize, T: Element>(
    head: &Head<T>,
    queries: &Queries,
    first_row: usize,
    rows: &mut [f32],
    Scratch { scores, seen }: &mut Scratch,
) {
    let visible: [Range<usize>; ROWS] = std::array::from_fn(|row| {
        let end = queries.position + (first_row + row) / queries.heads_in_group + 1;
        end.saturating_sub(queries.window)..end
    });
    let (start, end) = (visible[0].start, visible[ROWS - 1].end);
    seen.clear();
    let mut position = 0;
    for span in queries.spans {
        if position < end && position + span.len > start {
            seen.push((position, Span { block: span.block, len: span.len.min(end - position) }));
        }
        position += span.len;
    }
    // A span's scores are stored as a whole vector, which may reach past the last position.
    let stride = end.next_multiple_of(LANES) + LANES;
    if scores.len() < ROWS * stride {
        scores.resize(ROWS * stride, 0.0);
    }
    let upcoming = if first_row == 0 { queries.upcoming } else { &[] };
    let mut tile = Tile { head, seen, stride, upcoming: upcoming.iter() };
    dispatch!(level(), simd => tile.attend(simd, &visible, scores, rows));
}

struct Tile<'a, T> {
    head: &'a Head<T>,
    seen: &'a [(usize, Span)],
    stride: usize,
    upcoming: std::slice::Iter<'a, Span>,
}

impl<T: Element> Tile<'_, T> {
    /// The next block to fetch, or one that is at hand if there is none.
    #[inline(always)]
    fn ahead(&mut self) -> *const [[T; LANES]; 2] {
        self.head.keys_and_values(self.upcoming.next().unwrap_or(&self.seen[0].1).block).0.as_ptr().cast()
    }

    #[inline(always)]
    fn attend<const ROWS: usize, S: Simd>(
        &mut self,
        simd: S,
        visible: &[Range<usize>; ROWS],
        scores: &mut [f32],
        rows: &mut [f32],
    ) {
        let four_fit = is_wide::<S>() || ROWS == 1;
        let mut span = 0;
        while span < self.seen.len() {
            span += match self.seen.len() - span {
                3.. if four_fit => self.score::<ROWS, 4, S>(simd, span, rows, scores),
                2 if four_fit => self.score::<ROWS, 2, S>(simd, span, rows, scores),
                _ => self.score::<ROWS, 1, S>(simd, span, rows, scores),
            };
        }
        let mut totals = [0.0; ROWS];
        for row in 0..ROWS {
            let scores = &mut scores[row * self.stride..][..self.stride];
            totals[row] = exponentiate(simd, scores, self.seen[0].0, &visible[row]);
        }
        let vectors = self.head.size().div_ceil(LANES);
        let mut vector = 0;
        while vector < vectors {
            vector += match vectors - vector {
                4.. if four_fit => self.mix::<ROWS, 4, S>(simd, vector, scores, &totals, rows),
                _ => self.mix::<ROWS, 1, S>(simd, vector, scores, &totals, rows),
            };
        }
    }

    /// Scores up to `WIDTH` spans from number `first` on, and returns `WIDTH`.
    #[inline(always)]
    fn score<const ROWS: usize, const WIDTH: usize, S: Simd>(
        &mut self,
        simd: S,
        first: usize,
        queries: &[f32],
        scores: &mut [f32],
    ) -> usize {
        let (size, ahead) = (self.head.size(), self.ahead());
        // Past the last span, it is scored again: cheaper than a narrower tile.
        let span = |index: usize| self.seen[(first + index).min(self.seen.len() - 1)];
        let mut keys = [&[][..]; WIDTH];
        for index in 0..WIDTH {
            keys[index] = self.head.keys_and_values(span(index).1.block).0;
        }
        assert!(queries.len() >= ROWS * size);
        let mut sums = [[f32x16::splat(simd, 0.0); WIDTH]; ROWS];
        for dimension in 0..size {
            prefetch(ahead.wrapping_add(dimension));
            let mut widened = [f32x16::splat(simd, 0.0); WIDTH];
            for index in 0..WIDTH {
                // SAFETY: a block has `size` keys.
                widened[index] = T::widen(simd, unsafe { keys[index].get_unchecked(dimension) });
            }
            for row in 0..ROWS {
                // SAFETY: the length was asserted above.
                let query = f32x16::splat(simd, unsafe { *queries.get_unchecked(row * size + dimension) });
                for index in 0..WIDTH {
                    sums[row][index] = widened[index].mul_add(query, sums[row][index]);
                }
            }
        }
        // In rising order, so that each span overwrites the unused lanes of the one before.
        for index in 0..WIDTH {
            for row in 0..ROWS {
                sums[row][index].store_slice(&mut scores[row * self.stride + span(index).0..][..LANES]);
            }
        }
        WIDTH
    }

    /// Computes `WIDTH` vectors of each row's result from number `first` on, and returns `WIDTH`.
    #[inline(always)]
    fn mix<const ROWS: usize, const WIDTH: usize, S: Simd>(
        &mut self,
        simd: S,
        first: usize,
        weights: &[f32],
        totals: &[f32; ROWS],
        out: &mut [f32],
    ) -> usize {
        let (size, vectors) = (self.head.size(), self.head.size().div_ceil(LANES));
        let mut sums = [[f32x16::splat(simd, 0.0); WIDTH]; ROWS];
        for &(position, span) in self.seen {
            let (values, ahead) = (self.head.keys_and_values(span.block).1, self.ahead());
            assert!((ROWS - 1) * self.stride + position + span.len <= weights.len());
            assert!(span.len * vectors <= values.len() && first + WIDTH <= vectors);
            for slot in 0..span.len {
                for index in 0..WIDTH {
                    prefetch(ahead.wrapping_add(slot * vectors + first + index));
                }
                let mut widened = [f32x16::splat(simd, 0.0); WIDTH];
                for index in 0..WIDTH {
                    // SAFETY: the length was asserted above.
                    widened[index] = T::widen(simd, unsafe { values.get_unchecked(slot * vectors + first + index) });
                }
                for row in 0..ROWS {
                    // SAFETY: the length was asserted above.
                    let weight = unsafe { *weights.get_unchecked(row * self.stride + position + slot) };
                    for index in 0..WIDTH {
                        sums[row][index] = widened[index].mul_add(f32x16::splat(simd, weight), sums[row][index]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for index in 0..WIDTH {
                let out = &mut out[row * size..][(first + index) * LANES..size];
                store_clipped(sums[row][index] * totals[row].recip(), out);
            }
        }
        WIDTH
    }
}

/// Turns the visible scores into unnormalised weights and the others from `start` on into zeros; returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], start: usize, visible: &Range<usize>) -> f32 {
    let aligned = visible.start / LANES * LANES..visible.end.next_multiple_of(LANES);
    scores[start.min(aligned.start)..aligned.start].fill(0.0);
    scores[aligned.start..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..aligned.end].fill(f32::NEG_INFINITY);
    scores[aligned.end..].fill(0.0);
    let vectors = scores[aligned].as_chunks_mut::<LANES>().0;

    let mut highest = f32x16::splat(simd, f32::NEG_INFINITY);
    for vector in &*vectors {
        highest = highest.max(f32x16::load_array_ref(simd, vector));
    }
    let (highest, zero) = (highest.reduce_max(), f32x16::splat(simd, 0.0));
    let mut total = zero;
    for vector in vectors {
        let score = f32x16::load_array_ref(simd, vector);
        let weight = score.simd_eq(f32::NEG_INFINITY).select(zero, exp(simd, score - highest));
        weight.store_array(vector);
        total += weight;
    }
    total.reduce_sum()
}
