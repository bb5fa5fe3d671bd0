//! Linear layers: column-parallel, row-parallel and local.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::COLLECTIVE_SMS;

use super::arriving::SharedMatrix;
use super::linear_input::LinearInput;
use super::output_chunks::OutputChunks;
use super::output_gradient::OutputGradient;
use super::weight::Weight;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::parallel::TokenLayout;
use crate::params::{Declare, Dim, ParamId, Parts};
use crate::zero::WeightUse;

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
        let parallel = self.sequence_parallel();
        self.record_linear(x.into(), linear, [parallel.sharded(), parallel.gathered()], None)
    }

    /// A linear inside a sublayer, which needs no communication.
    pub fn linear(&mut self, x: Var, linear: Linear) -> Result<Var> {
        self.record_linear(x.into(), linear, [TokenLayout::Local, TokenLayout::Local], None)
    }

    /// A row-parallel linear: multiplies this rank's channels, and reduce-scatters the result to this rank's tokens.
    pub fn row_linear(&mut self, x: impl Into<LinearInput>, linear: Linear) -> Result<Var> {
        let parallel = self.sequence_parallel();
        let residual = self.take_residual();
        self.record_linear(x.into(), linear, [parallel.gathered(), parallel.sharded()], residual)
    }

    /// The residual stream, if it is on offer for the sublayer's last GEMM to add. That saves writing the sublayer's
    /// output and reading it again. A tensor-parallel rank's partial sum cannot take it.
    pub(super) fn take_residual(&mut self) -> Option<Var> {
        let can_add = !self.sequence_parallel().is_sharded();
        self.residual.take_if(|_| can_add)
    }

    fn record_linear(
        &mut self,
        x: LinearInput,
        linear: Linear,
        [input, output]: [TokenLayout; 2],
        residual: Option<Var>,
    ) -> Result<Var> {
        let ctx = self.ctx;
        let weight = linear.weight;
        let (chunks, dx) = self.matmul_inputs(x, weight, &input, None)?;
        let spare_sms = if chunks.len() > 1 { COLLECTIVE_SMS } else { 0 };
        let _spare = ctx.device.leave_sms(spare_sms);
        let mut matrix = SharedMatrix::new(weight, WeightUse::Forward, chunks.len());
        let mut matmuls = Vec::new();
        let mut outputs = OutputChunks::new(self, linear, &output);
        for (x, matmul) in chunks {
            let matrix = matrix.get(ctx)?;
            let y = matmul.forward(ctx, &x.wait(ctx)?, &matrix, outputs.gemm_bias(), residual.as_ref())?;
            outputs.write(ctx, y)?;
            matmuls.push(matmul);
        }
        let y = outputs.join(ctx)?;

        let prefetches = self.take_prefetches(output.is_sharded());
        let gradient = OutputGradient::new(linear, &output, residual);
        Ok(self.record_with_reader(gradient.reader(ctx, &y)?, y, move |backward, dy| {
            let ctx = backward.ctx;
            let _spare = ctx.device.leave_sms(spare_sms);
            let chunks = gradient.start(ctx, dy)?;
            prefetches.start(backward)?;
            let mut matrix = SharedMatrix::new(weight, WeightUse::Backward, chunks.len());
            let mut gradients = Vec::new();
            for (dy, matmul) in chunks.into_iter().zip(matmuls) {
                gradients.push(matmul.backward(backward, dy.wait(ctx)?, &mut matrix, &input)?);
            }
            dx.send(input.join(gradients)?)
        }))
    }
}

/// The last columns of `y`, which have the `bias`.
pub(super) fn biased_columns(bias: &Tensor, y: &Tensor) -> Result<Tensor> {
    Ok(y.columns(y.width() - bias.len()..y.width())?)
}
