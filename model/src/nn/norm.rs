//! RMSNorm and LayerNorm over channels that are all on this rank, optionally fused with a residual add or a gate.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Activation, Gate, NormGrads};
use primus_rt_kernels::quantize::{Output, Source};

use super::linear::Linear;
use super::linear_input::{DeferredOp, LinearInput, QuantizedInput};
use crate::autograd::{Ctx, GradWriter, Residual, Saved, Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, Init, ParamId};
use crate::spec::NormKind;

/// A norm over each group of `span` channels: a whole row, or a head.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(super) weight: ParamId,
    /// The constant that is added to the weight: 1 if the gain is stored as an offset from one.
    pub(super) weight_offset: f32,
    /// A constant factor on the output.
    factor: f32,
    bias: Option<ParamId>,
    pub(super) span: Dim,
    pub(super) eps: f32,
    /// Whether a gate multiplies the input, as in Mamba2, and not the output.
    gates_input: bool,
}

impl Norm {
    /// Declares a weight of `span` channels, which all the groups in a row share.
    pub fn new(declare: &mut Declare, name: &str, kind: NormKind, span: Dim, eps: f64) -> Self {
        let weight_offset = if kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        let weight = declare.vector(&format!("{name}.weight"), span, Init::Constant(1.0 - weight_offset));
        let bias = (kind == NormKind::Layer).then(|| declare.bias(&[(name, span)]));
        Self { weight, weight_offset, factor: 1.0, bias, span, eps: eps as f32, gates_input: false }
    }

    /// This norm times `factor`, unless it is a LayerNorm, whose kernel takes no factor.
    fn times(self, factor: f32) -> Option<Self> {
        (self.bias.is_none() || factor == 1.0).then_some(Self { factor, ..self })
    }

    /// Keeps a weight for each channel, but normalizes over smaller groups of `span` channels.
    pub(super) fn with_span(self, span: Dim) -> Self {
        Self { span, ..self }
    }

    /// Moves the gate from the norm's output to its input.
    pub(super) fn with_gated_input(self) -> Self {
        Self { gates_input: true, ..self }
    }

    /// The forward as a function of saved inputs, so that it can be run again.
    fn forward_of(self, x: Saved, gate: Option<(Saved, Activation)>) -> impl Fn(Ctx) -> Result<Tensor> {
        move |ctx| {
            let x = x.get(ctx)?;
            self.with_op(ctx, gate.as_ref(), |op| op.forward(&x))
        }
    }

    /// Whether the weight and any bias have been gathered. If only one is frozen, they arrive apart.
    pub(super) fn is_gathered(self, ctx: Ctx) -> Result<bool> {
        Ok(ctx.params.is_gathered(self.weight)? && self.bias.map_or(Ok(true), |bias| ctx.params.is_gathered(bias))?)
    }

    /// Calls `run` with the kernel's arguments.
    pub(super) fn with_op<T>(
        self,
        ctx: Ctx,
        gate: Option<&(Saved, Activation)>,
        run: impl FnOnce(ops::Norm) -> primus_rt_kernels::Result<T>,
    ) -> Result<T> {
        let z = gate.map(|(z, _)| z.get(ctx)).transpose()?;
        let bias = ctx.params.optional_weight(self.bias)?;
        Ok(run(ops::Norm {
            weight: &ctx.params.weight(self.weight)?,
            weight_offset: self.weight_offset,
            factor: self.factor,
            width: self.span.size(),
            stored: self.span.stored(),
            eps: self.eps,
            bias: bias.as_ref(),
            gate: z.as_ref().zip(gate).map(|(z, &(_, activation))| Gate {
                z,
                activation,
                before_norm: self.gates_input,
            }),
        })?)
    }

    pub(super) fn gradients(self, ctx: Ctx) -> Result<(Tensor, Option<Tensor>)> {
        Ok((ctx.gradient_or_scratch(self.weight)?, ctx.optional_gradient_or_scratch(self.bias)?))
    }
}

impl Tape<'_> {
    /// The norm of `x`, times `activation(z)` if there is a `gate`.
    pub fn norm(&mut self, x: Var, gate: Option<(Var, Activation)>, norm: Norm) -> Result<Var> {
        self.norm_for(x, gate, norm, None)?.into_var(self.ctx)
    }

    /// As [`Self::norm`], for a result that only the `linear` layer reads. The kernel may then write it in FP8.
    pub fn norm_for(
        &mut self,
        x: Var,
        gate: Option<(Var, Activation)>,
        norm: Norm,
        linear: Option<Linear>,
    ) -> Result<LinearInput> {
        let ctx = self.ctx;
        let value = x.value.clone();
        let (x, dx) = x.keep();
        let (gate, dz) = gate.map(|(z, activation)| ((Saved::keep(z.value), activation), z.gradient)).unzip();
        let forward = norm.forward_of(x.clone(), gate.clone());
        let kernel = |y: &Output| norm.with_op(ctx, gate.as_ref(), |op| op.forward_to(&value, None, y));
        let quantized = self.input_reader(linear, &value)?.map(|reader| reader.write(&value, kernel)).transpose()?;
        let gradient = self.record_deferred(value.dtype(), value.shape(), move |backward, dy| {
            let ctx = backward.ctx;
            let x = x.take(ctx)?;
            let (dweight, dbias) = &norm.gradients(ctx)?;
            let dx = &dx.output()?;
            let dz = dz.map(GradWriter::output).transpose()?;
            let grads = NormGrads { dy: &dy, bypass: None, dx, dz: dz.as_ref(), dweight, dbias: dbias.as_ref() };
            norm.with_op(ctx, gate.as_ref(), |op| op.backward(&x, &grads))
        });
        Ok(match quantized {
            Some((operands, _)) => LinearInput::Quantized(Box::new(QuantizedInput { operands, gradient })),
            None => self.recomputable(Var::from_parts(forward(ctx)?, gradient), forward).into(),
        })
    }

    /// `residual + factor × norm(x)`, in one kernel.
    pub fn norm_onto(&mut self, residual: Var, factor: f32, norm: Norm, x: Var) -> Result<Residual> {
        let Some(norm) = norm.times(factor) else {
            let y = self.norm(x, None, norm)?;
            return Ok(Residual { residual, update: Some(self.scale(y, factor)?) });
        };
        let sum = norm.with_op(self.ctx, None, |op| op.forward_onto(&x.value, &residual.value))?;
        let dresidual = residual.gradient;
        let (x, dx) = x.keep();
        let sum = self.record(sum, move |backward, dy| {
            let ctx = backward.ctx;
            let x = x.take(ctx)?;
            let (dweight, dbias) = &norm.gradients(ctx)?;
            let grads =
                NormGrads { dy: &dy, bypass: None, dx: &dx.output()?, dz: None, dweight, dbias: dbias.as_ref() };
            norm.with_op(ctx, None, |op| op.backward(&x, &grads))?;
            dresidual.send(dy)
        });
        Ok(sum.into())
    }

    /// `factor × norm(sum)` for the sum of a `stream` that ends here.
    pub fn final_norm(&mut self, stream: Residual, factor: f32, norm: Norm) -> Result<Var> {
        let scaled = norm.times(factor);
        let (_, y) = self.add_norm(stream, scaled.unwrap_or(norm))?;
        if scaled.is_some() { Ok(y) } else { self.scale(y, factor) }
    }

    /// The fused residual add and norm. Returns the stream's sum, which may go unused, and the norm of that sum.
    pub fn add_norm(&mut self, stream: Residual, norm: Norm) -> Result<(Var, Var)> {
        let residual = &stream.residual.value;
        let (sum, y) = norm.with_op(self.ctx, None, |op| match (&self.norm_before, &stream.update) {
            (Some(pipelined), _) => Ok((pipelined.sum.clone(), pipelined.output.clone())),
            (None, Some(update)) => op.add_forward(residual, &update.value),
            (None, None) => Ok((residual.clone(), op.forward(residual)?)),
        })?;
        let forward = norm.forward_of(Saved::keep(sum.clone()), None);
        let (sum, gradient) = self.record_add_norm(stream, norm, sum);
        Ok((sum, self.recomputable(Var::from_parts(y, gradient), forward)))
    }

    /// As [`Self::add_norm`], for a sublayer that starts with the projection `reader`.
    ///
    /// If that projection runs in FP8, the norm's kernel quantizes its result, or else leaves the norm to the quantize
    /// kernel.
    pub fn add_norm_for(&mut self, stream: Residual, norm: Norm, reader: Option<Linear>) -> Result<(Var, LinearInput)> {
        let ctx = self.ctx;
        let residual = &stream.residual.value;
        let update = stream.update.as_ref().map(|update| &update.value);
        if let Some(reader) = self.input_reader(reader, residual)? {
            let kernel = |y: &Output| norm.with_op(ctx, None, |op| op.forward_to(residual, update, y));
            let (operands, sum) = reader.write(residual, kernel)?;
            let (sum, gradient) = self.record_add_norm(stream, norm, sum);
            return Ok((sum, LinearInput::Quantized(Box::new(QuantizedInput { operands, gradient }))));
        }
        if norm.bias.is_some() || !reader.is_some_and(|reader| reader.weight.fuses_input(&self.sequence_parallel())) {
            return self.add_norm(stream, norm).map(|(sum, y)| (sum, y.into()));
        }
        let (sum, source) = norm.with_op(ctx, None, |op| Source::add_norm(&op, residual, update))?;
        let dtype = sum.dtype();
        let unfused = Saved::recompute(norm.forward_of(Saved::keep(sum.clone()), None));
        let (sum, gradient) = self.record_add_norm(stream, norm, sum);
        Ok((sum, LinearInput::Deferred(Box::new(DeferredOp { source, unfused, dtype, gradient }))))
    }

    /// Records one backward for both outputs: its kernel adds the gradient of `sum` to that through the norm.
    /// Returns the sum, and the writer of the norm's gradient.
    fn record_add_norm(&mut self, stream: Residual, norm: Norm, sum: Tensor) -> (Var, GradWriter) {
        let terms = stream.into_gradient();
        let x = Saved::keep(sum.clone());
        let (sum, dsum) = Var::new(sum);
        let gradient = self.record_deferred(sum.value.dtype(), sum.value.shape(), move |backward, dy| {
            let ctx = backward.ctx;
            let x = x.take(ctx)?;
            let (dweight, dbias) = &norm.gradients(ctx)?;
            let dsum = dsum.take_if_used()?;
            terms.write(|dx| {
                let grads = NormGrads { dy: &dy, bypass: dsum.as_ref(), dx, dz: None, dweight, dbias: dbias.as_ref() };
                norm.with_op(ctx, None, |op| op.backward(&x, &grads))
            })
        });
        (sum, gradient)
    }
}
