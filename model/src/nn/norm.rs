//! Norms whose channels are all on this rank.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Activation, Gate, NormGrads};

use super::Linear;
use crate::autograd::GradWriter;
use crate::autograd::{Residual, Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, Init, ParamId};
use crate::spec::NormKind;
use crate::zero::ShardedParams;

/// A norm over each stretch of channels of the size `span`.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(crate) weight: ParamId,
    pub(crate) weight_offset: f32,
    bias: Option<ParamId>,
    pub(crate) span: Dim,
    pub(crate) eps: f32,
}

impl Norm {
    /// All stretches share one weight.
    pub fn new(declare: &mut Declare, name: &str, kind: NormKind, span: Dim, eps: f64) -> Self {
        let weight_offset = if kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        let weight = declare.vector(&format!("{name}.weight"), span, Init::Constant(1.0 - weight_offset));
        let bias = (kind == NormKind::Layer).then(|| declare.bias(&[(name, span)]));
        Self { weight, weight_offset, bias, span, eps: eps as f32 }
    }

    /// Keeps the weight of each channel, but normalizes shorter stretches of them.
    pub(crate) fn in_stretches(self, span: Dim) -> Self {
        Self { span, ..self }
    }

    /// Its forward, to be run at any time.
    fn of(self, x: Tensor, gate: Option<(Tensor, Activation)>) -> impl Fn(&ShardedParams) -> Result<Tensor> {
        move |shards| self.with_op(shards, gate.as_ref(), |op| op.forward(&x))
    }

    fn with_op<T>(
        self,
        shards: &ShardedParams,
        gate: Option<&(Tensor, Activation)>,
        run: impl FnOnce(ops::Norm) -> primus_rt_kernels::Result<T>,
    ) -> Result<T> {
        let (weight, bias) = (&shards.weight(self.weight)?, shards.optional_weight(self.bias)?);
        let (Self { weight_offset, eps, .. }, width, stored) = (self, self.span.size(), self.span.stored());
        let gate = gate.map(|&(ref z, activation)| Gate { z, activation });
        Ok(run(ops::Norm { weight, weight_offset, width, stored, eps, bias: bias.as_ref(), gate })?)
    }
}

impl Tape<'_> {
    /// Returns the stream's sum, which may go unused, and the norm of that.
    ///
    /// If the norm has a `reader`, it may go to nothing but [`Self::column_linear`] or [`Self::swiglu`] with that.
    pub fn add_norm(&mut self, stream: Residual, norm: Norm, reader: Option<Linear>) -> Result<(Var, Var)> {
        let (residual, update) = (&stream.residual.value, stream.update.as_ref().map(|update| &update.value));
        let defers = norm.bias.is_none() && reader.is_some_and(|reader| self.quantizes_at_once(reader));
        let (x, y, deferred) = norm.with_op(self.shards, None, |op| match update {
            _ if defers => op.deferred(residual, update).map(|(x, y)| (x.clone(), x, Some(y))),
            Some(update) => op.add_forward(residual, update).map(|(x, y)| (x, y, None)),
            None => Ok((residual.clone(), op.forward(residual)?, None)),
        })?;
        let (terms, (sum, dsum), remake) = (stream.into_gradient(), Var::new(x.clone()), norm.of(x.clone(), None));
        let y = self.record(y, move |backward, dy| {
            let shards = backward.shards;
            let (dweight, dbias) = (&shards.gradient(norm.weight)?, shards.optional_gradient(norm.bias)?);
            let (bypass, dx) = (dsum.take_if_used()?, x.empty_like()?);
            let grads =
                NormGrads { dy: &dy, bypass: bypass.as_ref(), dx: &dx, dz: None, dweight, dbias: dbias.as_ref() };
            norm.with_op(shards, None, |op| op.backward(&x, &grads))?;
            terms.send(&dx)
        });
        Ok((sum, Var { deferred, ..self.recomputable(y, remake) }))
    }

    /// The norm of `x`, times the activation of `z` if there is a gate.
    pub fn norm(&mut self, x: Var, gate: Option<(Var, Activation)>, norm: Norm) -> Result<Var> {
        let (gate, dz) = gate.map(|(z, activation)| ((z.value, activation), z.gradient)).unzip();
        let forward = norm.of(x.value.clone(), gate.clone());
        let y = self.record(forward(self.shards)?, move |backward, dy| {
            let shards = backward.shards;
            let (dweight, dbias) = (&shards.gradient(norm.weight)?, shards.optional_gradient(norm.bias)?);
            let (dx, dz) = (&x.gradient.open()?, dz.map(GradWriter::open).transpose()?);
            let grads = NormGrads { dy: &dy, bypass: None, dx, dz: dz.as_ref(), dweight, dbias: dbias.as_ref() };
            norm.with_op(shards, gate.as_ref(), |op| op.backward(&x.value, &grads))
        });
        Ok(self.recomputable(y, forward))
    }
}
