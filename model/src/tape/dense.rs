//! Ops that take each token alone.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Activation, Gate, NormGrads, RmsNorm, SwiGlu};

use super::var::Outbox;
use super::{Tape, Var};
use crate::error::Result;
use crate::params::{Axis, Declare, Init, ParamId};

/// `y = x weightᵀ + bias`.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
}

impl Linear {
    /// One product for all of `outputs`, whose results lie side by side.
    pub fn new(declare: &mut Declare, outputs: &[(&str, Axis)], input: Axis) -> Self {
        Self { weight: declare.matrix(outputs, input), bias: None }
    }

    pub fn with_bias(self, declare: &mut Declare, name: &str, output: Axis) -> Self {
        Self { bias: Some(declare.vector(name, output, Init::Constant(0.0))), ..self }
    }
}

/// An RMS norm over each group of `width` channels.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    weight: ParamId,
    width: usize,
    eps: f32,
}

impl Norm {
    pub fn new(declare: &mut Declare, name: &str, width: usize, eps: f64) -> Self {
        Self { weight: declare.vector(name, Axis::padded(width), Init::Constant(1.0)), width, eps: eps as f32 }
    }

    fn op<'a>(self, weight: &'a Tensor, gate: Option<&'a (Tensor, Activation)>) -> RmsNorm<'a> {
        let gate = gate.map(|&(ref z, activation)| Gate { z, activation });
        RmsNorm { weight, width: self.width, eps: self.eps, gate }
    }
}

/// The residual stream, as `residual + update`. The sum is left to the next norm, which reads both anyway.
pub(crate) struct Stream {
    pub residual: Var,
    pub update: Option<Var>,
}

impl Tape<'_> {
    pub fn linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let y = ops::linear(&x.value, &self.shards.weight(weight)?)?;
        if let Some(bias) = bias {
            ops::add_bias(&self.shards.weight(bias)?, &y)?;
        }
        Ok(self.record(y, move |backward, dy| {
            ops::linear_input_grad(&dy, &backward.shards.weight(weight)?, &x.gradient.open()?)?;
            backward.for_weights(move |shards| {
                if let Some(bias) = bias {
                    ops::add_column_sums(&dy, &shards.gradient(bias)?)?;
                }
                Ok(ops::linear_weight_grad(&dy, &x.value, &shards.gradient(weight)?)?)
            });
            Ok(())
        }))
    }

    /// `silu(gate) ∘ up`.
    pub fn swiglu(&mut self, gate: Var, up: Var) -> Result<Var> {
        let y = SwiGlu { gate: &gate.value, up: &up.value }.forward()?;
        Ok(self.record(y, move |_, dy| {
            let op = SwiGlu { gate: &gate.value, up: &up.value };
            Ok(op.backward(&dy, &gate.gradient.open()?, &up.gradient.open()?)?)
        }))
    }

    /// Returns the stream's sum, which may go unused, and the norm of that.
    pub fn add_norm(&mut self, Stream { residual, update }: Stream, norm: Norm) -> Result<(Var, Var)> {
        let weight = self.shards.weight(norm.weight)?;
        let (x, y) = match &update {
            Some(update) => norm.op(&weight, None).add_forward(&residual.value, &update.value)?,
            None => (residual.value.clone(), norm.op(&weight, None).forward(&residual.value)?),
        };
        let terms = [Some(residual), update].map(|term| term.map(|term| term.gradient));
        let (sum, dsum) = Var::new(x.clone());
        let y = self.record(y, move |backward, dy| {
            let (weight, dweight) = (backward.shards.weight(norm.weight)?, backward.shards.gradient(norm.weight)?);
            let (bypass, dx) = (dsum.take_if_used()?, x.empty_like()?);
            let grads = NormGrads { dy: &dy, bypass: bypass.as_ref(), dx: &dx, dz: None, dweight: &dweight };
            norm.op(&weight, None).backward(&x, &grads)?;
            terms.into_iter().flatten().try_for_each(|term| term.send(dx.clone()))
        });
        Ok((sum, y))
    }

    /// The norm of each head of `x`, times the activation of `z` if there is a gate.
    pub fn gated_norm(&mut self, x: Var, gate: Option<(Var, Activation)>, norm: Norm) -> Result<Var> {
        let (gate, dz) = gate.map(|(z, activation)| ((z.value, activation), z.gradient)).unzip();
        let weight = self.shards.weight(norm.weight)?;
        let y = norm.op(&weight, gate.as_ref()).forward(&x.value)?;
        Ok(self.record(y, move |backward, dy| {
            let (weight, dweight) = (backward.shards.weight(norm.weight)?, backward.shards.gradient(norm.weight)?);
            let (dx, dz) = (x.gradient.open()?, dz.map(Outbox::open).transpose()?);
            let grads = NormGrads { dy: &dy, bypass: None, dx: &dx, dz: dz.as_ref(), dweight: &dweight };
            Ok(norm.op(&weight, gate.as_ref()).backward(&x.value, &grads)?)
        }))
    }
}
