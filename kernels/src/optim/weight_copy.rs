//! The copy of the master weights that GEMMs read. An update writes it in the same pass as the master weights.

use std::ops::Range;

use crate::device::gpu::{Argument, Source, arguments, source};
use crate::quantize::{Element, Fp8Shard, fp8_defines};
use crate::validate::Check;
use crate::{Device, Result, Tensor, ops};

pub(super) const WEIGHT_COPY_HEADER: Source = source!("weight_copy.cuh");

/// One row of master weights, rounded.
#[derive(Clone)]
pub enum WeightCopy {
    /// The weights in the run's own precision.
    Plain(Tensor),
    /// The weights in FP8. Their scales must be [settled](Fp8Shard::rescale) before a GEMM reads them.
    Fp8(Fp8Shard),
}

impl WeightCopy {
    /// A view of some of the weights.
    pub fn columns(&self, range: Range<usize>) -> Result<Self> {
        match self {
            Self::Plain(weights) => weights.columns(range).map(Self::Plain),
            Self::Fp8(shard) => shard.columns(range).map(Self::Fp8),
        }
    }

    /// Rounds `master` into the copy, in a pass of its own.
    pub fn write(&self, master: &Tensor) -> Result<()> {
        match self {
            Self::Plain(weights) => ops::copy(&master.reshape(1, master.len())?, weights),
            Self::Fp8(shard) => shard.write(master),
        }
    }

    pub(super) fn elements(&self) -> &Tensor {
        match self {
            Self::Plain(weights) => weights,
            Self::Fp8(shard) => shard.elements(),
        }
    }

    pub(super) fn check(&self, check: &Check, master: &Tensor) -> Result<()> {
        match self {
            Self::Plain(weights) => check.floats("weights", weights, [1, master.len()]).map(drop),
            Self::Fp8(shard) => shard.check(master),
        }
    }

    /// The constants that `weight_copy.cuh` needs.
    pub(super) fn defines(copy: Option<&Self>, device: &Device) -> Vec<(&'static str, usize)> {
        let bytes = copy.map_or(2, |copy| copy.elements().dtype().size());
        [&[("COPY_BYTES", bytes)][..], &fp8_defines(Element::E4M3.on(device))].concat()
    }

    /// A kernel's arguments for `COPY_PARAMETERS`.
    pub(super) fn arguments(copy: Option<&Self>) -> [Argument; 3] {
        let none = None::<&Tensor>;
        match copy {
            Some(Self::Fp8(shard)) => shard.arguments(),
            _ => *arguments![copy.map(Self::elements), none, none],
        }
    }
}
