//! The MLP, dense or one for each expert. Its activation is the epilogue of the GEMMs on either side.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::gemm::Activated;
use primus_rt_kernels::ops::{COLLECTIVE_SMS, Groups, MlpActivation};
use primus_rt_kernels::quantize::{QuantizedTensor, Source};

use super::arriving::{Arriving, SharedMatrix};
use super::linear::Linear;
use super::linear_input::LinearInput;
use super::matmul::Matmul;
use super::operands::Operands;
use super::output_chunks::OutputChunks;
use super::output_gradient::OutputGradient;
use super::routed_rows::RoutedRows;
use crate::autograd::{Ctx, Saved, Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::TokenLayout;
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

    /// `dz` as an operand of the backward of `up`.
    fn dz_operand(self, ctx: Ctx, dz: Activated) -> Result<Operands> {
        let weight = self.up.weight;
        match dz {
            Activated::Quantized(dz) => weight.gradient_copies(ctx, weight.quantized_operand(*dz)),
            Activated::Plain(dz) => weight.output_gradient(ctx, dz),
        }
    }
}

/// What the backward needs of the forward of one chunk of tokens.
struct Chunk {
    first: Matmul,
    z: Saved,
    second: Matmul,
    /// The number of SMs that the chunk's GEMMs leave to collectives.
    spare_sms: usize,
}

impl Tape<'_> {
    /// A dense MLP, with `up` column-parallel and `down` row-parallel. Each chunk of tokens goes through both, so its
    /// reduce-scatter and the other chunks' all-gathers overlap GEMMs.
    pub fn mlp(&mut self, x: LinearInput, mlp: Mlp) -> Result<Var> {
        self.record_mlp(x, mlp, self.sequence_parallel().sharded(), None)
    }

    /// Runs each of the `rows` through its expert's MLP, and returns each token's weighted sum of the results.
    pub(super) fn routed_mlp(&mut self, rows: LinearInput, experts: Mlp, routed: RoutedRows) -> Result<Var> {
        self.record_mlp(rows, experts, TokenLayout::Local, Some(routed))
    }

    fn record_mlp(
        &mut self,
        x: LinearInput,
        mlp: Mlp,
        layout: TokenLayout,
        mut routed: Option<RoutedRows>,
    ) -> Result<Var> {
        let Mlp { up, activation, down, has_output } = mlp;
        let ctx = self.ctx;
        let groups = routed.as_ref().map(RoutedRows::groups).cloned();
        let weights = routed.as_ref().and_then(RoutedRows::activation_weights);
        let has_output = has_output || (routed.is_some() && weights.is_none());
        let residual = self.take_residual();
        let norm_before = self.norm_before.clone();
        let (inputs, dx) = self.matmul_inputs(x, up.weight, &layout, groups.as_ref())?;
        let (dtype, shape) = dx.dtype_and_shape();
        let count = inputs.len();
        let [mut up_matrix, mut down_matrix] =
            [up, down].map(|it| SharedMatrix::new(it.weight, WeightUse::Forward, count));
        let mut chunks = Vec::new();
        let mut outputs = OutputChunks::new(self, down, &layout);
        for (index, (x, first)) in inputs.into_iter().enumerate() {
            // A collective that has to wait for the end of one of the middle chunk's GEMMs is still in time.
            let spare_sms = if count > 1 && [0, count - 1].contains(&index) { COLLECTIVE_SMS } else { 0 };
            let _spare = ctx.device.leave_sms(spare_sms);
            let matrix = up_matrix.get(ctx)?;
            let x = x.wait(ctx)?;
            let (z, inner) = up.weight.forward_gemm(&x, &matrix, groups.as_ref())?.weighted_activate(
                ctx.params.optional_weight(up.bias)?.as_ref(),
                activation,
                weights.as_ref(),
                down.weight.input_quantizer(ctx, self.is_recording())?,
            )?;
            drop((x, matrix));
            // The first chunk's GEMMs hide the rest of the norm before, and the last one's the start of the norm after.
            for (norm, at) in [(&norm_before, 0), (&self.norm_after, count - 1)] {
                norm.iter().filter(|_| index == at).try_for_each(|norm| norm.advance(ctx))?;
            }
            let z = Saved::keep(z);
            let (inner, second) = self.down_input(inner, z.clone(), weights.clone(), mlp, groups.as_ref())?;
            if has_output {
                let y = second.forward(ctx, &inner, &down_matrix.get(ctx)?, outputs.gemm_bias(), residual.as_ref())?;
                outputs.write(ctx, y)?;
            } else if !down.weight.is_trained(self) {
                // No GEMM quantizes the activation, but the next step's forward takes its scale from this amax.
                inner.quantized.iter().try_for_each(QuantizedTensor::record_amax)?;
            }
            chunks.push(Chunk { first, z, second, spare_sms });
        }
        let y = has_output.then(|| outputs.join(ctx)).transpose()?;
        let y = match &mut routed {
            Some(routed) => routed.sum(y.as_ref(), dtype, mlp.width())?,
            None => y.map_or_else(|| Tensor::empty(ctx.device, dtype, shape[0], mlp.width()), Ok)?,
        };

        let prefetches = self.take_prefetches(layout.is_sharded());
        let gradient = OutputGradient::new(down, &layout, residual);
        let reader = gradient.reader(ctx, &y)?.filter(|_| routed.is_none());
        Ok(self.record_with_reader(reader, y, move |backward, dy| {
            let ctx = backward.ctx;
            let dy = match &mut routed {
                Some(routed) => {
                    let rows = routed.sum_backward(dy.into_plain()?)?;
                    vec![Arriving::Ready(down.weight.output_gradient_of(ctx, rows)?)]
                }
                None => gradient.start(ctx, dy)?,
            };
            prefetches.start(backward)?;
            let [mut up_matrix, mut down_matrix] =
                [up, down].map(|it| SharedMatrix::new(it.weight, WeightUse::Backward, count));
            let dbias = ctx.params.optional_gradient(up.bias)?;
            let mut gradients = Vec::new();
            for (index, (dy, Chunk { first, z, second, spare_sms })) in dy.into_iter().zip(chunks).enumerate() {
                let _spare = ctx.device.leave_sms(spare_sms);
                let dy = dy.wait(ctx)?;
                if count > 1 && index == count - 1 {
                    // The mixer's backward starts with an all-gather, and has little of its own to hide that.
                    backward.hold_weight_steps(|backward| second.weight_grad(backward, &dy))?;
                } else {
                    second.weight_grad(backward, &dy)?;
                }
                let matrix = down_matrix.get(ctx)?;
                let gemm = down.weight.input_grad_gemm(&dy, &matrix, groups.as_ref())?;
                let (dz, dweights) = gemm.weighted_activation_grad(
                    activation,
                    weights.as_ref(),
                    dbias.as_ref(),
                    z.take(ctx)?,
                    up.weight.gradient_quantizer(ctx)?,
                )?;
                drop((dy, matrix));
                routed
                    .as_mut()
                    .zip(dweights)
                    .map(|(routed, dweights)| routed.weights_backward(&dweights))
                    .transpose()?;
                gradients.push(first.backward(backward, mlp.dz_operand(ctx, dz)?, &mut up_matrix, &layout)?);
            }
            dx.send(layout.join(gradients)?)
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
        Ok((inner, Matmul::new(self, saved, weight, groups, dtype)))
    }
}
