//! The matmul of a linear layer: what its forward saves, and how its backward overlaps GEMMs with communication.

use primus_rt_kernels::ops::Source;
use primus_rt_kernels::{DType, Tensor};

use super::linear_input::LinearInput;
use super::weight::{Operands, Weight};
use crate::autograd::{Backward, Ctx, GradWriter, Saved, Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::SequenceParallel;
use crate::zero::WeightUse;

/// The state that one matmul's forward leaves for its backward.
pub(super) struct Matmul {
    weight: Weight,
    /// The input, which only the weight gradient needs. `None` if the weight is frozen.
    input: Option<SavedInput>,
    sharding: SequenceParallel,
    dtype: DType,
}

/// The form in which a matmul's input is saved.
enum SavedInput {
    /// The transposed FP8 copy, or the source from which to quantize it.
    Quantized(Box<Saved<Operands>>),
    /// This rank's tokens, unquantized. Under sequence parallelism the backward all-gathers them again.
    Rows(Saved),
}

/// Waits for the all-gather of a saved input, and returns the input as a GEMM operand.
type WaitForInput = Box<dyn FnOnce(Ctx) -> Result<Operands>>;

impl Tape<'_> {
    /// All-gathers `x` over `sharding` and multiplies it by `weight`. The caller records the backward.
    pub(super) fn matmul(
        &self,
        x: LinearInput,
        weight: Weight,
        sharding: SequenceParallel,
    ) -> Result<(Tensor, Matmul, GradWriter)> {
        let ctx = self.ctx;
        let x = match x {
            LinearInput::Deferred(norm) if weight.fuses_norm(&sharding) => {
                let (y, matmul) = self.matmul_of_source(norm.source, weight, norm.dtype)?;
                return Ok((y, matmul, norm.gradient));
            }
            other => other.into_var(ctx)?,
        };
        let dtype = x.value.dtype();
        let all = weight.input(ctx, sharding.all_gather(&x.value)?.wait()?, self.is_recording())?;
        if weight.is_trained(self) && all.is_compact() && !sharding.is_sharded() && !x.is_recomputable() {
            let (y, matmul) = Matmul::saving_quantized(self, all.written()?, weight, dtype)?;
            return Ok((y, matmul, x.gradient));
        }
        let y = weight.forward(ctx, &all, &weight.matrix(ctx, WeightUse::Forward)?, dtype)?;
        let (matmul, dx) = Matmul::saving_rows(self, x, weight, sharding);
        Ok((y, matmul, dx))
    }

    /// Multiplies an input that the quantize kernel computes from `x`, such as a norm or SwiGLU.
    ///
    /// The backward quantizes it again under selective recompute, and where FP8 is simulated.
    pub(super) fn matmul_of_source(&self, x: Source, weight: Weight, dtype: DType) -> Result<(Tensor, Matmul)> {
        let x = weight.quantize_input(self.ctx, x, self.is_recording())?;
        let keeps_copy = weight.is_trained(self) && self.recompute() == Some(Recompute::None);
        Matmul::saving_quantized(self, if keeps_copy { x.written_if_free()? } else { x }, weight, dtype)
    }
}

impl Matmul {
    /// The state of a matmul whose forward has already run on the all-gathered `x`. It saves only this rank's tokens.
    pub fn saving_rows(t: &Tape, x: Var, weight: Weight, sharding: SequenceParallel) -> (Self, GradWriter) {
        let dtype = x.value.dtype();
        let (x, dx) = x.save();
        let input = weight.is_trained(t).then_some(SavedInput::Rows(x));
        (Self { weight, input, sharding, dtype }, dx)
    }

    /// Runs the forward on an input that is not sharded, and saves that input in FP8.
    fn saving_quantized(t: &Tape, x: Operands, weight: Weight, dtype: DType) -> Result<(Tensor, Self)> {
        let y = weight.forward(t.ctx, &x, &weight.matrix(t.ctx, WeightUse::Forward)?, dtype)?;
        let input = weight.is_trained(t).then(|| SavedInput::Quantized(Box::new(Saved::keep(x.for_weight_grad()))));
        Ok((y, Self { weight, input, sharding: SequenceParallel::NONE, dtype }))
    }

    /// Accumulates the weight gradient, and returns the input gradient for this rank's tokens.
    pub fn backward(self, backward: &mut Backward, dy: Operands) -> Result<Tensor> {
        let Self { weight, dtype, .. } = self;
        let ctx = backward.ctx;
        self.backward_with(backward, dy, |dy| {
            let dx = Tensor::empty(ctx.device, dtype, dy.height(), weight.input_width())?;
            weight.input_grad(dy, &weight.matrix(ctx, WeightUse::Backward)?, &dx).map(|()| dx)
        })
    }

    /// As [`Self::backward`], with the caller's own `input_grad` GEMM, which may have an epilogue.
    pub fn backward_with(
        self,
        backward: &mut Backward,
        dy: Operands,
        input_grad: impl FnOnce(&Operands) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Self { weight, input, sharding, .. } = self;
        let Some(input) = input else { return sharding.reduce_scatter(input_grad(&dy)?)?.wait() };

        // The input's all-gather overlaps the input-gradient GEMM, and the reduce-scatter overlaps the weight-gradient
        // GEMM. If that GEMM is postponed, so is the all-gather.
        let wait_for_input: WaitForInput = if backward.postpones_weight_gradients() {
            let sharding = sharding.clone();
            Box::new(move |ctx| input.start_all_gather(ctx, weight, &sharding)?(ctx))
        } else {
            input.start_all_gather(backward.ctx, weight, &sharding)?
        };
        let weight_grad = |dy: Operands| move |ctx: Ctx| weight.weight_grad(ctx, &dy, &wait_for_input(ctx)?);
        if !sharding.is_sharded() {
            // With nothing to overlap, this order lets the input gradient reuse the saved input's memory.
            backward.for_weights(weight_grad(dy.clone().for_weight_grad()))?;
            return input_grad(&dy);
        }
        let dx = sharding.reduce_scatter(input_grad(&dy)?)?;
        backward.for_weights(weight_grad(dy.for_weight_grad()))?;
        dx.wait()
    }
}

impl SavedInput {
    fn start_all_gather(self, ctx: Ctx, weight: Weight, sharding: &SequenceParallel) -> Result<WaitForInput> {
        Ok(match self {
            Self::Quantized(x) => Box::new(move |ctx| x.take(ctx)),
            Self::Rows(x) => {
                let rows = sharding.all_gather(&x.take(ctx)?)?;
                // The forward has recorded this input's amax already.
                Box::new(move |ctx| weight.input(ctx, rows.wait()?, false))
            }
        })
    }
}
