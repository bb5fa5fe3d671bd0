//! The three products of a linear layer, with x `[tokens, in]` and the weight `[out, in]`.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use crate::{Result, Tensor};

/// `out = op(a) op(b)`, or `out +=` that, where `op` may transpose. Sums are taken in f32.
pub(crate) struct Product<'a> {
    pub name: &'static str,
    pub a: &'a Tensor,
    pub transpose_a: bool,
    pub b: &'a Tensor,
    pub transpose_b: bool,
    pub out: &'a Tensor,
    pub accumulate: bool,
}

impl Product<'_> {
    fn run(&self) -> Result<()> {
        if self.out.device().is_cpu() { cpu::product(self) } else { gpu::product(self) }
    }
}

/// Returns `x weightᵀ`.
pub fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let name = "linear";
    Check::new(name, x).activation("x", x, x.shape())?.activation("weight", weight, [weight.height(), x.width()])?;
    let y = Tensor::empty(x.device(), x.dtype(), x.height(), weight.height())?;
    Check::new(name, x).activation("the result", &y, y.shape())?;
    Product { name, a: x, transpose_a: false, b: weight, transpose_b: true, out: &y, accumulate: false }.run()?;
    Ok(y)
}

/// Sets `dx = dy weight`.
pub fn linear_input_grad(dy: &Tensor, weight: &Tensor, dx: &Tensor) -> Result<()> {
    let name = "linear_input_grad";
    Check::new(name, dy)
        .activation("dy", dy, [dx.height(), weight.height()])?
        .activation("weight", weight, weight.shape())?
        .activation("dx", dx, [dy.height(), weight.width()])?;
    Product { name, a: dy, transpose_a: false, b: weight, transpose_b: false, out: dx, accumulate: false }.run()
}

/// Adds `dyᵀ x` to `dweight`.
pub fn linear_weight_grad(dy: &Tensor, x: &Tensor, dweight: &Tensor) -> Result<()> {
    let name = "linear_weight_grad";
    Check::new(name, dy).activation("dy", dy, dy.shape())?.activation("x", x, [dy.height(), x.width()])?.sums(
        "dweight",
        dweight,
        [dy.width(), x.width()],
    )?;
    Product { name, a: dy, transpose_a: true, b: x, transpose_b: false, out: dweight, accumulate: true }.run()
}
