//! A rank's shard of several weight matrices in E4M3, each with one scale that follows from its present values.
//!
//! Scales are powers of two, so an update seldom changes one. The optimizer's kernel therefore encodes each new weight
//! under the old scale, and notes the scale that each *strip* of 128 elements needs. A matrix's scale is the largest of
//! those, over all ranks. Only where it has changed are the weights read and encoded again.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use self::gpu::FP8_SHARD_HEADER;
use crate::device::gpu::{Argument, arguments};
use crate::device::meta::Cost;
use crate::validate::Check;
use crate::{DType, Error, Result, Tensor};

/// The number of elements in a strip. Shards and matrices start and end at multiples of it.
const STRIP: usize = 128;

/// One row of weights as FP8 bytes. Weights are rounded to bf16 before they are encoded.
#[derive(Clone)]
pub struct Fp8Shard {
    elements: Tensor,
    /// An E8M0 byte for each strip: the scale under which it is encoded.
    used: Tensor,
    /// An E8M0 byte for each strip: the least scale under which it would not saturate.
    needed: Tensor,
}

impl Fp8Shard {
    /// The number of f32 that each matrix has in a row of scales. Only the first is used, which the vendors' libraries
    /// want aligned to 16 bytes.
    pub const SCALE_PITCH: usize = 4;

    /// Wraps the row of bytes `elements`, which are unspecified until they are [written](Self::write).
    pub fn new(elements: &Tensor) -> Result<Self> {
        let check = Check::new("fp8_shard", elements);
        let is_aligned = elements.len().is_multiple_of(STRIP) && elements.byte_offset().is_multiple_of(16);
        check.that(is_aligned, || format!("{elements:?} is not made of aligned strips"))?;
        check.dense("elements", elements, DType::U8, [1, elements.len()])?;
        let of_strips = || Tensor::zeros(elements.device(), DType::U8, 1, elements.len() / STRIP);
        Ok(Self { elements: elements.clone(), used: of_strips()?, needed: of_strips()? })
    }

    /// A view of whole strips.
    pub fn columns(&self, range: Range<usize>) -> Result<Self> {
        if !(range.start | range.end).is_multiple_of(STRIP) {
            return Err(Error::argument("fp8_shard", format!("{range:?} cuts a strip of {STRIP} elements")));
        }
        let strips = range.start / STRIP..range.end / STRIP;
        let used = self.used.columns(strips.clone())?;
        Ok(Self { elements: self.elements.columns(range)?, used, needed: self.needed.columns(strips)? })
    }

    /// Encodes `values` under the scales in use, as an update does. [`Self::measure`] and [`Self::rescale`] must follow.
    pub fn write(&self, values: &Tensor) -> Result<()> {
        self.check(values)?;
        if values.device().is_cpu() { cpu::write(self, values) } else { gpu::write(self, values) }
    }

    /// Sets each matrix's entry of `scales` to the scale that its part of this shard needs, or to infinity if a value
    /// is not finite. Matrix `i` has the shard's elements from `edges[i]` up to `edges[i + 1]`.
    pub fn measure(&self, edges: &[usize], scales: &Tensor) -> Result<()> {
        let edges = self.in_strips(edges, scales)?;
        scales.zero()?;
        if scales.device().is_cpu() { cpu::measure(self, &edges, scales) } else { gpu::measure(self, &edges, scales) }
    }

    /// Encodes the `values` that were written again, wherever `scales` has another scale than the one in use.
    pub fn rescale(&self, values: &Tensor, edges: &[usize], scales: &Tensor) -> Result<()> {
        self.check(values)?;
        let edges = self.in_strips(edges, scales)?;
        let _cost = values.device().costs(|| Cost::Bytes(self.used.bytes()));
        let rescale = if values.device().is_cpu() { cpu::rescale } else { gpu::rescale };
        rescale(self, values, &edges, scales)
    }

    pub(crate) fn elements(&self) -> &Tensor {
        &self.elements
    }

    /// A kernel's arguments `elements`, `used` and `needed`.
    pub(crate) fn arguments(&self) -> [Argument; 3] {
        *arguments![&self.elements, &self.used, &self.needed]
    }

    /// Checks that `values` can be this shard's unquantized weights.
    pub(crate) fn check(&self, values: &Tensor) -> Result<()> {
        let check = Check::new("fp8_shard", &self.elements);
        check.floats("values", values, self.elements.shape())?;
        check.that(values.is_vectorized(), || format!("{values:?} must be aligned to 8 elements")).map(drop)
    }

    /// Checks the matrices' `edges` and `scales`, and returns the edges counted in strips.
    fn in_strips(&self, edges: &[usize], scales: &Tensor) -> Result<Vec<usize>> {
        let check = Check::new("fp8_shard", &self.elements);
        let fits = |edge: &usize| edge.is_multiple_of(STRIP) && *edge <= self.elements.len();
        check.that(edges.len() > 1 && edges.is_sorted() && edges.iter().all(fits), || {
            format!("{edges:?} do not divide {:?} into whole strips", self.elements)
        })?;
        check.dense("scales", scales, DType::F32, [1, (edges.len() - 1) * Self::SCALE_PITCH])?;
        Ok(edges.iter().map(|edge| edge / STRIP).collect())
    }
}
