//! CPU kernels, with the instructions chosen at run time.
//!
//! They exist because candle has no bf16 product on the CPU and packs the weights again for every call. Every output is
//! one sum in one fixed order, whatever the tile, thread or batch that it falls in: that is what makes replies repeat.

mod attention;
pub(super) mod attention_gradient;
#[cfg(target_arch = "x86_64")]
mod bf16_dot;
mod cache;
pub(super) mod gradients;
mod matrix;
mod pack;
mod rowwise;
pub(super) mod vector;

use std::sync::LazyLock;

use candle_core::{Result, Storage, Tensor, WithDType, bail};
use fearless_simd::Level;

pub(super) use cache::PagedCache;
pub use matrix::PackedMatrix;
pub use rowwise::{add, argmax, rms_norm, swiglu};

/// The widest instructions at hand. `INJECTBENCH_SIMD=avx2` holds back AVX-512, to time or test the narrower kernels.
pub(super) fn level() -> Level {
    static LEVEL: LazyLock<Level> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        if std::env::var("INJECTBENCH_SIMD").is_ok_and(|name| name == "avx2") {
            return Level::new().as_avx2().map_or(Level::new(), Level::Avx2);
        }
        Level::new()
    });
    *LEVEL
}

/// Lends a contiguous CPU tensor's values, with no copy.
pub(super) fn with_values<T: WithDType, R>(tensor: &Tensor, read: impl FnOnce(&[T]) -> R) -> Result<R> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
        bail!("a CPU kernel needs a contiguous tensor on the CPU")
    };
    Ok(read(&storage.as_slice()?[start..end]))
}

/// Calls a function whose first const parameter is a tile's number of rows, from 1 to 6.
macro_rules! with_rows {
    ($rows:expr, $function:ident::<_ $(, $generic:tt)*>($($argument:expr),*)) => {
        match $rows {
            1 => $function::<1 $(, $generic)*>($($argument),*),
            2 => $function::<2 $(, $generic)*>($($argument),*),
            3 => $function::<3 $(, $generic)*>($($argument),*),
            4 => $function::<4 $(, $generic)*>($($argument),*),
            5 => $function::<5 $(, $generic)*>($($argument),*),
            _ => $function::<6 $(, $generic)*>($($argument),*),
        }
    };
}
use with_rows;

/// Six rows of four vectors fill 24 of AVX-512's 32 registers; six of one fill 12 of AVX2's 16.
const TILE_ROWS: usize = 6;
