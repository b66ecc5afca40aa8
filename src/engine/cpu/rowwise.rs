//! Kernels that work on each row by itself.

use fearless_simd::{Simd, dispatch, f32x16, prelude::*};
use rayon::prelude::*;

use super::level;
use super::matrix::PackedMatrix;
use super::vector::{LANES, dot, exp, load_padded, store_clipped};

/// Less work than this is not worth handing to another thread.
pub(super) const VALUES_IN_A_TASK: usize = 16 * 1024;

/// Scores this close to the best are computed again in f32. Rounding the inputs to bf16 moves them far less.
const NEAR_TIE: f32 = 0.25;
const MOST_RESCORED: usize = 8;

fn map_rows(x: &[f32], inputs: usize, outputs: usize, kernel: impl Fn(&[f32], &mut [f32]) + Sync) -> Vec<f32> {
    let mut out = vec![0.0; x.len() / inputs * outputs];
    let rows = x.par_chunks(inputs).zip(out.par_chunks_mut(outputs));
    rows.with_min_len(VALUES_IN_A_TASK.div_ceil(inputs)).for_each(|(row, out)| kernel(row, out));
    out
}

#[inline(always)]
pub(super) fn norm_scale<S: Simd>(simd: S, row: &[f32], epsilon: f32) -> f32 {
    (dot(simd, row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

/// Scales each row to a root mean square of one, then by `weight`.
pub fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    #[inline(always)]
    fn kernel<S: Simd>(simd: S, row: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        let scale = norm_scale(simd, row, epsilon);
        for ((out, value), weight) in out.iter_mut().zip(row).zip(weight) {
            *out = value * scale * weight;
        }
    }
    map_rows(
        x,
        weight.len(),
        weight.len(),
        |row, out| dispatch!(level(), simd => kernel(simd, row, weight, epsilon, out)),
    )
}

/// Adds `other` to each row: it has a row for each, or a single one for all.
pub fn add(x: &[f32], width: usize, other: &[f32]) -> Vec<f32> {
    let mut sums = Vec::with_capacity(x.len());
    for (row, other) in x.chunks(width).zip(other.chunks(width).cycle()) {
        sums.extend(row.iter().zip(other).map(|(a, b)| a + b));
    }
    sums
}

/// `silu(gate) * up`, where a row is `width` gates and then `width` up projections.
pub fn swiglu(x: &[f32], width: usize) -> Vec<f32> {
    #[inline(always)]
    fn kernel<S: Simd>(simd: S, row: &[f32], out: &mut [f32]) {
        let (gates, ups) = row.split_at(out.len());
        for ((gate, up), out) in gates.chunks(LANES).zip(ups.chunks(LANES)).zip(out.chunks_mut(LANES)) {
            let gate = load_padded(simd, gate, 0.0);
            store_clipped(gate / (exp(simd, -gate) + 1.0) * load_padded(simd, up, 0.0), out);
        }
    }
    map_rows(x, 2 * width, width, |row, out| dispatch!(level(), simd => kernel(simd, row, out)))
}

/// For each row of `x`, the output of `matrix` that scores highest, or `None` if a score is not finite.
pub fn argmax(matrix: &PackedMatrix, x: &[f32]) -> Vec<Option<u32>> {
    let scores = matrix.multiply(x);
    let rows = scores.par_chunks(matrix.outputs()).zip(x.par_chunks(matrix.inputs()));
    rows.map(|(scores, row)| {
        let mut close = dispatch!(level(), simd => close_to_best(simd, scores))?;
        if let [only] = close[..] {
            return Some(only as u32);
        }
        close.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let exact = |output: usize| matrix.row(output).iter().zip(row).map(|(w, x)| f64::from(w * x)).sum::<f64>();
        let rescored = close.into_iter().take(MOST_RESCORED).map(|output| (exact(output), output));
        // The lowest index wins a tie, as in PyTorch.
        rescored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1))).map(|(_, output)| output as u32)
    })
    .collect()
}

#[inline(always)]
fn close_to_best<S: Simd>(simd: S, scores: &[f32]) -> Option<Vec<usize>> {
    let (mut best, mut total) = (f32x16::splat(simd, f32::MIN), f32x16::splat(simd, 0.0));
    for chunk in scores.chunks(LANES) {
        let values = load_padded(simd, chunk, chunk[0]);
        (best, total) = (best.max(values), total + values);
    }
    if !total.reduce_sum().is_finite() {
        return None;
    }
    let floor = best.reduce_max() - NEAR_TIE;
    let mut close = Vec::new();
    for (index, chunk) in scores.chunks(LANES).enumerate() {
        if load_padded(simd, chunk, chunk[0]).simd_ge(floor).any_true() {
            close.extend((0..chunk.len()).filter(|&lane| chunk[lane] >= floor).map(|lane| index * LANES + lane));
        }
    }
    Some(close)
}
