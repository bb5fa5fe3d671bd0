//! A tensor as the GEMMs of a [`Weight`](super::weight::Weight) read it.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::gemm::Operand;
use primus_rt_kernels::quantize::QuantizedTensor;

use crate::error::{Error, Result};

/// An input, a weight or an output's gradient, as GEMMs read it: quantized for a weight's FP8 rows, and plain for its
/// other rows.
#[derive(Clone)]
pub(super) struct Operands {
    pub quantized: Option<QuantizedTensor>,
    pub plain: Option<Tensor>,
}

impl Operands {
    /// The operands of the FP8 GEMM and of the unquantized one, where the weight has such rows.
    pub fn each(&self) -> [Option<Operand<'_>>; 2] {
        [self.quantized.as_ref().map(Operand::from), self.plain.as_ref().map(Operand::from)]
    }

    /// The operand of a weight that has one kind of rows, as a GEMM with an epilogue needs.
    pub fn only(&self) -> Result<Operand<'_>> {
        match self.each() {
            [Some(operand), None] | [None, Some(operand)] => Ok(operand),
            _ => Err(Error::Misuse("a partly quantized weight has no single GEMM".into())),
        }
    }

    /// Whether the operand takes one byte for each value of each copy, once it is [written](Self::written).
    pub fn is_compact(&self) -> bool {
        self.plain.is_none() && self.quantized.as_ref().is_some_and(QuantizedTensor::is_compact)
    }

    /// Writes the FP8 copies now, in one pass.
    pub fn written(self) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(QuantizedTensor::written).transpose()?, ..self })
    }

    /// Writes the FP8 copies now if that takes no extra memory. Otherwise each GEMM makes the copy that it reads.
    pub fn written_if_free(self) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(QuantizedTensor::written_if_free).transpose()?, ..self })
    }

    /// Drops the FP8 copy that the weight gradient does not read.
    pub fn for_weight_grad(self) -> Self {
        Self { quantized: self.quantized.map(QuantizedTensor::for_weight_grad), ..self }
    }

    /// The number of tokens in an input or an output's gradient.
    pub fn height(&self) -> usize {
        self.quantized.as_ref().map(|part| part.shape()[0]).or(self.plain.as_ref().map(Tensor::height)).unwrap_or(0)
    }
}
