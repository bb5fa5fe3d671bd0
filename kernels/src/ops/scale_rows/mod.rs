//! Multiplying each row by a number of its own.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// Returns each row of `x` times its entry of `factors`, which is dense f32 `[tokens, 1]`.
pub fn scale_rows(x: &Tensor, factors: &Tensor) -> Result<Tensor> {
    Check::new("scale_rows", x).activation("x", x, x.shape())?.dense(
        "factors",
        factors,
        DType::F32,
        [x.height(), 1],
    )?;
    let y = x.empty_like()?;
    run(x, factors, &y).map(|()| y)
}

/// On a GPU, `y` may be `x`.
pub(super) fn run(x: &Tensor, factors: &Tensor, y: &Tensor) -> Result<()> {
    if x.device().is_cpu() { cpu::run(x, factors, y) } else { gpu::run(x, factors, y) }
}
