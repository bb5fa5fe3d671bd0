//! The three products of a linear layer for each expert, with x `[rows, in]` and the weights `[experts × out, in]`.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use crate::{DType, Result, Tensor};

/// Consecutive runs of rows, one for each expert. Any may be empty. Only the device knows their lengths.
#[derive(Clone)]
pub struct Groups {
    /// I32 `[experts + 1, 1]`, rising from zero to `rows`.
    pub(super) offsets: Tensor,
    pub(super) rows: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// `out = a bᵀ`, where b is stacked.
    Forward,
    /// `out = a b`, or `out +=` that, where b is stacked.
    InputGrad { add: bool },
    /// `out += aᵀ b`, where out is stacked.
    WeightGrad,
}

impl Groups {
    /// Returns `x weightᵀ`.
    pub fn linear(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let y = Tensor::empty(x.device(), x.dtype(), self.rows, weight.height() / self.experts())?;
        self.run("grouped_linear", Pass::Forward, x, weight, &y).map(|()| y)
    }

    /// Sets `dx = dy weight`.
    pub fn input_grad(&self, dy: &Tensor, weight: &Tensor, dx: &Tensor) -> Result<()> {
        self.run("grouped_input_grad", Pass::InputGrad { add: false }, dy, weight, dx)
    }

    /// Adds `dy weight` to `dx`.
    pub fn add_input_grad(&self, dy: &Tensor, weight: &Tensor, dx: &Tensor) -> Result<()> {
        self.run("grouped_input_grad", Pass::InputGrad { add: true }, dy, weight, dx)
    }

    /// Adds `dyᵀ x` to `dweight`. The part of an expert without rows is not touched.
    pub fn weight_grad(&self, dy: &Tensor, x: &Tensor, dweight: &Tensor) -> Result<()> {
        self.run("grouped_weight_grad", Pass::WeightGrad, dy, x, dweight)
    }

    fn experts(&self) -> usize {
        self.offsets.len() - 1
    }

    fn run(&self, op: &'static str, pass: Pass, a: &Tensor, b: &Tensor, out: &Tensor) -> Result<()> {
        let (x, stacked, y) = match pass {
            Pass::Forward => (a, b, out),
            Pass::InputGrad { .. } => (out, b, a),
            Pass::WeightGrad => (b, out, a),
        };
        let (check, shape) = (Check::new(op, a), [self.experts().saturating_mul(y.width()), x.width()]);
        let fits = !stacked.is_empty() && i32::try_from(x.width().max(y.width())).is_ok();
        check
            .dense("the offsets", &self.offsets, DType::I32, self.offsets.shape())?
            .activation("the input", x, [self.rows, x.width()])?
            .activation("the output", y, [self.rows, y.width()])?
            .that(fits, || format!("the weights cannot be {stacked:?}"))?;
        match pass {
            Pass::WeightGrad => check.sums("dweight", stacked, shape)?,
            _ => check.activation("weight", stacked, shape)?,
        };
        if a.device().is_cpu() { cpu::product(self, pass, a, b, out) } else { gpu::product(self, pass, a, b, out) }
    }
}
