//! `train.precision`, and the keys that keep parts of a model out of FP8.

use primus_rt_kernels::{DType, Device};
use primus_rt_model::{Fp8Recipe, KeptInBf16};
use serde::{Deserialize, Serialize};

use super::reader::{Reader, flag, whole};

/// The number format of a run's GEMMs and activations. Master weights and gradients are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// f32 throughout, on the CPU only.
    F32,
    /// bf16 activations and GEMMs.
    Bf16,
    /// FP8 GEMMs with delayed scaling: one scale per tensor.
    Fp8,
    /// MXFP8 GEMMs: one scale per block of 32 values.
    Mxfp8,
}

impl Precision {
    pub(super) const CHOICES: &str = "\"f32\", \"bf16\", \"fp8\" or \"mxfp8\"";

    /// The precision of a config that names none.
    pub fn default_on(device: &Device) -> Self {
        if device.is_cpu() { Self::F32 } else { Self::Bf16 }
    }

    /// The type of the activations.
    pub fn dtype(self) -> DType {
        if self == Self::F32 { DType::F32 } else { DType::Bf16 }
    }

    /// How GEMMs scale their FP8 operands, if they have any.
    pub fn fp8(self) -> Option<Fp8Recipe> {
        match self {
            Self::F32 | Self::Bf16 => None,
            Self::Fp8 => Some(Fp8Recipe::Delayed),
            Self::Mxfp8 => Some(Fp8Recipe::Mx),
        }
    }

    /// The value of `train.precision`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Mxfp8 => "mxfp8",
        }
    }
}

/// Reads the `train.bf16_*` keys. They are accepted in any precision, so that a run can change `train.precision` alone.
///
/// Only `fp8` quantizes the LM head by default. Where `mxfp8` is simulated, that would only cost time.
pub(super) fn kept_in_bf16(reader: &mut Reader, precision: Option<Precision>) -> KeptInBf16 {
    KeptInBf16 {
        first_layers: reader.or("train.bf16_first_layers", whole(0..=1 << 24), 0),
        last_layers: reader.or("train.bf16_last_layers", whole(0..=1 << 24), 0),
        head: reader.or("train.bf16_head", flag(), precision != Some(Precision::Fp8)),
    }
}

/// A line for the log, if the device has no instructions for GEMMs in `mode`.
pub fn emulation_note(mode: Fp8Recipe, device: &Device) -> Option<String> {
    let format = if mode == Fp8Recipe::Mx { "MXFP8" } else { "FP8" };
    let is_native = if mode == Fp8Recipe::Mx { device.multiplies_mxfp8() } else { device.multiplies_fp8() };
    let through = if device.is_cpu() { "f32" } else { "bf16" };
    (device.is_cpu() || !is_native)
        .then(|| format!("{format} GEMMs are computed exactly through {through}, which gains no speed"))
}
