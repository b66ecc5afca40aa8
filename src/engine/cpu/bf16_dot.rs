//! The matrix tile on AVX-512's bf16 dot product, which does twice the work of an f32 multiply-add.

use std::arch::x86_64::{
    __m512bh, __m512i, _mm512_dpbf16_ps, _mm512_loadu_ps, _mm512_set1_epi32, _mm512_setzero_ps, _mm512_storeu_ps,
};
use std::mem::transmute;

use rayon::prelude::*;

use super::matrix::{Tile, VECTORS};
use super::vector::{LANES, prefetch, round_to_bf16};

pub fn is_available() -> bool {
    super::level().as_avx512().is_some() && is_x86_feature_detected!("avx512bf16")
}

/// Rounds to bf16, two values to a word.
pub fn round_to_pairs(values: &[f32]) -> Vec<u32> {
    const CHUNK: usize = 16 * 1024;
    #[target_feature(enable = "avx512f")]
    fn convert(values: &[f32], out: &mut [u16]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = round_to_bf16(*value) as u16;
        }
    }
    assert!(is_available());
    let mut pairs = vec![0; values.len() / 2];
    let chunks = values.par_chunks(CHUNK).zip(bytemuck::cast_slice_mut(&mut pairs).par_chunks_mut(CHUNK));
    // SAFETY: the feature was checked above.
    chunks.for_each(|(values, out)| unsafe { convert(values, out) });
    pairs
}

/// # Safety
/// [`is_available`] must hold, and the tile must own its sums.
#[target_feature(enable = "avx512f,avx512bf16")]
#[expect(clippy::needless_range_loop, reason = "indexed loops over constant sizes unroll into registers")]
pub unsafe fn multiply_tile<const ROWS: usize>(tile: &Tile) {
    assert!((ROWS - 1) * tile.input_stride + tile.steps.len() <= tile.inputs.len());
    // SAFETY: the inputs' length is asserted above, the sums are the caller's promise, and any bits are a valid vector.
    unsafe {
        let place = |row: usize, vector: usize| tile.sums.add(row * tile.sum_stride + vector * LANES);
        let mut sums = [[_mm512_setzero_ps(); VECTORS]; ROWS];
        if tile.resume {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = _mm512_loadu_ps(place(row, vector));
                }
            }
        }
        for (index, step) in tile.steps.iter().enumerate() {
            prefetch(tile.ahead.wrapping_add(index * tile.ahead_stride));
            let weights = transmute::<[[u32; LANES]; VECTORS], [__m512bh; VECTORS]>(step.0);
            for row in 0..ROWS {
                let pair = _mm512_set1_epi32(tile.inputs.get_unchecked(row * tile.input_stride + index).cast_signed());
                for vector in 0..VECTORS {
                    let pair = transmute::<__m512i, __m512bh>(pair);
                    sums[row][vector] = _mm512_dpbf16_ps(sums[row][vector], weights[vector], pair);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                _mm512_storeu_ps(place(row, vector), sums[row][vector]);
            }
        }
    }
}
