//! The three GEMMs of a linear layer, with x `[tokens, in]` and the weight `[out, in]`: in bf16 or FP8, dense or
//! grouped by expert, and with epilogues.
//!
//! A [`Gemm`] describes one. This module chooses what runs it: Hopper's own kernel where an epilogue or the experts
//! call for it, and otherwise the vendor's library, the portable grouped kernel or the CPU, followed by separate ops.

mod activation;
mod batched;
mod cpu;
mod head;
mod hopper;
mod inputs;
mod library;
mod portable;
#[cfg(test)]
mod tests;

pub use self::activation::Activated;
pub use self::batched::BatchedGemm;
pub use self::head::{HeadLoss, LogitsGrad, LogitsValues, QuantizedGrad, RowFactors, TeacherLoss};
use self::inputs::Inputs;
use crate::ops::{self, Groups};
use crate::quantize::QuantizedTensor;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// An input matrix of a [`Gemm`]. A GEMM's two operands are either both plain or both quantized.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// A tensor in the run's own precision.
    Plain(&'a Tensor),
    /// A tensor in FP8 or MXFP8.
    Quantized(&'a QuantizedTensor),
}

/// Which of a linear layer's GEMMs a [`Gemm`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pass {
    Forward,
    InputGrad,
    WeightGrad,
}

/// A matrix multiplication that has not run yet. Its methods run it, each with another epilogue. Sums are taken in f32.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    pass: Pass,
    a: Operand<'a>,
    b: Operand<'a>,
    groups: Option<&'a Groups>,
    /// The layer's output width. In a grouped GEMM that is one expert's.
    outputs: usize,
}

impl<'a> Gemm<'a> {
    /// The forward GEMM, `x weightᵀ`.
    pub fn forward(x: impl Into<Operand<'a>>, weight: impl Into<Operand<'a>>) -> Self {
        let b = weight.into();
        Self { pass: Pass::Forward, a: x.into(), b, groups: None, outputs: b.shape()[0] }
    }

    /// The input-gradient GEMM (dgrad), `dy weight`.
    pub fn input_grad(dy: impl Into<Operand<'a>>, weight: impl Into<Operand<'a>>) -> Self {
        let a = dy.into();
        Self { pass: Pass::InputGrad, a, b: weight.into(), groups: None, outputs: a.shape()[1] }
    }

    /// The weight-gradient GEMM (wgrad), `dyᵀ x`.
    pub fn weight_grad(dy: impl Into<Operand<'a>>, x: impl Into<Operand<'a>>) -> Self {
        Self { pass: Pass::WeightGrad, ..Self::input_grad(dy, x) }
    }

    /// Gives each of the `groups` of tokens a weight of its own, if there are groups. The weights are stacked,
    /// `[experts × pitch, in]`: an expert's first `outputs` rows are its own, and any others padding.
    pub fn grouped(self, groups: Option<&'a Groups>, outputs: usize) -> Self {
        if groups.is_some() { Self { groups, outputs, ..self } } else { self }
    }

    /// Returns the result as a new tensor of `dtype`. A plain dense GEMM can give f32, for logits whose order matters.
    pub fn compute(self, dtype: DType) -> Result<Tensor> {
        let inputs = self.inputs()?;
        let out = Tensor::empty(inputs.device(), dtype, inputs.m, inputs.n)?;
        run(&inputs, &out, false).map(|()| out)
    }

    /// Sets `out` to the result.
    pub fn store(self, out: &Tensor) -> Result<()> {
        run(&self.inputs()?, out, false)
    }

    /// Adds the result to `out`. A weight's gradient is f32, and the part of an expert without tokens is not touched.
    pub fn add_to(self, out: &Tensor) -> Result<()> {
        run(&self.inputs()?, out, true)
    }

    /// Returns the result plus any f32 `bias`, plus `residual`. The vendors' libraries add that before they round.
    pub fn plus(self, bias: Option<&Tensor>, residual: &Tensor) -> Result<Tensor> {
        let inputs = &self.inputs()?;
        inputs.check_out(residual, false)?;
        let out = residual.empty_like()?;
        store_with_addends(inputs, bias, Some(residual), &out).map(|()| out)
    }

    /// Sets `out` to the result, rounded to its dtype, plus the f32 `bias` if there is one.
    pub fn store_with_bias(self, bias: Option<&Tensor>, out: &Tensor) -> Result<()> {
        store_with_addends(&self.inputs()?, bias, None, out)
    }
}

impl Operand<'_> {
    fn shape(self) -> [usize; 2] {
        match self {
            Self::Plain(tensor) => tensor.shape(),
            Self::Quantized(tensor) => tensor.shape(),
        }
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Plain(tensor)
    }
}

impl<'a> From<&'a QuantizedTensor> for Operand<'a> {
    fn from(tensor: &'a QuantizedTensor) -> Self {
        Self::Quantized(tensor)
    }
}

/// Sets `out` to the result plus any `bias` and any `residual`, in as few kernels as the device allows.
fn store_with_addends(inputs: &Inputs, bias: Option<&Tensor>, residual: Option<&Tensor>, out: &Tensor) -> Result<()> {
    if let Some(bias) = bias.filter(|_| hopper::fuses_bias(inputs) && out.dtype() == DType::Bf16) {
        inputs.check_out(out, false)?;
        check_bias(bias, out)?;
        return hopper::store(inputs, Some(bias), residual, out);
    }
    let is_plain = inputs.groups.is_none() && !inputs.is_empty() && !inputs.has_untransposed_fp8();
    let library_adds = is_plain && residual.is_some_and(Tensor::is_dense) && !out.device().is_cpu();
    if library_adds { library::run(inputs, out, residual) } else { run(inputs, out, false) }?;
    bias.map(|bias| ops::add_bias(bias, out)).transpose()?;
    residual.filter(|_| !library_adds).map_or(Ok(()), |residual| ops::add(residual, out))
}

fn check_bias(bias: &Tensor, out: &Tensor) -> Result<()> {
    Check::new("gemm", out).parameter("bias", bias, out.width())?.sums("bias", bias, bias.shape()).map(drop)
}

/// Runs a GEMM that has no epilogue.
fn run(inputs: &Inputs, out: &Tensor, accumulate: bool) -> Result<()> {
    inputs.check_out(out, accumulate)?;
    let is_wgrad = inputs.pass == Pass::WeightGrad;
    // Only Hopper's kernel can overwrite the experts' gradients, and it leaves the padding between them alone.
    let writes_all = hopper::takes(inputs) && out.height() == inputs.experts() * inputs.m;
    if is_wgrad && !accumulate && inputs.groups.is_some() && !writes_all {
        return out.zero().and_then(|()| run(inputs, out, true));
    }
    match inputs.groups {
        _ if out.is_empty() || (accumulate && inputs.is_empty()) => Ok(()),
        _ if inputs.is_empty() => out.zero(),
        _ if out.device().is_cpu() => cpu::run(inputs, out, accumulate),
        None if !inputs.has_untransposed_fp8() => library::run(inputs, out, accumulate.then_some(out)),
        _ if !hopper::takes(inputs) => portable::run(inputs, out),
        _ if is_wgrad => hopper::weight_grad(inputs, out, accumulate),
        _ => hopper::store(inputs, None, None, out),
    }
}
