//! Deterministic reductions: sums in a fixed order.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{Result, Tensor};

/// Adds the sum of each column of `x` to that element of `sums`.
pub fn add_column_sums(x: &Tensor, sums: &Tensor) -> Result<()> {
    Check::new("add_column_sums", x).floats("x", x, x.shape())?.parameter("sums", sums, x.width())?;
    if x.device().is_cpu() { cpu::add_column_sums(x, sums) } else { gpu::add_column_sums(x, [Some(sums), None]) }
}

/// As [`add_column_sums`] in one launch, for a GPU kernel's partial sums of up to two parameters, side by side.
pub(crate) fn add_column_sums_to_each(x: &Tensor, sums: [Option<&Tensor>; 2]) -> Result<()> {
    let check = Check::new("add_column_sums", x);
    check.floats("x", x, [x.height(), sums.into_iter().flatten().map(Tensor::len).sum()])?;
    sums.into_iter().flatten().try_for_each(|sums| check.parameter("sums", sums, sums.len()).map(drop))?;
    gpu::add_column_sums(x, sums)
}
