//! The three products of a linear layer for each expert, with x `[rows, in]` and y `[rows, out]`.
//!
//! The weights are stacked, `[experts × pitch, in]`. An expert's first `out` rows are its own, and any others padding.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use self::gpu::JOBS;
use crate::device::meta::{Cost, GemmKernel};
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// Consecutive runs of rows, one for each expert. Any may be empty. Only the device knows their lengths.
#[derive(Clone)]
pub struct Groups {
    /// I32 `[experts + 1, 1]`, rising from zero to `rows`.
    pub(crate) offsets: Tensor,
    pub(crate) rows: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// `out = a bᵀ`, where b is stacked.
    Forward,
    /// `out = a b`, where b is stacked.
    InputGrad,
    /// `out += aᵀ b`, where out is stacked.
    WeightGrad,
}

struct Product<'a> {
    groups: &'a Groups,
    pass: Pass,
    a: &'a Tensor,
    b: &'a Tensor,
    out: &'a Tensor,
}

impl Groups {
    /// Returns `x weightᵀ`, which has so many `outputs`.
    pub fn linear(&self, x: &Tensor, weight: &Tensor, outputs: usize) -> Result<Tensor> {
        let y = Tensor::empty(x.device(), x.dtype(), self.rows, outputs)?;
        Product { groups: self, pass: Pass::Forward, a: x, b: weight, out: &y }.run().map(|()| y)
    }

    /// Sets `dx = dy weight`.
    pub fn input_grad(&self, dy: &Tensor, weight: &Tensor, dx: &Tensor) -> Result<()> {
        Product { groups: self, pass: Pass::InputGrad, a: dy, b: weight, out: dx }.run()
    }

    /// Adds `dyᵀ x` to `dweight`. The part of an expert without rows is not touched.
    pub fn weight_grad(&self, dy: &Tensor, x: &Tensor, dweight: &Tensor) -> Result<()> {
        Product { groups: self, pass: Pass::WeightGrad, a: dy, b: x, out: dweight }.run()
    }

    pub(crate) fn experts(&self) -> usize {
        self.offsets.len() - 1
    }

    /// How many bands of this `height` `grouped.cuh` numbers.
    pub(crate) fn bands(&self, height: usize) -> usize {
        self.rows / height + self.experts()
    }

    /// Each expert's rows. It waits for the device.
    pub(crate) fn runs(&self) -> Result<Vec<Range<usize>>> {
        Ok(self.offsets.to_i32()?.windows(2).map(|ends| ends[0] as usize..ends[1] as usize).collect())
    }
}

impl Pass {
    fn name(self) -> &'static str {
        ["grouped_linear", "grouped_input_grad", "grouped_weight_grad"][self as usize]
    }
}

impl Product<'_> {
    fn pitch(&self) -> usize {
        (if self.pass == Pass::WeightGrad { self.out } else { self.b }).height() / self.groups.experts()
    }

    fn run(&self) -> Result<()> {
        let Self { groups, pass, a, b, out } = *self;
        let (x, stacked, y) = match pass {
            Pass::Forward => (a, b, out),
            Pass::InputGrad => (out, b, a),
            Pass::WeightGrad => (b, out, a),
        };
        let (check, shape) = (Check::new(pass.name(), a), [groups.experts() * self.pitch(), x.width()]);
        let fits = (1..=self.pitch()).contains(&y.width()) && i32::try_from(x.width().max(self.pitch())).is_ok();
        check
            .dense("the offsets", &groups.offsets, DType::I32, groups.offsets.shape())?
            .activation("the input", x, [groups.rows, x.width()])?
            .activation("the output", y, [groups.rows, y.width()])?
            .that(fits && !stacked.is_empty(), || format!("the weights for {y:?} cannot be {stacked:?}"))?;
        match pass {
            Pass::WeightGrad => check.sums("dweight", stacked, shape)?,
            _ => check.activation("weight", stacked, shape)?,
        };
        let _cost = a.device().costs(|| Cost::Gemm {
            kernel: GemmKernel::Own,
            // Each expert's last tile is half empty.
            flops: 2.0 * (groups.rows + 64 * groups.experts()) as f64 * x.width() as f64 * y.width() as f64,
            read: a.bytes() + b.bytes() + if pass == Pass::WeightGrad { out.bytes() } else { 0 },
            written: out.bytes(),
        });
        match groups.rows {
            0 => Ok(()),
            _ if a.device().is_cpu() => cpu::run(self),
            _ => gpu::run(self),
        }
    }
}
