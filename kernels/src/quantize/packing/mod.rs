//! Quantizing a sharded weight to E4M3 in its own layout, so that ZeRO's all-gather moves half the bytes of bf16.
//!
//! Each rank measures the scales that its shard needs, an all-reduce takes their maximum, and each rank encodes its
//! shard. That is done here for MXFP8, and by [`Fp8Shard`] for matrices with one scale.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::{BLOCK, Element, Encoding, Fp8Matrix, Fp8Shard, QuantizedTensor, Quantizer, Scaling, transpose_bytes};
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor};

const ELEMENT: Element = Element::E4M3;
/// Shards start and end at multiples of this many elements.
const ALIGNMENT: usize = 128;

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// The whole matrix. Its one scale serves both GEMMs with the weight.
    Whole,
    /// Each MXFP8 block of 32 elements along a row, for the forward.
    RowBlocks,
    /// Each MXFP8 block of 32 elements along a column, for the input's gradient.
    ColumnBlocks,
}

/// The shape and the scaling of one weight matrix in FP8.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    /// The numbers of rows and columns, with padding.
    pub shape: [usize; 2],
    /// Which elements share a scale.
    pub sharing: Sharing,
}

/// One rank's shard of a matrix: consecutive elements, in row-major order.
#[derive(Clone, Copy)]
pub struct MatrixShard<'a> {
    /// The row-major index of the shard's first element.
    pub first: usize,
    /// One dense row of bf16, or of f32 that is rounded to bf16 first.
    pub values: &'a Tensor,
}

impl Sharing {
    /// The dtype of the scales: f32, or E8M0 bytes. In either, the maximum of two shards' scales suits both shards.
    pub fn scale_type(self) -> DType {
        if self == Self::Whole { DType::F32 } else { DType::U8 }
    }
}

impl Packing {
    /// The number of the matrix's scales.
    pub fn scales(self) -> usize {
        let [rows, cols] = self.shape;
        match self.sharing {
            Sharing::Whole => Fp8Shard::SCALE_PITCH,
            Sharing::RowBlocks => rows * cols.div_ceil(BLOCK),
            Sharing::ColumnBlocks => rows.div_ceil(BLOCK) * cols,
        }
    }

    /// Sets `scales`, a row of zeros, to the MXFP8 scales that the shard `own` would need by itself.
    pub fn measure(self, own: MatrixShard, scales: &Tensor) -> Result<()> {
        self.check("measure", own, scales)?;
        if scales.device().is_cpu() { cpu::measure(self, own, scales) } else { gpu::measure(self, own, scales) }
    }

    /// Quantizes the shard `own` to MXFP8, into the row `elements`.
    pub fn encode(self, own: MatrixShard, scales: &Tensor, elements: &Tensor) -> Result<()> {
        self.check("encode", own, scales)?;
        check_bytes("encode", scales, elements, own.values.shape())?;
        if scales.device().is_cpu() {
            cpu::encode(self, own, scales, elements)
        } else {
            gpu::encode(self, own, scales, elements)
        }
    }

    /// Dequantizes the whole matrix to bf16.
    pub(super) fn decoded(self, elements: &Tensor, scales: &Tensor) -> Result<Tensor> {
        let values = Tensor::empty(scales.device(), DType::Bf16, self.shape[0], self.shape[1])?;
        let decode = if scales.device().is_cpu() { cpu::decode } else { gpu::decode };
        decode(self, elements, scales, &values).map(|()| values)
    }

    /// The whole matrix's bytes, transposed.
    pub(super) fn transposed(self, elements: &Tensor) -> Result<Tensor> {
        let row = elements.reshape(1, elements.len())?;
        let transposed = row.empty_like()?;
        transpose_bytes(&[self.shape], &row, &transposed)?;
        transposed.reshape(self.shape[1], self.shape[0])
    }

    /// The whole matrix as a GEMM operand. Its GEMMs give the bits that quantizing its bf16 values would give.
    pub fn operand(self, elements: &Tensor, scales: &Tensor) -> Result<QuantizedTensor> {
        let device = scales.device();
        let check = Check::new("decode", scales);
        check.dense("scales", scales, self.sharing.scale_type(), [1, self.scales()])?;
        check.that(self.shape.iter().all(|side| side.is_multiple_of(16)), || {
            format!("{:?} is not padded", self.shape)
        })?;
        check_bytes("decode", scales, elements, self.shape)?;
        let is_whole = self.sharing == Sharing::Whole;
        if is_whole && device.multiplies_fp8() {
            let encoding = Encoding { element: self.element(device), scales: scales.clone(), blocks: None };
            return Ok(QuantizedTensor::of_packed(
                self,
                Fp8Matrix { values: elements.clone(), encoding: Some(encoding) },
            ));
        }
        // Quantizing the values again rounds nothing.
        let scaling = if is_whole { Scaling::Current } else { Scaling::Mx };
        let quantizer = Quantizer { element: ELEMENT, scaling, seen: None };
        Ok(QuantizedTensor::of_rounded(self.decoded(elements, scales)?, quantizer))
    }

    fn check(self, op: &'static str, own: MatrixShard, scales: &Tensor) -> Result<()> {
        let range = own.range();
        let [rows, cols] = self.shape;
        let is_aligned = (range.start | range.end).is_multiple_of(ALIGNMENT) && own.values.is_vectorized();
        Check::new(op, scales)
            .that(self.sharing != Sharing::Whole, || "the matrix has no blocks".into())?
            .dense("scales", scales, DType::U8, [1, self.scales()])?
            .floats("values", own.values, [1, range.len()])?
            .that(is_aligned && !range.is_empty() && range.end <= rows * cols && cols.is_multiple_of(16), || {
                format!("{range:?} is no aligned shard of a padded {:?}", self.shape)
            })
            .map(drop)
    }

    fn element(self, device: &Device) -> Element {
        if self.sharing == Sharing::Whole { ELEMENT.on(device) } else { ELEMENT }
    }

    /// The index of the scale of the element at `place`.
    fn scale_index(self, place: usize) -> usize {
        let cols = self.shape[1];
        match self.sharing {
            Sharing::Whole => 0,
            Sharing::RowBlocks => place / cols * cols.div_ceil(BLOCK) + place % cols / BLOCK,
            Sharing::ColumnBlocks => place / cols / BLOCK * cols + place % cols,
        }
    }
}

impl MatrixShard<'_> {
    fn range(self) -> Range<usize> {
        self.first..self.first + self.values.len()
    }
}

fn check_bytes(op: &'static str, scales: &Tensor, elements: &Tensor, shape: [usize; 2]) -> Result<()> {
    let check = Check::new(op, scales);
    check.that(elements.byte_offset().is_multiple_of(16), || format!("{elements:?} must be aligned to 16 bytes"))?;
    check.dense("elements", elements, DType::U8, shape).map(drop)
}
