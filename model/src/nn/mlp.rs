//! The MLP, dense or one for each expert. Its activation is the epilogue of the GEMMs on either side.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::gemm::Activated;
use primus_rt_kernels::ops::{Groups, MlpActivation};
use primus_rt_kernels::quantize::Source;

use super::linear::{Linear, bias_grad};
use super::linear_input::LinearInput;
use super::matmul::Matmul;
use super::operands::Operands;
use super::routed_rows::RoutedRows;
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
    pub(super) down: Linear,
    has_output: bool,
}

impl Mlp {
    pub fn new(up: Linear, activation: MlpActivation, down: Linear) -> Self {
        // The epilogues write no transposed FP8 copies, so the tensors at the MLP's two ends have them.
        let up = Linear { weight: up.weight.transposing_input(true), ..up };
        let down = Linear { weight: down.weight.transposing_input(false), ..down };
        Self { up, activation, down, has_output: true }
    }

    /// The same MLP for a forward that only records its backward. It skips `down`, and leaves its output unwritten.
    pub fn without_output(self) -> Self {
        Self { has_output: false, ..self }
    }

    pub(super) fn has_output(self) -> bool {
        self.has_output
    }

    /// The stored width of the input and of the output.
    pub(super) fn width(self) -> usize {
        self.up.weight.input_width()
    }
}

impl Tape<'_> {
    /// A dense MLP, with `up` column-parallel and `down` row-parallel.
    pub fn mlp(&mut self, x: LinearInput, mlp: Mlp) -> Result<Var> {
        let sharding = self.sequence_parallel();
        self.row_parallel(mlp.down, |t, down| t.record_mlp(x, Mlp { down, ..mlp }, sharding, None))
    }

    /// Runs each of the `rows` through its expert's MLP, and returns each token's weighted sum of the results.
    pub(super) fn routed_mlp(&mut self, rows: LinearInput, experts: Mlp, routed: RoutedRows) -> Result<Var> {
        self.record_mlp(rows, experts, SequenceParallel::NONE, Some(routed))
    }

    fn record_mlp(
        &mut self,
        x: LinearInput,
        mlp: Mlp,
        sharding: SequenceParallel,
        mut routed: Option<RoutedRows>,
    ) -> Result<Var> {
        let Mlp { up, activation, down, has_output } = mlp;
        let ctx = self.ctx;
        let groups = routed.as_ref().map(RoutedRows::groups);
        let weights = routed.as_ref().map(|routed| routed.weights.clone());
        let (x, first, dx) = self.matmul_input(x, up.weight, sharding, groups)?;
        let matrix = up.weight.matrix(ctx, WeightUse::Forward)?;
        let (z, inner) = up.weight.forward_gemm(&x, &matrix, groups)?.weighted_activate(
            ctx.params.optional_weight(up.bias)?.as_ref(),
            activation,
            weights.as_ref(),
            down.weight.input_quantizer(ctx, self.is_recording())?,
        )?;
        drop((x, matrix));
        let dtype = z.dtype();
        let z = Saved::keep(z);
        let (inner, second) = self.down_input(inner, z.clone(), weights.clone(), mlp, groups)?;
        let y = has_output.then(|| second.forward(ctx, &inner, down.bias)).transpose()?;
        let rows = inner.height();
        drop(inner);
        let groups = groups.cloned();
        let y = match &mut routed {
            Some(routed) => routed.sum(y.as_ref(), dtype, mlp.width())?,
            None => y.map_or_else(|| Tensor::empty(ctx.device, dtype, rows, mlp.width()), Ok)?,
        };

        Ok(self.record(y, move |backward, dy| {
            let ctx = backward.ctx;
            bias_grad(ctx, down.bias, &dy)?;
            let dy = match &mut routed {
                Some(routed) => down.weight.output_gradient_of(ctx, routed.sum_backward(dy)?)?,
                None => down.weight.output_gradient(ctx, dy)?,
            };
            second.weight_grad(backward, &dy)?;
            // A bias's gradient is summed from dz before that is quantized.
            let quantizer = if up.bias.is_some() { None } else { up.weight.gradient_quantizer(ctx)? };
            let matrix = down.weight.matrix(ctx, WeightUse::Backward)?;
            let gemm = down.weight.input_grad_gemm(&dy, &matrix, groups.as_ref())?;
            let (dz, dweights) =
                gemm.weighted_activation_grad(activation, weights.as_ref(), z.take(ctx)?, quantizer)?;
            drop((dy, matrix));
            routed.zip(dweights).map(|(routed, dweights)| routed.weights_backward(&dweights)).transpose()?;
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
    fn down_input(
        &self,
        inner: Activated,
        z: Saved,
        weights: Option<Tensor>,
        mlp: Mlp,
        groups: Option<&Groups>,
    ) -> Result<(Operands, Matmul)> {
        let Mlp { activation, down: Linear { weight, .. }, .. } = mlp;
        let dtype = z.get(self.ctx)?.dtype();
        let is_kept = weight.is_trained(self) && self.recompute() != Some(Recompute::Selective);
        let inner = match inner {
            Activated::Plain(inner) => weight.input(self.ctx, inner, false)?,
            Activated::Quantized(inner) if is_kept => weight.quantized_operand(*inner).written_if_free()?,
            Activated::Quantized(inner) => weight.quantized_operand(*inner),
        };
        let saved = if is_kept {
            Saved::keep(weight.for_weight_grad(inner.clone()))
        } else {
            Saved::recompute(move |ctx| {
                weight.input_of(ctx, Source::activation(activation, z.get(ctx)?).weighted(weights.as_ref()), false)
            })
        };
        Ok((inner, Matmul::saving_operands(self, saved, weight, groups, dtype)))
    }
}
