//! Matrix products against weights that are packed once.
//!
//! The weights are cut into panels of 64 outputs. A panel is a list of steps, each holding one 32-bit word for every
//! output: one f32 weight, or two neighbouring bf16 weights. A panel stays in the core's cache while the rows go by.

use std::ops::Range;

use fearless_simd::{Level, Simd, dispatch, f32x16, prelude::*, u32x16};
use rayon::prelude::*;

use super::vector::{LANES, is_wide, prefetch};
use super::{TILE_ROWS, with_rows};

pub const VECTORS: usize = 4;
pub const PANEL: usize = VECTORS * LANES;
/// At most 144 KiB of a panel is used at a time, so that it and the next part fit any second-level cache.
const MOST_STEPS: usize = 576;

/// One word for each output of a panel.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Step(pub [[u32; LANES]; VECTORS]);

// SAFETY: it holds only integers.
unsafe impl bytemuck::Zeroable for Step {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    F32,
    /// bf16 weights, widened in registers and multiplied in f32.
    WidenedBf16,
    /// Both sides in bf16, on the processor's dot-product instruction.
    #[cfg(target_arch = "x86_64")]
    Bf16Dot,
}

/// A weight matrix of `outputs` rows and `inputs` columns, laid out for multiplying.
pub struct PackedMatrix {
    pub(super) steps: Vec<Step>,
    pub(super) steps_in_panel: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) arithmetic: Arithmetic,
    pub(super) level: Level,
}

/// Up to six rows against part of one panel.
pub struct Tile<'a> {
    /// The rows' inputs as words, from the first step on, `input_stride` apart.
    pub inputs: &'a [u32],
    pub input_stride: usize,
    pub steps: &'a [Step],
    /// The rows' 64 sums, `sum_stride` apart, for this tile alone to read and write.
    pub sums: *mut f32,
    pub sum_stride: usize,
    /// Whether `sums` holds the result of earlier steps. If not, it is not initialised.
    pub resume: bool,
    /// Weights that are needed next, fetched from memory meanwhile: `ahead_stride` bytes for each step.
    pub ahead: *const u8,
    pub ahead_stride: usize,
}

struct SharedSums(*mut f32);
// SAFETY: the tasks that hold it write disjoint tiles.
unsafe impl Sync for SharedSums {}

impl PackedMatrix {
    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The weights of one output.
    pub fn row(&self, output: usize) -> Vec<f32> {
        let panel = &self.steps[output / PANEL * self.steps_in_panel..][..self.steps_in_panel];
        let words = panel.iter().map(|step| step.0.as_flattened()[output % PANEL]);
        match self.arithmetic {
            Arithmetic::F32 => words.map(f32::from_bits).collect(),
            _ => words.flat_map(|pair| [pair << 16, pair & 0xffff_0000]).map(f32::from_bits).collect(),
        }
    }

    /// `x * weights^T`, for the row-major rows in `x`.
    pub fn multiply(&self, x: &[f32]) -> Vec<f32> {
        let rows = x.len() / self.inputs;
        #[cfg(target_arch = "x86_64")]
        let rounded = (self.arithmetic == Arithmetic::Bf16Dot).then(|| super::bf16_dot::round_to_pairs(x));
        #[cfg(not(target_arch = "x86_64"))]
        let rounded: Option<Vec<u32>> = None;
        let words = rounded.as_deref().unwrap_or(bytemuck::cast_slice(x));

        let width = self.outputs.next_multiple_of(PANEL);
        let mut sums = Vec::with_capacity(rows * width);
        let shared = SharedSums(sums.as_mut_ptr());
        let tiles = width / PANEL * rows.div_ceil(TILE_ROWS);
        let tasks = tiles.min(rayon::current_num_threads() * 4);
        (0..tasks).into_par_iter().for_each(|task| {
            self.multiply_tiles(words, rows, tiles * task / tasks..tiles * (task + 1) / tasks, &shared);
        });
        // SAFETY: the tasks' ranges cover every tile, and the tiles cover every sum.
        unsafe { sums.set_len(rows * width) };
        if width > self.outputs {
            (1..rows).for_each(|row| sums.copy_within(row * width..row * width + self.outputs, row * self.outputs));
            sums.truncate(rows * self.outputs);
        }
        sums
    }

    /// Computes a range of tiles, numbered down each panel in turn.
    fn multiply_tiles(&self, words: &[u32], rows: usize, tiles: Range<usize>, sums: &SharedSums) {
        let (tiles_in_panel, input_stride) = (rows.div_ceil(TILE_ROWS), words.len() / rows);
        let sum_stride = self.outputs.next_multiple_of(PANEL);
        let part_len = self.steps_in_panel.div_ceil(self.steps_in_panel.div_ceil(MOST_STEPS));
        for panel in tiles.start / tiles_in_panel..tiles.end.div_ceil(tiles_in_panel) {
            let first = panel * tiles_in_panel;
            let own = tiles.start.max(first) - first..tiles.end.min(first + tiles_in_panel) - first;
            let parts = self.steps[panel * self.steps_in_panel..][..self.steps_in_panel].chunks(part_len);
            for (part, steps) in parts.enumerate() {
                // Each tile fetches its share of the next part, so memory is read evenly and never waited for.
                let ahead_stride = size_of::<Step>().div_ceil(own.len()).min(64);
                for (nth, tile) in own.clone().enumerate() {
                    // Equal shares of the rows: a last tile of one or two would idle the multipliers.
                    let (row, end) = (rows * tile / tiles_in_panel, rows * (tile + 1) / tiles_in_panel);
                    let tile = Tile {
                        inputs: &words[row * input_stride + part * part_len * (input_stride / self.steps_in_panel)..],
                        input_stride,
                        steps,
                        sums: sums.0.wrapping_add(row * sum_stride + panel * PANEL),
                        sum_stride,
                        resume: part > 0,
                        ahead: steps.as_ptr_range().end.cast::<u8>().wrapping_add(nth * steps.len() * ahead_stride),
                        ahead_stride,
                    };
                    // SAFETY: the tile's sums lie inside the output, and no other task has this tile's number.
                    unsafe { self.multiply_tile(end - row, &tile) };
                }
            }
        }
    }

    unsafe fn multiply_tile(&self, rows: usize, tile: &Tile) {
        // SAFETY: passed on from the caller; `Bf16Dot` is chosen only where the processor has it.
        unsafe {
            match self.arithmetic {
                #[cfg(target_arch = "x86_64")]
                Arithmetic::Bf16Dot => {
                    use super::bf16_dot::multiply_tile;
                    with_rows!(rows, multiply_tile::<_>(tile))
                }
                Arithmetic::WidenedBf16 => with_rows!(rows, portable_tile::<_, 2>(self.level, tile)),
                Arithmetic::F32 => with_rows!(rows, portable_tile::<_, 1>(self.level, tile)),
            }
        }
    }
}

/// A tile in f32 arithmetic, where a word holds `PACKED` weights.
unsafe fn portable_tile<const ROWS: usize, const PACKED: usize>(level: Level, tile: &Tile) {
    #[inline(always)]
    unsafe fn whole<const ROWS: usize, const PACKED: usize, S: Simd>(simd: S, tile: &Tile) {
        // SAFETY: passed on from the caller.
        unsafe {
            if is_wide::<S>() || ROWS == 1 {
                return tile_columns::<ROWS, VECTORS, PACKED, S>(simd, tile, 0);
            }
            for vector in 0..VECTORS {
                tile_columns::<ROWS, 1, PACKED, S>(simd, tile, vector);
            }
        }
    }
    // SAFETY: passed on from the caller.
    dispatch!(level, simd => unsafe { whole::<ROWS, PACKED, _>(simd, tile) });
}

/// `WIDTH` of a tile's vectors, from number `first` on.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "indexed loops over constant sizes unroll into registers")]
unsafe fn tile_columns<const ROWS: usize, const WIDTH: usize, const PACKED: usize, S: Simd>(
    simd: S,
    tile: &Tile,
    first: usize,
) {
    assert!(first + WIDTH <= VECTORS);
    assert!((ROWS - 1) * tile.input_stride + tile.steps.len() * PACKED <= tile.inputs.len());
    let place = |row: usize, vector: usize| {
        tile.sums.wrapping_add(row * tile.sum_stride + (first + vector) * LANES).cast::<[f32; LANES]>()
    };
    let mut sums = [[f32x16::splat(simd, 0.0); WIDTH]; ROWS];
    if tile.resume {
        for row in 0..ROWS {
            for vector in 0..WIDTH {
                // SAFETY: the tile owns these sums, and earlier steps wrote them.
                sums[row][vector] = f32x16::load_array(simd, unsafe { place(row, vector).read() });
            }
        }
    }
    for (index, step) in tile.steps.iter().enumerate() {
        prefetch(tile.ahead.wrapping_add(index * tile.ahead_stride));
        for half in 0..PACKED {
            // Reading the words again is cheaper than the registers that the compiler would keep them in.
            let step = if half == 0 { step } else { std::hint::black_box(step) };
            let mut weights = [f32x16::splat(simd, 0.0); WIDTH];
            for vector in 0..WIDTH {
                let words = u32x16::load_array_ref(simd, &step.0[first + vector]);
                weights[vector] = f32x16::from_bits(match (PACKED, half) {
                    (1, _) => words,
                    (_, 0) => words << 16,
                    _ => words & 0xffff_0000,
                });
            }
            for row in 0..ROWS {
                // SAFETY: the length was asserted above.
                let input = unsafe { *tile.inputs.get_unchecked(row * tile.input_stride + index * PACKED + half) };
                let input = f32x16::splat(simd, f32::from_bits(input));
                for vector in 0..WIDTH {
                    sums[row][vector] = weights[vector].mul_add(input, sums[row][vector]);
                }
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..WIDTH {
            // SAFETY: the tile owns these sums.
            unsafe { place(row, vector).write(sums[row][vector].to_array()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::engine::Precision;

    /// This processor's instruction set, and the narrower ones that other users have.
    fn levels() -> Vec<Level> {
        let mut levels = vec![Level::new(), Level::baseline()];
        #[cfg(target_arch = "x86_64")]
        levels.extend(Level::new().as_avx2().map(Level::Avx2));
        levels
    }

    #[test]
    fn every_kernel_agrees_with_a_plain_sum_and_ignores_batch_mates() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for (rows, inputs, outputs) in [(1, 2, 1), (5, 64, 64), (13, 50, 130), (8, 2500, 70), (2, 1154, 200)] {
            // Values that bf16 holds exactly, so that every arithmetic has the same true answer.
            let mut draw = |count| (0..count).map(|_| bf16::from_f32(rng.random_range(-1.0..1.0))).collect::<Vec<_>>();
            let widen = |values: &[bf16]| values.iter().map(|value| value.to_f32()).collect::<Vec<_>>();
            let (weights, x) = (draw(outputs * inputs), widen(&draw(rows * inputs)));
            let wide = widen(&weights);
            let transposed = crate::engine::cpu::gradients::transpose(&wide, inputs, outputs);
            let (by_row, by_column): (Vec<_>, Vec<_>) =
                (wide.chunks(inputs).collect(), transposed.chunks(outputs).collect());
            for level in levels() {
                for matrix in [
                    PackedMatrix::from_rows(&by_row, Precision::F32),
                    PackedMatrix::from_rows(&by_row, Precision::Bf16),
                    PackedMatrix::from_columns(&by_column, Precision::F32),
                    PackedMatrix::from_columns(&by_column, Precision::Bf16),
                    PackedMatrix::from_bf16(&weights, inputs, Precision::F32),
                    PackedMatrix::from_bf16(&weights, inputs, Precision::Bf16),
                ] {
                    let matrix = PackedMatrix { level, ..matrix };
                    assert_eq!(matrix.row(outputs - 1), wide[(outputs - 1) * inputs..]);
                    for (row, sums) in x.chunks(inputs).zip(matrix.multiply(&x).chunks(outputs)) {
                        assert_eq!(matrix.multiply(row), sums);
                        for (weights, sum) in wide.chunks(inputs).zip(sums) {
                            let exact: f64 = weights.iter().zip(row).map(|(w, x)| f64::from(w * x)).sum();
                            assert!((f64::from(*sum) - exact).abs() < 1e-3);
                        }
                    }
                }
            }
        }
    }
}
