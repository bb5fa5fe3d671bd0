//! A tensor as FP8 GEMMs read it. Tensor cores want K contiguous, so it has up to two copies: row-wise and transposed.

use super::{Fp8Matrix, Packing, Pass, Quantizer, Source};
use crate::ops::Groups;
use crate::{Error, Result, Tensor};

/// A linear layer's input, weight or output gradient in FP8. Each copy is either written, or made when a GEMM reads it.
#[derive(Clone)]
pub struct QuantizedTensor {
    shape: [usize; 2],
    /// The row-wise and the transposed copy, if they have been written.
    copies: [Option<Fp8Matrix>; 2],
    /// The unquantized matrix and its quantizer, from which a missing copy is made.
    source: Option<(Source, Quantizer)>,
    /// Whether a weight-gradient GEMM reads the transposed copy. Otherwise it reads the row-wise one.
    pub(crate) needs_transpose: bool,
    /// Whether the GEMMs read the source, rounded to FP8 values in its own layout, and no copy.
    reads_source: bool,
    /// Whether the source holds FP8 values already.
    is_rounded: bool,
    /// The packing, if there are only row-wise bytes, from an all-gather or an op. Other copies are made from them.
    packing: Option<Packing>,
}

impl QuantizedTensor {
    /// Wraps `x` without quantizing it yet.
    pub fn new(x: impl Into<Source>, quantizer: Quantizer) -> Self {
        let x = x.into();
        let shape = x.shape();
        Self { source: Some((x, quantizer)), ..Self::of_copies(shape, [None, None]) }
    }

    /// As [`Self::new`], for values that `quantizer` would not change.
    pub(super) fn of_rounded(x: Tensor, quantizer: Quantizer) -> Self {
        Self { is_rounded: true, ..Self::new(x, quantizer) }
    }

    /// Wraps row-wise FP8 bytes that have one scale.
    pub(super) fn of_packed(packing: Packing, rowwise: Fp8Matrix) -> Self {
        Self { packing: Some(packing), ..Self::of_copies(packing.shape, [Some(rowwise), None]) }
    }

    /// The result of a GEMM's epilogue, which writes no transposed copy.
    pub(crate) fn of_rowwise(copy: Fp8Matrix) -> Self {
        Self { needs_transpose: false, ..Self::of_copies(copy.values.shape(), [Some(copy), None]) }
    }

    pub(crate) fn of_copies(shape: [usize; 2], copies: [Option<Fp8Matrix>; 2]) -> Self {
        Self {
            shape,
            copies,
            source: None,
            needs_transpose: true,
            reads_source: false,
            is_rounded: false,
            packing: None,
        }
    }

    /// Spares the transposed copy where the weight-gradient GEMM can transpose this operand itself, as Hopper's can.
    /// That GEMM's other operand must keep its transposed copy.
    pub fn without_transpose(self) -> Self {
        Self { needs_transpose: self.needs_transpose && !self.has_hopper_kernels(), ..self }
    }

    /// Marks an operand of grouped GEMMs. Only Hopper's grouped GEMM reads FP8 bytes, so elsewhere no copy is written
    /// ahead.
    pub fn grouped(self) -> Self {
        Self { reads_source: !self.has_hopper_kernels(), ..self }
    }

    /// Writes the FP8 copies in one pass, and drops the source.
    pub fn written(self) -> Result<Self> {
        if self.packing.is_some() && self.needs_transpose && !self.reads_source {
            return Ok(Self { packing: None, ..self.with_copy(true)? });
        }
        let Some((x, quantizer)) = self.source.as_ref().filter(|_| !self.reads_source) else { return Ok(self) };
        let as_bytes = quantizer.is_native(x.device());
        let copies = if self.needs_transpose {
            quantizer.copies(x, [false, true], as_bytes)?.map(Some)
        } else {
            quantizer.copies(x, [false], as_bytes).map(|[rowwise]| [Some(rowwise), None])?
        };
        Ok(Self { copies, source: None, ..self })
    }

    /// Writes the copies if that takes no more memory than making each one for its GEMM.
    pub fn written_if_free(self) -> Result<Self> {
        match &self.source {
            _ if self.is_compact() => self.written(),
            Some((x, quantizer)) if x.is_disposable() && !self.reads_source => {
                Ok(Self { copies: quantizer.copies_over(x)?.map(Some), source: None, ..self })
            }
            _ => Ok(self),
        }
    }

    /// Raises the quantizer's running amax as writing a copy would, for a tensor that no GEMM will read.
    pub fn record_amax(&self) -> Result<()> {
        let Some((x, Quantizer { element, seen: Some(seen), .. })) = &self.source else { return Ok(()) };
        Pass::measuring(x, *element, seen).run()
    }

    /// Whether a copy takes one byte for each value, so that both together are no larger than the source.
    pub fn is_compact(&self) -> bool {
        match &self.source {
            Some((x, quantizer)) => quantizer.is_native(x.device()) && !self.reads_source,
            None => self.copies.iter().flatten().all(|copy| copy.encoding.is_some()),
        }
    }

    /// Drops the copy that a weight-gradient GEMM does not read.
    pub fn for_weight_grad(mut self) -> Self {
        // A packed matrix's transposed copy is made from its row-wise one.
        if self.packing.is_none() {
            self.copies[usize::from(!self.needs_transpose)] = None;
        }
        self
    }

    /// Writes the row-wise or the `transposed` copy now, for several dense GEMMs to read.
    pub fn with_copy(mut self, transposed: bool) -> Result<Self> {
        self.copies[usize::from(transposed)] = Some(self.copy(transposed)?);
        Ok(self)
    }

    /// Gives an all-gathered matrix the `bytes` of its transposed copy, which a GEMM would otherwise make.
    pub fn with_transposed_bytes(mut self, bytes: &Tensor) -> Result<Self> {
        let values = bytes.reshape(self.shape[1], self.shape[0])?;
        self.copies[1] = self.copies[0].clone().map(|rowwise| Fp8Matrix { values, ..rowwise });
        Ok(self)
    }

    /// The shape of the source.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// Whether Hopper's own GEMM can read the copies.
    pub(crate) fn has_hopper_kernels(&self) -> bool {
        match &self.source {
            Some((x, quantizer)) => quantizer.has_hopper_kernels(x.device()),
            None => self.copies.iter().flatten().all(Fp8Matrix::has_hopper_kernels),
        }
    }

    /// The row-wise or the transposed copy.
    pub(crate) fn copy(&self, transposed: bool) -> Result<Fp8Matrix> {
        if let Some(copy) = &self.copies[usize::from(transposed)] {
            return Ok(copy.clone());
        }
        if let (Some(packing), Some(rowwise)) = (self.packing, &self.copies[0]) {
            return Ok(Fp8Matrix { values: packing.transposed(&rowwise.values)?, ..rowwise.clone() });
        }
        let (x, quantizer) = self.source()?;
        quantizer.copies(x, [transposed], quantizer.is_native(x.device())).map(|[copy]| copy)
    }

    /// The row-wise copy's dequantized values, in bf16.
    pub(crate) fn rounded_rowwise(&self) -> Result<Tensor> {
        if let (Some(packing), Some(Fp8Matrix { values, encoding: Some(encoding) })) = (self.packing, &self.copies[0]) {
            return packing.decoded(values, &encoding.scales);
        }
        let (x, quantizer) = self.source()?;
        if self.is_rounded { x.stored() } else { quantizer.round_rowwise(x) }
    }

    /// The transposed copy's dequantized values, in bf16 and in the source's layout.
    pub(crate) fn rounded_columnwise(&self, groups: Option<&Groups>) -> Result<Tensor> {
        if self.is_rounded || self.packing.is_some() {
            return self.rounded_rowwise();
        }
        let (x, quantizer) = self.source()?;
        quantizer.round_columnwise(x, groups)
    }

    fn source(&self) -> Result<&(Source, Quantizer)> {
        self.source.as_ref().ok_or_else(|| Error::argument("gemm", "an operand lacks the copy that this GEMM reads"))
    }
}
