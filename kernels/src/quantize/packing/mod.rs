//! A weight as E4M3 bytes in its own order, so that ranks which each own a stretch of it can gather half as much.
//!
//! Each measures its stretch, all take the largest of their scales, and each encodes its stretch.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::{BLOCK, Element, Encoding, Fp8Matrix, QuantizedTensor, Quantizer, Scaling};
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor};

const ELEMENT: Element = Element::E4M3;
/// Stretches start and end at multiples of this many elements.
const ALIGNMENT: usize = 128;

/// Which elements share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// The whole matrix. Its one scale serves both GEMMs with the weight.
    Whole,
    /// Each 32 neighbours in a row, for the forward.
    RowBlocks,
    /// Each 32 neighbours in a column, for the input's gradient.
    ColumnBlocks,
}

/// How one matrix is packed.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    /// Rows and columns, both padded.
    pub shape: [usize; 2],
    /// Its scales.
    pub sharing: Sharing,
}

/// Consecutive elements of a matrix.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    /// The first one's place, counted row by row.
    pub first: usize,
    /// One dense row of bf16, or of f32 that is rounded to bf16 first.
    pub values: &'a Tensor,
}

impl Sharing {
    /// How its scales are stored. In either type, the larger of two serves the elements of both.
    pub fn scale_type(self) -> DType {
        if self == Self::Whole { DType::F32 } else { DType::U8 }
    }
}

impl Packing {
    /// How many scales it has.
    pub fn scales(self) -> usize {
        let [rows, cols] = self.shape;
        match self.sharing {
            // Only the first is used. The vendors' libraries want it aligned to 16 bytes.
            Sharing::Whole => 4,
            Sharing::RowBlocks => rows * cols.div_ceil(BLOCK),
            Sharing::ColumnBlocks => rows.div_ceil(BLOCK) * cols,
        }
    }

    /// Sets `scales`, a row of zeros, to those that `own` would need by itself.
    pub fn measure(self, own: Stretch, scales: &Tensor) -> Result<()> {
        self.check("measure", own, scales)?;
        if scales.device().is_cpu() { cpu::measure(self, own, scales) } else { gpu::measure(self, own, scales) }
    }

    /// Sets the row `elements` to the bytes of `own`.
    pub fn encode(self, own: Stretch, scales: &Tensor, elements: &Tensor) -> Result<()> {
        self.check("encode", own, scales)?;
        check_bytes("encode", scales, elements, own.values.shape())?;
        if scales.device().is_cpu() {
            cpu::encode(self, own, scales, elements)
        } else {
            gpu::encode(self, own, scales, elements)
        }
    }

    /// The values that the whole matrix's bytes stand for, in bf16.
    pub(super) fn decoded(self, elements: &Tensor, scales: &Tensor) -> Result<Tensor> {
        let values = Tensor::empty(scales.device(), DType::Bf16, self.shape[0], self.shape[1])?;
        let decode = if scales.device().is_cpu() { cpu::decode } else { gpu::decode };
        decode(self, elements, scales, &values).map(|()| values)
    }

    /// The whole matrix's bytes, transposed.
    pub(super) fn transposed(self, elements: &Tensor) -> Result<Tensor> {
        let transposed = Tensor::empty(elements.device(), DType::U8, self.shape[1], self.shape[0])?;
        let transpose = if elements.device().is_cpu() { cpu::transpose } else { gpu::transpose };
        transpose(self, elements, &transposed).map(|()| transposed)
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
        let scaling = if is_whole { Scaling::Measured } else { Scaling::Blocks };
        let quantizer = Quantizer { element: ELEMENT, scaling, seen: None };
        Ok(QuantizedTensor::of_rounded(self.decoded(elements, scales)?, quantizer))
    }

    fn check(self, op: &'static str, own: Stretch, scales: &Tensor) -> Result<()> {
        let range = own.range();
        let [rows, cols] = self.shape;
        let is_aligned = (range.start | range.end).is_multiple_of(ALIGNMENT) && own.values.is_vectorized();
        Check::new(op, scales)
            .dense("scales", scales, self.sharing.scale_type(), [1, self.scales()])?
            .floats("values", own.values, [1, range.len()])?
            .that(is_aligned && !range.is_empty() && range.end <= rows * cols && cols.is_multiple_of(16), || {
                format!("{range:?} is no aligned stretch of a padded {:?}", self.shape)
            })
            .map(drop)
    }

    fn element(self, device: &Device) -> Element {
        if self.sharing == Sharing::Whole { ELEMENT.on(device) } else { ELEMENT }
    }

    /// Which scale serves the element at `place`.
    fn scale_index(self, place: usize) -> usize {
        let cols = self.shape[1];
        match self.sharing {
            Sharing::Whole => 0,
            Sharing::RowBlocks => place / cols * cols.div_ceil(BLOCK) + place % cols / BLOCK,
            Sharing::ColumnBlocks => place / cols / BLOCK * cols + place % cols,
        }
    }
}

impl Stretch<'_> {
    fn range(self) -> Range<usize> {
        self.first..self.first + self.values.len()
    }
}

fn check_bytes(op: &'static str, scales: &Tensor, elements: &Tensor, shape: [usize; 2]) -> Result<()> {
    let check = Check::new(op, scales);
    check.that(elements.byte_offset().is_multiple_of(16), || format!("{elements:?} must be aligned to 16 bytes"))?;
    check.dense("elements", elements, DType::U8, shape).map(drop)
}
