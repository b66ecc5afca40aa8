//! Where and how precisely the engine computes.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use candle_core::{DType, Device};
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;

/// The user's choices. What is left out is chosen from the machine and the checkpoint.
#[derive(Debug, Clone, Copy, Default)]
pub struct EngineOptions {
    pub device: Option<DeviceChoice>,
    pub precision: Option<Precision>,
    /// The most that the attention cache may take.
    pub cache_memory: Option<ByteSize>,
}

/// The number format of matrix products and the attention cache. Sums are kept in f32 in both.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Bf16,
    F32,
}

/// A processor, as `--device` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum DeviceChoice {
    Cpu,
    /// The operations that a GPU runs, on the CPU: slow, and there to check both paths against each other.
    CpuReference,
    Cuda(usize),
    Metal,
}

impl FromStr for DeviceChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Self::Cpu,
            ("cpu-reference", _) => Self::CpuReference,
            ("cuda", _) => Self::Cuda(0),
            ("metal", _) => Self::Metal,
            (_, Some(Ok(index))) => Self::Cuda(index),
            _ => bail!("unknown device `{text}`; use cpu, cuda, cuda:N, metal or cpu-reference"),
        })
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// The kind of device, without its index: twin GPUs give the same replies.
impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::CpuReference => "cpu-reference",
            Self::Cuda(_) => "cuda",
            Self::Metal => "metal",
        })
    }
}

/// [`EngineOptions`] with every choice made.
#[derive(Debug, Clone)]
pub struct Runtime {
    pub choice: DeviceChoice,
    pub precision: Precision,
    pub(super) device: Device,
    /// The type that weight matrices are held in.
    pub(super) weight_type: DType,
    pub(super) cache_memory: Option<ByteSize>,
}

impl Runtime {
    /// Opens the device. The default precision never rounds a weight: bf16 for a bf16 checkpoint, else f32.
    pub fn new(options: EngineOptions, checkpoint: &Checkpoint) -> Result<Self> {
        let choice = options.device.unwrap_or(if cfg!(feature = "cuda") {
            DeviceChoice::Cuda(0)
        } else if cfg!(feature = "metal") {
            DeviceChoice::Metal
        } else {
            DeviceChoice::Cpu
        });
        let device = match choice {
            DeviceChoice::Cpu | DeviceChoice::CpuReference => Ok(Device::Cpu),
            DeviceChoice::Cuda(index) => Device::new_cuda(index),
            DeviceChoice::Metal => Device::new_metal(0),
        }
        .with_context(|| format!("cannot use {choice}; build with `--features {choice}`, or pass --device cpu"))?;

        let stored_as_bf16 = checkpoint.weights()?.all_matrices_are_bf16();
        let precision = options.precision.unwrap_or(if stored_as_bf16 { Precision::Bf16 } else { Precision::F32 });
        // Our kernels widen bf16 weights in registers, which is exact, so f32 needs no second copy of them.
        let narrow = precision == Precision::Bf16 || (stored_as_bf16 && choice == DeviceChoice::Cpu);
        let weight_type = if narrow { DType::BF16 } else { DType::F32 };
        Ok(Self { choice, precision, device, weight_type, cache_memory: options.cache_memory })
    }

    pub(super) fn uses_own_kernels(&self) -> bool {
        self.choice == DeviceChoice::Cpu
    }

    pub(super) fn cache_type(&self) -> DType {
        match self.precision {
            Precision::Bf16 => DType::F16,
            Precision::F32 => DType::F32,
        }
    }
}
