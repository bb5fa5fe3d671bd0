//! The matmul of a linear layer: what its forward saves, and how its backward overlaps GEMMs with communication.

use primus_rt_kernels::ops::Groups;
use primus_rt_kernels::{DType, Tensor};

use super::linear_input::LinearInput;
use super::operands::Operands;
use super::weight::Weight;
use crate::autograd::{Backward, Ctx, GradWriter, Saved, Tape};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::SequenceParallel;
use crate::params::ParamId;
use crate::zero::WeightUse;

/// One use of a weight, with the state that its backward needs.
pub(super) struct Matmul {
    weight: Weight,
    /// The input, which only the weight gradient needs. `None` if the weight is frozen.
    input: Option<SavedInput>,
    sharding: SequenceParallel,
    /// Each expert's rows, if the weight stacks experts.
    groups: Option<Groups>,
    dtype: DType,
}

/// The form in which a matmul's input is saved.
enum SavedInput {
    /// As the weight-gradient GEMM reads it: an FP8 copy, the source from which to quantize one, or the tensor.
    Operands(Box<Saved<Operands>>),
    /// This rank's tokens, unquantized. Under sequence parallelism the backward all-gathers them again.
    Rows(Saved),
}

/// Waits for the all-gather of a saved input, and returns the input as a GEMM operand.
type WaitForInput = Box<dyn FnOnce(Ctx) -> Result<Operands>>;

impl Tape<'_> {
    /// All-gathers `x` over `sharding` as an operand for `weight`, and saves it. The caller runs the forward GEMM and
    /// records the backward.
    pub(super) fn matmul_input(
        &self,
        x: LinearInput,
        weight: Weight,
        sharding: SequenceParallel,
        groups: Option<&Groups>,
    ) -> Result<(Operands, Matmul, GradWriter)> {
        let ctx = self.ctx;
        let is_trained = weight.is_trained(self);
        let saving_operands = |x: Operands, dtype, dx| {
            let matmul =
                Matmul::saving_operands(self, Saved::keep(weight.for_weight_grad(x.clone())), weight, groups, dtype);
            (x, matmul, dx)
        };
        let x = match x {
            // The backward quantizes the op's output again under selective recompute, and where FP8 is simulated.
            LinearInput::Deferred(op) if weight.fuses_input(&sharding) => {
                let x = weight.input_of(ctx, op.source, self.is_recording())?;
                let x = if is_trained && self.recompute() == Some(Recompute::None) { x.written_if_free()? } else { x };
                return Ok(saving_operands(x, op.dtype, op.gradient));
            }
            other => other.into_var(ctx)?,
        };
        let dtype = x.value.dtype();
        let all = weight.input(ctx, sharding.all_gather(&x.value)?.wait()?, self.is_recording())?;
        if is_trained && all.is_compact() && !sharding.is_sharded() && !x.is_recomputable() {
            return Ok(saving_operands(all.written()?, dtype, x.gradient));
        }
        let (x, dx) = x.save();
        let input = is_trained.then_some(SavedInput::Rows(x));
        Ok((all, Matmul { weight, input, sharding, groups: groups.cloned(), dtype }, dx))
    }
}

impl Matmul {
    /// The matmul of an input that is not sharded, and that is saved as `x`.
    pub fn saving_operands(
        t: &Tape,
        x: Saved<Operands>,
        weight: Weight,
        groups: Option<&Groups>,
        dtype: DType,
    ) -> Self {
        let input = weight.is_trained(t).then(|| SavedInput::Operands(Box::new(x)));
        Self { weight, input, sharding: SequenceParallel::NONE, groups: groups.cloned(), dtype }
    }

    /// Returns `x weightᵀ + bias`.
    pub fn forward(&self, ctx: Ctx, x: &Operands, bias: Option<ParamId>) -> Result<Tensor> {
        self.weight.forward(ctx, x, ctx.params.optional_weight(bias)?.as_ref(), self.groups.as_ref(), self.dtype)
    }

    /// Accumulates the weight gradient, and returns the input gradient for this rank's tokens.
    pub fn backward(self, backward: &mut Backward, dy: Operands) -> Result<Tensor> {
        let Self { weight, dtype, .. } = self;
        let ctx = backward.ctx;
        let sharding = self.sharding.clone();
        let groups = self.groups.clone();
        let input_grad = |dy: &Operands| {
            let dx = Tensor::empty(ctx.device, dtype, dy.height(), weight.input_width())?;
            weight.input_grad(dy, &weight.matrix(ctx, WeightUse::Backward)?, groups.as_ref(), &dx).map(|()| dx)
        };
        if !sharding.is_sharded() {
            // With nothing to overlap, this order lets the input gradient reuse the saved input's memory.
            self.weight_grad(backward, &dy)?;
            return input_grad(&dy);
        }
        // The input's all-gather overlaps the input-gradient GEMM, and the reduce-scatter overlaps the weight-gradient
        // GEMM.
        let weight_grad = self.start_weight_grad(backward)?;
        let dx = sharding.reduce_scatter(input_grad(&dy)?)?;
        weight_grad.map(|finish| finish(backward, dy)).transpose()?;
        dx.wait()
    }

    /// Accumulates the weight gradient alone, for a caller that computes the input gradient with an epilogue.
    pub fn weight_grad(self, backward: &mut Backward, dy: &Operands) -> Result<()> {
        self.start_weight_grad(backward)?.map_or(Ok(()), |finish| finish(backward, dy.clone()))
    }

    /// Starts the saved input's all-gather, unless the weight-gradient GEMM is postponed, and returns the rest of that
    /// GEMM's work. A frozen weight has none.
    fn start_weight_grad(
        self,
        backward: &Backward,
    ) -> Result<Option<impl FnOnce(&mut Backward, Operands) -> Result<()> + use<>>> {
        let Self { weight, input: Some(input), sharding, groups, .. } = self else { return Ok(None) };
        let wait_for_input: WaitForInput = if backward.postpones_weight_gradients() {
            Box::new(move |ctx| input.start_all_gather(ctx, weight, &sharding)?(ctx))
        } else {
            input.start_all_gather(backward.ctx, weight, &sharding)?
        };
        let weight_grad = weight.postponed_weight_grad(backward.ctx)?;
        Ok(Some(move |backward: &mut Backward, dy: Operands| {
            let dy = weight.for_weight_grad(dy);
            backward.for_weights(move |ctx| weight_grad(ctx, &dy, &wait_for_input(ctx)?, groups.as_ref()))
        }))
    }
}

impl SavedInput {
    fn start_all_gather(self, ctx: Ctx, weight: Weight, sharding: &SequenceParallel) -> Result<WaitForInput> {
        Ok(match self {
            Self::Operands(x) => Box::new(move |ctx| x.take(ctx)),
            Self::Rows(x) => {
                let rows = sharding.all_gather(&x.take(ctx)?)?;
                // The forward has recorded this input's amax already.
                Box::new(move |ctx| weight.input(ctx, rows.wait()?, false))
            }
        })
    }
}
