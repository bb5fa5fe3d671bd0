//! One quantized copy of a tensor.

use std::ops::Range;

use super::scales::ScaleLayout;
use super::{Element, cpu};
use crate::device::gpu::Arch;
use crate::{DType, Device, Result, Tensor, padded};

/// A quantized matrix whose scales run along its rows, padded with zeros.
#[derive(Clone)]
pub(crate) struct Fp8Matrix {
    /// FP8 bytes, if there is an encoding. Otherwise their dequantized values, which bf16 holds exactly.
    pub values: Tensor,
    pub encoding: Option<Encoding>,
}

/// The format and the scales of a matrix of FP8 bytes.
#[derive(Clone)]
pub(crate) struct Encoding {
    pub element: Element,
    /// One f32, or an E8M0 byte for each block.
    pub scales: Tensor,
    pub(super) blocks: Option<ScaleLayout>,
}

impl Encoding {
    pub fn is_by_blocks(&self) -> bool {
        self.blocks.is_some()
    }
}

impl Fp8Matrix {
    /// Allocates FP8 bytes of this `element` with their scales, or without an `element` the dequantized values.
    pub fn allocate(
        device: &Device,
        [rows, cols]: [usize; 2],
        element: Option<Element>,
        blocks: Option<ScaleLayout>,
    ) -> Result<Self> {
        let shape = element.and(blocks).map_or([rows, padded(cols)], |layout| layout.padded([rows, cols]));
        let values = Tensor::empty(device, element.map_or(DType::Bf16, |_| DType::U8), shape[0], shape[1])?;
        #[cfg(test)]
        super::tests::poison(&values)?;
        let Some(element) = element else { return Ok(Self { values, encoding: None }) };
        if shape[0] > rows {
            values.rows(rows..shape[0])?.zero()?;
        }
        let scales = match blocks {
            // The GEMM reads the padding's scales too, and zero times a stray NaN is NaN.
            Some(layout) => Tensor::zeros(device, DType::U8, 1, layout.len(shape))?,
            None => Tensor::empty(device, DType::F32, 1, 1)?,
        };
        Ok(Self { values, encoding: Some(Encoding { element, scales, blocks }) })
    }

    /// A view of some columns of a matrix that has one scale.
    pub(super) fn columns(&self, range: Range<usize>) -> Result<Self> {
        Ok(Self { values: self.values.columns(range)?, encoding: self.encoding.clone() })
    }

    /// The dequantized matrix. FP8 bytes must be on the CPU.
    pub fn decoded(&self) -> Result<Tensor> {
        self.encoding.as_ref().map_or_else(|| Ok(self.values.clone()), |encoding| cpu::decode(&self.values, encoding))
    }

    pub(super) fn has_hopper_kernels(&self) -> bool {
        has_hopper_fp8(self.values.device()) && self.encoding.as_ref().is_some_and(|encoding| !encoding.is_by_blocks())
    }
}

pub(super) fn has_hopper_fp8(device: &Device) -> bool {
    !device.is_cpu() && device.limits().arch == Arch::Sm90 && device.multiplies_fp8()
}
