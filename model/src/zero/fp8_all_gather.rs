//! The FP8 all-gather: ranks quantize their shards of the matrices, and gather FP8 bytes in place of bf16.
//!
//! A scale can cover elements of several shards. So after each update the ranks all-reduce the scales, and then each
//! quantizes its own elements. It rounds them to bf16 first, which gives the bits of a rank that holds whole matrices.

use primus_rt_kernels::optim::WeightCopy;
use primus_rt_kernels::quantize::QuantizedTensor;

use super::all_gather::Weights;
use crate::error::{Error, Result};
use crate::params::ParamId;

/// The GEMMs that are about to read a unit's matrices. Each direction needs another copy of an FP8 matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WeightUse {
    Forward,
    Backward,
    Both,
}

impl WeightUse {
    pub(super) fn overlaps(self, other: Self) -> bool {
        self == other || [self, other].contains(&Self::Both)
    }
}

/// A flat buffer's matrices in FP8, under one of the recipes.
pub(super) trait Fp8Weights: Send {
    /// The tensors that must be all-gathered before the GEMMs of `weight_use`.
    fn gathered(&mut self, weight_use: WeightUse) -> Vec<&mut Weights>;

    /// Derives from the gathered tensors whatever else the GEMMs of `weight_use` read.
    fn prepare(&mut self, _weight_use: WeightUse) -> Result<()> {
        Ok(())
    }

    /// The gathered matrix `id` as an operand of FP8 GEMMs.
    fn operand(&self, id: ParamId, weight_use: WeightUse) -> Result<QuantizedTensor>;

    /// The copy that must be written along with this rank's shard of the weights, if there is one.
    fn open_for_update(&mut self) -> Result<Option<WeightCopy>> {
        Ok(None)
    }

    /// Measures this rank's shard of the weights, and starts the all-reduce that gives the new scales.
    fn start_scales(&mut self) -> Result<()>;

    /// Quantizes this rank's shard with the scales from [`Self::start_scales`].
    fn quantize(&mut self) -> Result<()>;
}

pub(super) fn not_gathered(id: ParamId) -> Error {
    Error::Misuse(format!("{id:?} is not gathered in FP8"))
}
