//! The values that a matrix's bytes would stand for, in bf16 and in its own layout. Grouped products multiply those.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::Quantizer;
use crate::ops::Groups;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

impl Quantizer {
    /// For a product that sums along the rows of `x`.
    pub fn rounded(&self, x: &Tensor) -> Result<Tensor> {
        self.copies(&x.clone().into(), [false], false).map(|[copy]| copy.values)
    }

    /// For one that sums down its columns. Each of the `groups` of rows starts a block, so that none shares a scale.
    pub fn rounded_down(&self, x: &Tensor, groups: Option<&Groups>) -> Result<Tensor> {
        let Some(rule) = self.blocks() else { return self.rounded(x) };
        let (check, rows) = (Check::new("round_columns", x), groups.map_or(x.height(), |groups| groups.rows));
        check
            .activation("x", x, [rows, x.width()])?
            .that(x.dtype() == DType::Bf16 && i32::try_from(rows).is_ok(), || {
                format!("x is {x:?}, but must be bf16 with fewer than 2³¹ rows")
            })?;
        groups
            .map(|Groups { offsets, .. }| check.dense("the offsets", offsets, DType::I32, offsets.shape()))
            .transpose()?;
        let y = Tensor::empty(x.device(), DType::Bf16, rows, x.width())?;
        let round = if x.device().is_cpu() { cpu::round_columns } else { gpu::round_columns };
        round(self.element, rule, x, groups, &y).map(|()| y)
    }
}
