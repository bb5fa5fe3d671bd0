//! The MLP, dense or one for each expert. Its activation is the epilogue of the GEMMs on either side.

use primus_rt_kernels::gemm::Activated;
use primus_rt_kernels::ops::{Groups, MlpActivation};
use primus_rt_kernels::quantize::Source;

use super::linear::{Linear, bias_grad};
use super::linear_input::LinearInput;
use super::matmul::Matmul;
use super::operands::Operands;
use crate::autograd::{Saved, Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::SequenceParallel;
use crate::zero::WeightUse;

/// `down(activation(up x))`. If the activation is gated, `up` computes `gate | up`.
#[derive(Clone, Copy)]
pub(crate) struct Mlp {
    pub up: Linear,
    activation: MlpActivation,
    down: Linear,
}

impl Mlp {
    pub fn new(up: Linear, activation: MlpActivation, down: Linear) -> Self {
        // The epilogues write no transposed FP8 copies, so the tensors at the MLP's two ends have them.
        let up = Linear { weight: up.weight.transposing_input(true), ..up };
        let down = Linear { weight: down.weight.transposing_input(false), ..down };
        Self { up, activation, down }
    }
}

impl Tape<'_> {
    /// A dense MLP, with `up` column-parallel and `down` row-parallel.
    pub fn mlp(&mut self, x: LinearInput, mlp: Mlp) -> Result<Var> {
        let sharding = self.sequence_parallel();
        self.row_parallel(mlp.down, |t, down| t.record_mlp(x, Mlp { down, ..mlp }, sharding, None))
    }

    /// Runs each of the `groups` of rows through its expert's MLP.
    pub(super) fn grouped_mlp(&mut self, rows: LinearInput, experts: Mlp, groups: &Groups) -> Result<Var> {
        self.record_mlp(rows, experts, SequenceParallel::NONE, Some(groups))
    }

    fn record_mlp(
        &mut self,
        x: LinearInput,
        mlp: Mlp,
        sharding: SequenceParallel,
        groups: Option<&Groups>,
    ) -> Result<Var> {
        let Mlp { up, activation, down } = mlp;
        let ctx = self.ctx;
        let (x, first, dx) = self.matmul_input(x, up.weight, sharding, groups)?;
        let matrix = up.weight.matrix(ctx, WeightUse::Forward)?;
        let (z, inner) = up.weight.forward_gemm(&x, &matrix, groups)?.activate(
            ctx.params.optional_weight(up.bias)?.as_ref(),
            activation,
            down.weight.input_quantizer(ctx, self.is_recording())?,
        )?;
        drop((x, matrix));
        let z = Saved::keep(z);
        let (inner, second) = self.down_input(inner, z.clone(), mlp, groups)?;
        let y = second.forward(ctx, &inner, down.bias)?;

        let groups = groups.cloned();
        Ok(self.record(y, move |backward, dy| {
            let ctx = backward.ctx;
            bias_grad(ctx, down.bias, &dy)?;
            let dy = down.weight.output_gradient(ctx, dy)?;
            second.weight_grad(backward, &dy)?;
            // A bias's gradient is summed from dz before that is quantized.
            let quantizer = if up.bias.is_some() { None } else { up.weight.gradient_quantizer(ctx)? };
            let matrix = down.weight.matrix(ctx, WeightUse::Backward)?;
            let gemm = down.weight.input_grad_gemm(&dy, &matrix, groups.as_ref())?;
            let dz = gemm.activation_grad(activation, z.take(ctx)?, quantizer)?;
            drop((dy, matrix));
            let dz = match dz {
                Activated::Quantized(dz) => up.weight.gradient_copies(ctx, up.weight.quantized_operand(*dz))?,
                Activated::Plain(dz) => {
                    bias_grad(ctx, up.bias, &dz)?;
                    up.weight.output_gradient(ctx, dz)?
                }
            };
            dx.send(first.backward(backward, dz)?)
        }))
    }

    /// The activation as the input of `down`. Selective recompute does not save it, and computes it again from `z`.
    fn down_input(&self, inner: Activated, z: Saved, mlp: Mlp, groups: Option<&Groups>) -> Result<(Operands, Matmul)> {
        let Mlp { activation, down: Linear { weight, .. }, .. } = mlp;
        let dtype = z.get(self.ctx)?.dtype();
        let is_kept = weight.is_trained(self) && self.recompute() != Some(Recompute::Selective);
        let inner = match inner {
            Activated::Plain(inner) => weight.input(self.ctx, inner, false)?,
            Activated::Quantized(inner) if is_kept => weight.quantized_operand(*inner).written_if_free()?,
            Activated::Quantized(inner) => weight.quantized_operand(*inner),
        };
        let saved = if is_kept {
            Saved::keep(inner.clone().for_weight_grad())
        } else {
            Saved::recompute(move |ctx| weight.input_of(ctx, Source::activation(activation, z.get(ctx)?), false))
        };
        Ok((inner, Matmul::saving_operands(self, saved, weight, groups, dtype)))
    }
}
