//! Multiplying each row by a number of its own.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// Returns each row of `x` times its entry of `factors`, which is dense f32 `[tokens, 1]`.
pub fn scale_rows(x: &Tensor, factors: &Tensor) -> Result<Tensor> {
    let y = x.empty_like()?;
    run(x, factors, &y).map(|()| y)
}

/// As [`scale_rows`], overwriting `x`. Only a GPU can do that.
pub(crate) fn scale_rows_in_place(x: &Tensor, factors: &Tensor) -> Result<()> {
    run(x, factors, x)
}

/// The backward of [`scale_rows`]: sets `dx` and `dfactors`.
pub fn scale_rows_backward(x: &Tensor, factors: &Tensor, dy: &Tensor, dx: &Tensor, dfactors: &Tensor) -> Result<()> {
    Check::new("scale_rows_backward", x)
        .activations(&[("x", Some(x)), ("dy", Some(dy)), ("dx", Some(dx))], x.shape())?
        .dense("factors", factors, DType::F32, [x.height(), 1])?
        .dense("dfactors", dfactors, DType::F32, [x.height(), 1])?;
    let backward = if x.device().is_cpu() { cpu::backward } else { gpu::backward };
    backward(x, factors, dy, [dx, dfactors])
}

fn run(x: &Tensor, factors: &Tensor, y: &Tensor) -> Result<()> {
    let check = Check::new("scale_rows", x);
    check.activation("x", x, x.shape())?.dense("factors", factors, DType::F32, [x.height(), 1])?;
    if x.device().is_cpu() { cpu::run(x, factors, y) } else { gpu::run(x, factors, y) }
}
