//! Linear layers: column-parallel, row-parallel and local.

use primus_rt_kernels::{Tensor, ops};

use super::linear_input::LinearInput;
use super::weight::Weight;
use crate::autograd::{Ctx, Tape, Var};
use crate::error::Result;
use crate::parallel::SequenceParallel;
use crate::params::{Declare, Dim, ParamId, Parts};

/// `y = x weightᵀ + bias`.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    pub(super) weight: Weight,
    pub(super) bias: Option<ParamId>,
}

impl Linear {
    /// Fuses the projections in `outputs` into one GEMM, whose result has them side by side.
    pub fn new(declare: &mut Declare, outputs: Parts, input: Dim, bias: bool) -> Self {
        Self::with_gates(declare, outputs, 0, input, bias)
    }

    /// As [`Self::new`], but the last `gates` of the `outputs` stay out of FP8: a recurrence magnifies its gates'
    /// errors.
    pub fn with_gates(declare: &mut Declare, outputs: Parts, gates: usize, input: Dim, bias: bool) -> Self {
        Self { weight: Weight::new(declare, outputs, gates, input), bias: bias.then(|| declare.bias(outputs)) }
    }

    /// The `modules` of this rank's share of the `experts`, as one grouped GEMM. `shape` is that of one module.
    pub fn of_experts(declare: &mut Declare, experts: usize, modules: &[&str], shape: [Dim; 2]) -> Self {
        Self { weight: Weight::of_experts(declare, experts, modules, shape), bias: None }
    }

    /// Adds a bias to only the `last` of the layer's outputs.
    pub fn with_bias(self, declare: &mut Declare, last: Parts) -> Self {
        Self { bias: Some(declare.bias(last)), ..self }
    }
}

impl Tape<'_> {
    /// A column-parallel linear: all-gathers the tensor-parallel ranks' tokens, and computes this rank's channels.
    pub fn column_linear(&mut self, x: impl Into<LinearInput>, linear: Linear) -> Result<Var> {
        self.record_linear(x.into(), linear, self.sequence_parallel())
    }

    /// A linear inside a sublayer, which needs no communication.
    pub fn linear(&mut self, x: Var, linear: Linear) -> Result<Var> {
        self.record_linear(x.into(), linear, SequenceParallel::NONE)
    }

    /// A row-parallel linear: multiplies this rank's channels, and reduce-scatters the result to this rank's tokens.
    pub fn row_linear(&mut self, x: Var, linear: Linear) -> Result<Var> {
        self.row_parallel(linear, |t, linear| t.linear(x, linear))
    }

    /// Reduce-scatters the partial sum that `partial` computes with `linear`, and only then adds the layer's bias.
    pub(super) fn row_parallel(
        &mut self,
        linear: Linear,
        partial: impl FnOnce(&mut Self, Linear) -> Result<Var>,
    ) -> Result<Var> {
        if !self.sequence_parallel().is_sharded() {
            return partial(self, linear);
        }
        let partial = partial(self, Linear { bias: None, ..linear })?;
        let y = self.reduce_scatter_tp(partial)?;
        let Some(bias) = linear.bias else { return Ok(y) };
        // In place, which is safe because a reduce-scatter saves nothing for its backward.
        ops::add_bias(&self.ctx.params.weight(bias)?, &biased_columns(bias, &y.value)?)?;
        Ok(self.record(y.value, move |backward, dy| {
            bias_grad(backward.ctx, linear.bias, &dy)?;
            y.gradient.send(dy)
        }))
    }

    fn record_linear(&mut self, x: LinearInput, linear: Linear, sharding: SequenceParallel) -> Result<Var> {
        let Linear { weight, bias } = linear;
        let (x, matmul, dx) = self.matmul_input(x, weight, sharding, None)?;
        let y = matmul.forward(self.ctx, &x, bias)?;
        Ok(self.record(y, move |backward, dy| {
            bias_grad(backward.ctx, bias, &dy)?;
            let dy = weight.output_gradient(backward.ctx, dy)?;
            dx.send(matmul.backward(backward, dy)?)
        }))
    }
}

/// Adds the column sums of `dy` to the gradient of the layer's `bias`, if it has one that is not frozen.
pub(super) fn bias_grad(ctx: Ctx, bias: Option<ParamId>, dy: &Tensor) -> Result<()> {
    if let Some(bias) = bias
        && let Some(dbias) = ctx.params.gradient(bias)?
    {
        ops::add_column_sums(&biased_columns(bias, dy)?, &dbias)?;
    }
    Ok(())
}

fn biased_columns(bias: ParamId, y: &Tensor) -> Result<Tensor> {
    Ok(y.columns(y.width() - bias.shape()[1]..y.width())?)
}
