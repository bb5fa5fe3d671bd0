//! Linear layers: column-parallel, row-parallel and local.

use primus_rt_kernels::ops;

use super::linear_input::LinearInput;
use super::weight::Weight;
use crate::autograd::{Tape, Var};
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

    /// Adds a bias to only the `last` of the layer's outputs.
    pub fn with_bias(self, declare: &mut Declare, last: Parts) -> Self {
        Self { bias: Some(declare.bias(last)), ..self }
    }
}

impl Tape<'_> {
    /// A column-parallel linear: all-gathers the tensor-parallel ranks' tokens, and computes this rank's channels.
    pub fn column_linear(&mut self, x: impl Into<LinearInput>, Linear { weight, bias }: Linear) -> Result<Var> {
        let y = self.record_matmul(x.into(), weight, self.sequence_parallel())?;
        self.add_bias(y, bias)
    }

    /// A linear inside a sublayer, which needs no communication.
    pub fn linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let y = self.record_matmul(x.into(), weight, SequenceParallel::NONE)?;
        self.add_bias(y, bias)
    }

    /// A row-parallel linear: multiplies this rank's channels, and reduce-scatters the result to this rank's tokens.
    pub fn row_linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let partial = self.record_matmul(x.into(), weight, SequenceParallel::NONE)?;
        let y = self.reduce_scatter_tp(partial)?;
        self.add_bias(y, bias)
    }

    /// Adds the bias in place, which is safe because no op saves a GEMM's output for its own backward.
    pub(super) fn add_bias(&mut self, y: Var, bias: Option<ParamId>) -> Result<Var> {
        let Some(bias) = bias else { return Ok(y) };
        let columns = y.value.width() - bias.shape()[1]..y.value.width();
        ops::add_bias(&self.ctx.params.weight(bias)?, &y.value.columns(columns.clone())?)?;
        Ok(self.record(y.value, move |backward, dy| {
            if let Some(dbias) = backward.ctx.params.gradient(bias)? {
                ops::add_column_sums(&dy.columns(columns)?, &dbias)?;
            }
            y.gradient.send(dy)
        }))
    }

    fn record_matmul(&mut self, x: LinearInput, weight: Weight, sharding: SequenceParallel) -> Result<Var> {
        let (y, matmul, dx) = self.matmul(x, weight, sharding)?;
        Ok(self.record(y, move |backward, dy| {
            let dy = weight.output_gradient(backward.ctx, dy)?;
            dx.send(matmul.backward(backward, dy)?)
        }))
    }
}
