//! The three products of a linear layer, with x `[tokens, in]` and the weight `[out, in]`.

mod cpu;
mod fused;
mod gpu;
mod operand;
#[cfg(test)]
mod tests;

pub(super) use self::fused::{FUSED, Fused, JOB_COLS, JOB_ROWS, TERMS_PER_BLOCK};
pub use self::operand::{Operand, quantized_input_grad, quantized_linear, quantized_weight_grad};
use crate::quantize::Code;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// `out = op(a) op(b)`, or `out +=` that, where `op` may transpose. Sums are taken in f32.
struct Product<'a> {
    pub name: &'static str,
    pub a: &'a Tensor,
    pub transpose_a: bool,
    pub b: &'a Tensor,
    pub transpose_b: bool,
    /// What a and b mean, if they are bytes. Only a GPU takes those.
    pub codes: [Option<&'a Code>; 2],
    pub out: &'a Tensor,
    pub accumulate: bool,
}

impl<'a> Product<'a> {
    /// `out = a b`.
    fn new(name: &'static str, a: &'a Tensor, b: &'a Tensor, out: &'a Tensor) -> Self {
        Self { name, a, transpose_a: false, b, transpose_b: false, codes: [None; 2], out, accumulate: false }
    }

    fn run(&self) -> Result<()> {
        if self.out.device().is_cpu() { cpu::product(self) } else { gpu::product(self) }
    }
}

/// Returns `x weightᵀ`.
pub fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let y = Tensor::empty(x.device(), x.dtype(), x.height(), weight.height())?;
    linear_into(x, weight, &y).map(|()| y)
}

/// Sets `y = x weightᵀ`.
pub fn linear_into(x: &Tensor, weight: &Tensor, y: &Tensor) -> Result<()> {
    let name = "linear";
    Check::new(name, x)
        .activation("x", x, x.shape())?
        .activation("weight", weight, [weight.height(), x.width()])?
        .activation("the result", y, [x.height(), weight.height()])?;
    Product { transpose_b: true, ..Product::new(name, x, weight, y) }.run()
}

/// Returns `x weightᵀ` without rounding it, for logits whose order matters.
pub fn linear_to_f32(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let name = "linear_to_f32";
    Check::new(name, x).activation("x", x, x.shape())?.activation("weight", weight, [weight.height(), x.width()])?;
    let y = Tensor::empty(x.device(), DType::F32, x.height(), weight.height())?;
    Product { transpose_b: true, ..Product::new(name, x, weight, &y) }.run().map(|()| y)
}

/// Sets `dx = dy weight`.
pub fn linear_input_grad(dy: &Tensor, weight: &Tensor, dx: &Tensor) -> Result<()> {
    input_grad(dy, weight, dx)?.run()
}

/// Adds `dy weight` to `dx`.
pub fn add_linear_input_grad(dy: &Tensor, weight: &Tensor, dx: &Tensor) -> Result<()> {
    Product { accumulate: true, ..input_grad(dy, weight, dx)? }.run()
}

/// Adds `dyᵀ x` to `dweight`.
pub fn linear_weight_grad(dy: &Tensor, x: &Tensor, dweight: &Tensor) -> Result<()> {
    let name = "linear_weight_grad";
    Check::new(name, dy).activation("dy", dy, dy.shape())?.activation("x", x, [dy.height(), x.width()])?.sums(
        "dweight",
        dweight,
        [dy.width(), x.width()],
    )?;
    Product { transpose_a: true, accumulate: true, ..Product::new(name, dy, x, dweight) }.run()
}

fn input_grad<'a>(dy: &'a Tensor, weight: &'a Tensor, dx: &'a Tensor) -> Result<Product<'a>> {
    let name = "linear_input_grad";
    Check::new(name, dy)
        .activation("dy", dy, [dx.height(), weight.height()])?
        .activation("weight", weight, weight.shape())?
        .activation("dx", dx, [dy.height(), weight.width()])?;
    Ok(Product::new(name, dy, weight, dx))
}
