//! Sixteen-lane helpers shared by the kernels. The width is fixed so that sums have one order on every processor.

use fearless_simd::{Simd, f32x16, prelude::*};
use half::f16;
use half::slice::HalfFloatSliceExt;

pub const LANES: usize = 16;

/// Whether one vector is one register, which leaves room for tiles of four vectors in place of one.
#[inline(always)]
pub fn is_wide<S: Simd>() -> bool {
    S::f32s::LEN == LANES
}

/// Loads up to sixteen values, and fills the other lanes.
#[inline(always)]
pub fn load_padded<S: Simd>(simd: S, values: &[f32], fill: f32) -> f32x16<S> {
    if let Some(whole) = values.first_chunk::<LANES>() {
        return f32x16::load_array_ref(simd, whole);
    }
    let mut padded = [fill; LANES];
    padded[..values.len()].copy_from_slice(values);
    f32x16::load_array(simd, padded)
}

/// Stores as many lanes as fit.
#[inline(always)]
pub fn store_clipped<S: Simd>(vector: f32x16<S>, out: &mut [f32]) {
    match out.first_chunk_mut::<LANES>() {
        Some(whole) => vector.store_array(whole),
        None => out.copy_from_slice(&vector.to_array()[..out.len()]),
    }
}

/// `e^x` to within two units in the last place. Arguments are held to the range where it is a normal number.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2: (f32, f32) = (0.693_359_4, -2.121_944_4e-4);
    // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = f32x16::splat(simd, 60.0).min(f32x16::splat(simd, -60.0).max(x));
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2.1, twos.mul_add(-LN_2.0, x));
    let mut series = f32x16::splat(simd, 1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = series.mul_add(rest, coefficient);
    }
    series * f32x16::from_bits(rounded.to_bits() << 23)
}

/// The bits of the nearest bf16, ties to even. Unlike `half`'s conversion it has no branch, so loops of it vectorise.
#[inline(always)]
pub fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// The sum of the products, in one fixed order.
#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = f32x16::splat(simd, 0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sums = load_padded(simd, a, 0.0).mul_add(load_padded(simd, b, 0.0), sums);
    }
    sums.reduce_sum()
}

/// Asks for the cache line at `address`, which may lie outside any allocation.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// A number format of the attention cache.
pub trait Element: Copy + Default + Send + Sync {
    fn narrow<S: Simd>(simd: S, vector: f32x16<S>) -> [Self; LANES];
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S>;
}

impl Element for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(_: S, vector: f32x16<S>) -> [Self; LANES] {
        vector.to_array()
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        f32x16::load_array_ref(simd, lanes)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn narrow<S: Simd>(_: S, vector: f32x16<S>) -> [Self; LANES] {
        let mut lanes = [f16::ZERO; LANES];
        lanes.convert_from_f32_slice(vector.as_slice());
        lanes
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        // `half` looks up the processor's features on every call, which is too slow for the innermost loop.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: each level's token proves its instructions, F16C among them, and the loads cover `lanes` exactly.
        unsafe {
            use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_loadu_si256, _mm512_cvtph_ps};
            let at = lanes.as_ptr();
            if simd.level().as_avx512().is_some() {
                return f32x16::load_array(simd, bytemuck::cast(_mm512_cvtph_ps(_mm256_loadu_si256(at.cast()))));
            }
            if simd.level().as_avx2().is_some() {
                let low = _mm256_cvtph_ps(_mm_loadu_si128(at.cast()));
                let high = _mm256_cvtph_ps(_mm_loadu_si128(at.add(8).cast()));
                return f32x16::load_array(simd, bytemuck::cast([low, high]));
            }
        }
        let mut values = [0.0; LANES];
        lanes.convert_to_f32_slice(&mut values);
        f32x16::load_array(simd, values)
    }
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for step in -6000..6000 {
            let x = step as f32 / 100.0;
            let ours = dispatch!(Level::new(), simd => exp(simd, f32x16::splat(simd, x))[0]);
            assert!((f64::from(ours) / f64::from(x).exp() - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "at {x}");
        }
    }
}
