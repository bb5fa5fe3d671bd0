//! Norms, and the residual stream whose sums they take.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Activation, Gate, NormGrads};

use super::var::Outbox;
use super::{Tape, Var};
use crate::error::Result;
use crate::params::{Axis, Declare, Init, ParamId, Shards};
use crate::spec::NormKind;

/// A norm over each stretch of channels of the size `span`.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    weight: ParamId,
    weight_offset: f32,
    bias: Option<ParamId>,
    span: Axis,
    eps: f32,
}

impl Norm {
    /// All stretches share one weight.
    pub fn new(declare: &mut Declare, name: &str, kind: NormKind, span: Axis, eps: f64) -> Self {
        let weight_offset = if kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        let weight = declare.vector(&format!("{name}.weight"), span, Init::Constant(1.0 - weight_offset));
        let bias = (kind == NormKind::Layer).then(|| declare.bias(&[(name, span)]));
        Self { weight, weight_offset, bias, span, eps: eps as f32 }
    }

    /// Keeps the weight of each channel, but normalises shorter stretches of them.
    pub fn in_groups(self, span: Axis) -> Self {
        Self { span, ..self }
    }

    fn with_op<T>(
        self,
        shards: &Shards,
        gate: Option<&(Tensor, Activation)>,
        run: impl FnOnce(ops::Norm) -> primus_rt_kernels::Result<T>,
    ) -> Result<T> {
        let (weight, bias) = (&shards.weight(self.weight)?, shards.optional_weight(self.bias)?);
        let (Self { weight_offset, eps, .. }, width, stored) = (self, self.span.size(), self.span.stored());
        let gate = gate.map(|&(ref z, activation)| Gate { z, activation });
        Ok(run(ops::Norm { weight, weight_offset, width, stored, eps, bias: bias.as_ref(), gate })?)
    }
}

/// The residual stream, as `residual + update`. The sum is left to the next norm, which reads both anyway.
pub(crate) struct Stream {
    pub residual: Var,
    pub update: Option<Var>,
}

impl Stream {
    /// The sum's first `width` channels, on the host.
    pub fn to_host(&self, width: usize) -> Result<Vec<f32>> {
        Ok(self.sum()?.columns(0..width)?.to_f32()?)
    }

    fn sum(&self) -> Result<Tensor> {
        let Some(update) = &self.update else {
            return Ok(self.residual.value.clone());
        };
        let sum = self.residual.value.empty_like()?;
        add_into([&self.residual.value, &update.value], &sum).map(|()| sum)
    }

    /// A function that gives the sum's gradient to both terms.
    fn into_backward(self) -> impl FnOnce(Tensor) -> Result<()> {
        let terms = [Some(self.residual), self.update].map(|term| term.map(|term| term.gradient));
        move |gradient| terms.into_iter().flatten().try_for_each(|term| term.send(gradient.clone()))
    }
}

fn add_into([a, b]: [&Tensor; 2], sum: &Tensor) -> Result<()> {
    ops::copy(a, sum)?;
    Ok(ops::add(b, sum)?)
}

impl Tape<'_> {
    /// Returns the stream's sum, which may go unused, and the norm of that.
    pub fn add_norm(&mut self, stream: Stream, norm: Norm) -> Result<(Var, Var)> {
        let residual = &stream.residual.value;
        let (x, y) = norm.with_op(self.shards, None, |op| match &stream.update {
            Some(update) => op.add_forward(residual, &update.value),
            None => Ok((residual.clone(), op.forward(residual)?)),
        })?;
        let (send, (sum, dsum)) = (stream.into_backward(), Var::new(x.clone()));
        let y = self.record(y, move |backward, dy| {
            let shards = backward.shards;
            let (dweight, dbias) = (&shards.gradient(norm.weight)?, shards.optional_gradient(norm.bias)?);
            let (bypass, dx) = (dsum.take_if_used()?, x.empty_like()?);
            let grads =
                NormGrads { dy: &dy, bypass: bypass.as_ref(), dx: &dx, dz: None, dweight, dbias: dbias.as_ref() };
            norm.with_op(shards, None, |op| op.backward(&x, &grads))?;
            send(dx)
        });
        Ok((sum, y))
    }

    /// Returns the stream's sum twice, for a sublayer that has no norm in front of it.
    pub fn add_and_fork(&mut self, stream: Stream) -> Result<(Var, Var)> {
        let sum = stream.sum()?;
        let (send, (first, dfirst)) = (stream.into_backward(), Var::new(sum.clone()));
        let second = self.record(sum, move |_, dsecond| {
            let dsum = dsecond.empty_like()?;
            add_into([&dfirst.take()?, &dsecond], &dsum)?;
            send(dsum)
        });
        Ok((first, second))
    }

    /// The norm of `x`, times the activation of `z` if there is a gate.
    pub fn norm(&mut self, x: Var, gate: Option<(Var, Activation)>, norm: Norm) -> Result<Var> {
        let (gate, dz) = gate.map(|(z, activation)| ((z.value, activation), z.gradient)).unzip();
        let y = norm.with_op(self.shards, gate.as_ref(), |op| op.forward(&x.value))?;
        Ok(self.record(y, move |backward, dy| {
            let shards = backward.shards;
            let (dweight, dbias) = (&shards.gradient(norm.weight)?, shards.optional_gradient(norm.bias)?);
            let (dx, dz) = (&x.gradient.open()?, dz.map(Outbox::open).transpose()?);
            let grads = NormGrads { dy: &dy, bypass: None, dx, dz: dz.as_ref(), dweight, dbias: dbias.as_ref() };
            norm.with_op(shards, gate.as_ref(), |op| op.backward(&x.value, &grads))
        }))
    }
}
