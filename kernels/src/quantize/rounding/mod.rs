//! Simulated FP8: a matrix quantized and dequantized again, in bf16 and in its own layout. Grouped GEMMs multiply those
//! values on GPUs where they cannot multiply FP8 bytes.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::{Quantizer, Source};
use crate::ops::Groups;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

impl Quantizer {
    /// Rounds `x` for a GEMM that sums along its rows.
    pub(super) fn round_rowwise(&self, x: &Source) -> Result<Tensor> {
        self.copies(x, [false], false).map(|[copy]| copy.values)
    }

    /// Rounds `x` for a GEMM that sums down its columns. Each of the `groups` of rows starts an MXFP8 block, so that no
    /// two share a scale.
    pub(crate) fn round_columnwise(&self, x: &Source, groups: Option<&Groups>) -> Result<Tensor> {
        if !self.is_by_blocks() {
            return self.round_rowwise(x);
        }
        let computed = x.stored()?;
        let check = Check::new("round_columns", &computed);
        let rows = groups.map_or(computed.height(), |groups| groups.rows);
        check
            .activation("x", &computed, [rows, computed.width()])?
            .that(computed.dtype() == DType::Bf16 && i32::try_from(rows).is_ok(), || {
                format!("x is {computed:?}, but must be bf16 with fewer than 2³¹ rows")
            })?;
        if let Some(Groups { offsets, .. }) = groups {
            check.dense("the offsets", offsets, DType::I32, offsets.shape())?;
        }
        // A GPU thread reads its values before it writes them, so it can overwrite a tensor that was made for it.
        let is_cpu = computed.device().is_cpu();
        let y = if !is_cpu && computed.is_sole_owner() { computed.clone() } else { computed.empty_like()? };
        let round = if is_cpu { cpu::round_columns } else { gpu::round_columns };
        round(self.element, &computed, groups, &y).map(|()| y)
    }
}
