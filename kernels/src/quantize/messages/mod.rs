//! An activation in FP8 on its way to another rank: each row holds its elements, and then its own scales.
//!
//! The rows can therefore be copied and sent one by one. They decode to values that the same quantizer does not change,
//! so the GEMM that reads them gets the bytes that it would have got from the activation itself.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::{BLOCK, Element, Quantizer, Source};
use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// The format of encoded rows.
#[derive(Clone, Copy)]
struct Format {
    element: Element,
    /// Whether each MXFP8 block has a scale. Otherwise a row has one. A scale is an E8M0 byte.
    by_blocks: bool,
    /// The number of elements in a row.
    width: usize,
}

impl Format {
    /// The bytes of a row, with the zeros that pad its scales.
    fn row_bytes(self) -> usize {
        self.width + padded(if self.by_blocks { self.width.div_ceil(BLOCK) } else { 1 })
    }
}

impl Quantizer {
    /// Quantizes each row of the bf16 activation `x` to a row of bytes, and raises the running amax.
    pub fn encode_rows(&self, x: &Tensor) -> Result<Tensor> {
        let check = Check::new("encode_rows", x);
        check.activation("x", x, x.shape())?.that(x.dtype() == DType::Bf16, || format!("{x:?} is not bf16"))?;
        self.check(&check)?;
        let format = self.format(x, x.width());
        let expected = self.expected(&Source::from(x.clone()))?;
        let bytes = Tensor::empty(x.device(), DType::U8, x.height(), format.row_bytes())?;
        let encode = if x.device().is_cpu() { cpu::encode } else { gpu::encode };
        encode(format, x, expected.as_ref(), self.seen.as_ref(), &bytes).map(|()| bytes)
    }

    /// The bf16 values that the `bytes` of [`Self::encode_rows`] stand for, in rows of this `width`.
    pub fn decode_rows(&self, bytes: &Tensor, width: usize) -> Result<Tensor> {
        let format = self.format(bytes, width);
        let x = Tensor::empty(bytes.device(), DType::Bf16, bytes.height(), width)?;
        Check::new("decode_rows", &x)
            .activation("x", &x, x.shape())?
            .dense("the bytes", bytes, DType::U8, [bytes.height(), format.row_bytes()])?
            .that(bytes.is_vectorized(), || format!("{bytes:?} is not aligned"))?;
        let decode = if x.device().is_cpu() { cpu::decode } else { gpu::decode };
        decode(format, bytes, &x).map(|()| x)
    }

    fn format(&self, tensor: &Tensor, width: usize) -> Format {
        Format { element: self.element_on(tensor.device()), by_blocks: self.is_by_blocks(), width }
    }
}
