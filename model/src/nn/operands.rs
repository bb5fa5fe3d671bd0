//! A tensor as the GEMMs of a [`Weight`](super::weight::Weight) read it.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::gemm::Operand;
use primus_rt_kernels::quantize::{QuantizedTensor, Quantizer};

use crate::error::{Error, Result};

/// An input, a weight or an output's gradient, as GEMMs read it: quantized for a weight's FP8 rows, and plain for its
/// other rows.
#[derive(Clone)]
pub(super) struct Operands {
    pub quantized: Option<QuantizedTensor>,
    pub plain: Option<Tensor>,
}

impl Operands {
    /// A weight `matrix` whose first `fp8_rows` are quantized, if there is a `quantizer`.
    pub fn of_rows(matrix: &Tensor, fp8_rows: usize, quantizer: Option<Quantizer>) -> Result<Self> {
        let first = matrix.rows(0..fp8_rows)?;
        let rest = matrix.rows(fp8_rows..matrix.height())?;
        let quantized = quantizer.map(|quantizer| QuantizedTensor::new(first, quantizer));
        Ok(Self { quantized, plain: (!rest.is_empty()).then_some(rest) })
    }

    /// The operands of the FP8 GEMM and of the unquantized one, where the weight has such rows.
    pub fn each(&self) -> [Option<Operand<'_>>; 2] {
        [self.quantized.as_ref().map(Operand::from), self.plain.as_ref().map(Operand::from)]
    }

    /// The two operands of each GEMM between this tensor and `other`.
    pub fn pairs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (Operand<'a>, Operand<'a>)> {
        self.each().into_iter().zip(other.each()).filter_map(|(first, second)| first.zip(second))
    }

    /// An input in one form: unquantized, if it has that.
    pub fn most_precise(&self) -> Self {
        Self { quantized: self.quantized.clone().filter(|_| self.plain.is_none()), plain: self.plain.clone() }
    }

    /// The number of columns of an output's gradient that are in FP8.
    pub fn quantized_width(&self) -> usize {
        self.quantized.as_ref().map_or(0, |part| part.shape()[1])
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

    /// Writes a weight's row-wise or `transposed` FP8 copy now, for several GEMMs to read.
    pub fn with_copy(self, transposed: bool) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(|part| part.with_copy(transposed)).transpose()?, ..self })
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
