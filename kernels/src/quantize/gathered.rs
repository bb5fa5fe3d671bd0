//! Quantizing an activation before its all-gather, so that the collective moves half the bytes of bf16.

use super::{Fp8Matrix, Packing, QuantizedTensor, Quantizer, Scaling, Sharing};
use crate::{Device, Error, Tensor};

/// One rank's rows of an activation in FP8, under a scale that all ranks share.
#[derive(Clone)]
pub struct Fp8Rows(Fp8Matrix);

impl Quantizer {
    /// Whether a tensor has one scale, and the GEMMs of `device` read its bytes.
    pub fn can_gather(&self, device: &Device) -> bool {
        !self.is_by_blocks() && self.is_native(device)
    }

    /// Quantizes this rank's rows `x`, if it [can gather](Self::can_gather) them. Under current scaling, `largest` must
    /// turn their amax into the largest of all ranks'.
    pub fn rows_to_gather<E: From<Error>>(
        self,
        x: &Tensor,
        largest: impl FnOnce(Tensor) -> Result<Tensor, E>,
    ) -> Result<Fp8Rows, E> {
        let x = x.clone().into();
        let amax = self.expected(&x)?.ok_or_else(|| Error::argument("quantize", "MXFP8 cannot be gathered"))?;
        let amax = if matches!(self.scaling, Scaling::Current) { largest(amax)? } else { amax };
        let [rows] = Self { scaling: Scaling::Delayed(amax), ..self }.copies(&x, [false], true)?;
        Ok(Fp8Rows(rows))
    }
}

impl Fp8Rows {
    /// Whether a gathered operand can have this many rows. Its transposed copy has no room for padding.
    pub fn can_have(rows: usize) -> bool {
        rows.is_multiple_of(16)
    }

    /// The bytes to gather, one for each element.
    pub fn bytes(&self) -> &Tensor {
        &self.0.values
    }

    /// The `gathered` bytes as a GEMM operand. It gives the bits that quantizing the gathered values would.
    pub fn operand(self, gathered: Tensor) -> QuantizedTensor {
        let packing = Packing { shape: gathered.shape(), sharing: Sharing::Whole };
        QuantizedTensor::of_packed(packing, Fp8Matrix { values: gathered, ..self.0 })
    }
}
