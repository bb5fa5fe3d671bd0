//! The matmul of a linear layer on one chunk of tokens: what its forward saves, and the order of its backward.

use std::rc::Rc;

use primus_rt_kernels::ops::Groups;
use primus_rt_kernels::{DType, Tensor};

use super::arriving::{Arriving, Role, SavedChunks, SharedMatrix};
use super::linear_input::LinearInput;
use super::operands::Operands;
use super::weight::Weight;
use crate::autograd::{Backward, Ctx, GradWriter, Saved, Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::{PendingRows, TokenLayout};
use crate::params::ParamId;

/// One use of a weight, with the state that its backward needs.
pub(super) struct Matmul {
    weight: Weight,
    /// The input, which only the weight gradient needs. `None` if the weight is frozen.
    input: Option<SavedInput>,
    /// Each expert's rows, if the weight stacks experts.
    groups: Option<Groups>,
    dtype: DType,
}

/// The form in which a matmul's input is saved.
enum SavedInput {
    /// As the weight-gradient GEMM reads it: an FP8 copy, the source from which to quantize one, or the tensor.
    Operands(Box<Saved<Operands>>),
    /// As this rank's tokens, of which the backward all-gathers this chunk again.
    Sharded(Rc<SavedChunks>, usize),
}

impl Tape<'_> {
    /// Starts reading each chunk of `x` as an operand for `weight`, and saves `x`. The caller runs the forward GEMMs and
    /// records the backward.
    pub(super) fn matmul_inputs(
        &mut self,
        x: LinearInput,
        weight: Weight,
        layout: &TokenLayout,
        groups: Option<&Groups>,
    ) -> Result<(Vec<(Arriving, Matmul)>, GradWriter)> {
        let ctx = self.ctx;
        let is_trained = weight.is_trained(self);
        let records_amax = self.is_recording();
        let saving_operands = |x: Operands, dtype, dx| {
            let matmul = Matmul::new(self, Saved::keep(weight.for_weight_grad(x.clone())), weight, groups, dtype);
            (vec![(Arriving::Ready(x), matmul)], dx)
        };
        let x = match x {
            // The backward quantizes the op's output again under selective recompute, and where FP8 is simulated.
            LinearInput::Deferred(op) if weight.is_all_fp8() && matches!(layout, TokenLayout::Local) => {
                let x = weight.input_of(ctx, op.source, records_amax)?;
                let x = if is_trained && self.recompute() == Some(Recompute::None) { x.written_if_free()? } else { x };
                return Ok(saving_operands(x, op.dtype, op.gradient));
            }
            LinearInput::Quantized(x) => {
                let (dtype, _) = x.gradient.dtype_and_shape();
                let operands = if is_trained { x.operands.written()? } else { x.operands };
                return Ok(saving_operands(operands, dtype, x.gradient));
            }
            other => other.into_var(ctx)?,
        };
        let dtype = x.value.dtype();
        if is_trained && !layout.is_sharded() && layout.heights(&x.value).len() == 1 && !x.is_recomputable() {
            let all = weight.input(ctx, x.value.clone(), records_amax)?;
            if all.is_compact() {
                return Ok(saving_operands(all.written()?, dtype, x.gradient));
            }
        }
        let role = Role::Input { records_amax };
        let arriving = match self.norm_before.take() {
            Some(norm) => Arriving::from_norm(norm, layout, weight, role),
            None => Arriving::start(ctx, x.value.clone(), layout, weight, role)?,
        };
        let (x, dx) = x.save();
        let saved = Rc::new(SavedChunks::new(x, layout, weight));
        if is_trained && layout.is_sharded() {
            let saved = Rc::clone(&saved);
            self.prefetch_for_weight_grad(move |ctx| saved.prefetch(ctx));
        }
        let with_matmul = |(chunk, x)| {
            let saved = Rc::clone(&saved);
            let input = match layout {
                TokenLayout::Sharded(_) => SavedInput::Sharded(saved, chunk),
                _ => SavedInput::Operands(Box::new(Saved::recompute(move |ctx| saved.take(ctx, chunk)))),
            };
            (x, Matmul { weight, input: is_trained.then_some(input), groups: groups.cloned(), dtype })
        };
        Ok((arriving.into_iter().enumerate().map(with_matmul).collect(), dx))
    }
}

impl Matmul {
    /// The matmul of an input that is saved as `x`.
    pub fn new(t: &Tape, x: Saved<Operands>, weight: Weight, groups: Option<&Groups>, dtype: DType) -> Self {
        Self {
            weight,
            input: weight.is_trained(t).then(|| SavedInput::Operands(Box::new(x))),
            groups: groups.cloned(),
            dtype,
        }
    }

    /// Returns `x matrixᵀ + bias + residual`. With a residual, the weight's rows are of one kind and all have the bias.
    pub fn forward(
        &self,
        ctx: Ctx,
        x: &Operands,
        matrix: &Operands,
        bias: Option<ParamId>,
        residual: Option<&Var>,
    ) -> Result<Tensor> {
        let bias = ctx.params.optional_weight(bias)?;
        let groups = self.groups.as_ref();
        match residual {
            Some(residual) => Ok(self.weight.forward_gemm(x, matrix, groups)?.plus(bias.as_ref(), &residual.value)?),
            None => self.weight.forward(ctx, x, matrix, bias.as_ref(), groups, self.dtype),
        }
    }

    /// Accumulates the weight gradient, and starts writing the input gradient in the input's `layout`.
    pub fn backward(
        self,
        backward: &mut Backward,
        dy: Operands,
        matrix: &mut SharedMatrix,
        layout: &TokenLayout,
    ) -> Result<PendingRows> {
        let Self { weight, dtype, .. } = self;
        let ctx = backward.ctx;
        let groups = self.groups.clone();
        let mut input_grad = || {
            let dx = Tensor::empty(ctx.device, dtype, dy.height(), weight.input_width())?;
            weight.input_grad(&dy, &matrix.get(ctx)?, groups.as_ref(), &dx)?;
            layout.write(dx)
        };
        if layout.is_sharded() {
            // The reduce-scatter overlaps the weight-gradient GEMM.
            let dx = input_grad()?;
            return self.weight_grad(backward, &dy).map(|()| dx);
        }
        // With nothing to overlap, this order lets the input gradient reuse the saved input's memory.
        self.weight_grad(backward, &dy)?;
        input_grad()
    }

    /// Accumulates the weight gradient alone, for a caller that computes the input gradient with an epilogue.
    pub fn weight_grad(self, backward: &mut Backward, dy: &Operands) -> Result<()> {
        let Self { weight, input: Some(x), groups, .. } = self else { return Ok(()) };
        let weight_grad = weight.postponed_weight_grad(backward.ctx)?;
        let dy = weight.for_weight_grad(dy.clone());
        let x = if backward.postpones_weight_gradients() { x.kept(backward.ctx, weight)? } else { x };
        let spare_sms = backward.ctx.device.spare_sms();
        backward.for_weights(move |ctx| {
            let _spare = ctx.device.leave_sms(spare_sms);
            weight_grad(ctx, &dy, &x.take(ctx)?, groups.as_ref())
        })
    }
}

impl SavedInput {
    /// The input itself in place of a recomputation, for a postponed weight gradient. What that is computed from is
    /// larger, and nothing else needs it by then.
    fn kept(self, ctx: Ctx, weight: Weight) -> Result<Self> {
        match self {
            Self::Operands(x) => {
                let x = weight.for_weight_grad(x.take(ctx)?.written_if_free()?);
                Ok(Self::Operands(Box::new(Saved::keep(x))))
            }
            Self::Sharded(chunks, chunk) => chunks.keep_input(ctx).map(|()| Self::Sharded(chunks, chunk)),
        }
    }

    fn take(self, ctx: Ctx) -> Result<Operands> {
        match self {
            Self::Operands(x) => x.take(ctx),
            Self::Sharded(chunks, chunk) => chunks.take(ctx, chunk),
        }
    }
}
