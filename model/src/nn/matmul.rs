//! One product with a weight: what it keeps, and its backward.

use primus_rt_kernels::ops::Source;
use primus_rt_kernels::{DType, Tensor};

use super::weight::{Operands, Weight};
use crate::autograd::{Backward, Tape, Var};
use crate::autograd::{GradWriter, Saved};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::SequenceParallel;
use crate::zero::{ShardedParams, WeightUse};

/// A product whose forward has run.
pub(crate) struct Matmul {
    weight: Weight,
    kept: KeptInput,
    cut: SequenceParallel,
    dtype: DType,
}

/// What the weight's gradient needs of the input.
enum KeptInput {
    /// Its transposed bytes, or the way to make them.
    Quantized(Box<Operands>),
    /// This rank's rows, or the way to make them again.
    Rows(Saved),
}

/// An input that may still be on its way.
type Arriving = Box<dyn FnOnce(&ShardedParams) -> Result<Operands>>;

impl Tape<'_> {
    /// Multiplies all the rows of which `x` is a `cut`. It keeps only its own, and gathers again in the backward.
    pub(crate) fn multiply(
        &self,
        x: Var,
        weight: Weight,
        cut: SequenceParallel,
    ) -> Result<(Tensor, Matmul, GradWriter)> {
        let (shards, training, dtype) = (self.shards, self.recompute.is_some(), x.value.dtype());
        if let Some(source) = x.deferred {
            return self.multiply_produced(source, weight, dtype).map(|(y, product)| (y, product, x.gradient));
        }
        let all = weight.input(shards, cut.gather(&x.value)?.wait()?, training)?;
        if training && all.is_compact() && all.height() == x.value.height() && x.remake.is_none() {
            return Matmul::of(shards, all.written()?, weight, dtype).map(|(y, product)| (y, product, x.gradient));
        }
        let y = weight.forward(shards, &all, &weight.matrix(shards, WeightUse::Forward)?, dtype)?;
        let (product, gradient) = Matmul::keeping_rows(x, weight, cut);
        Ok((y, product, gradient))
    }

    /// Multiplies what the quantizer computes. Under selective recompute, and on the exact path, it does so again in the backward.
    pub(crate) fn multiply_produced(&self, x: Source, weight: Weight, dtype: DType) -> Result<(Tensor, Matmul)> {
        let x = weight.produced_input(self.shards, x, self.recompute.is_some())?;
        let x = if self.recompute == Some(Recompute::None) { x.written_if_free()? } else { x };
        Matmul::of(self.shards, x, weight, dtype)
    }
}

impl Matmul {
    /// One whose forward has multiplied all the rows of which `x` is a `cut`.
    pub fn keeping_rows(x: Var, weight: Weight, cut: SequenceParallel) -> (Self, GradWriter) {
        let (dtype, (saved, gradient)) = (x.value.dtype(), x.save());
        (Self { weight, kept: KeptInput::Rows(saved), cut, dtype }, gradient)
    }

    /// Multiplies an input that is not cut, and keeps it as it is quantized.
    fn of(shards: &ShardedParams, x: Operands, weight: Weight, dtype: DType) -> Result<(Tensor, Self)> {
        let y = weight.forward(shards, &x, &weight.matrix(shards, WeightUse::Forward)?, dtype)?;
        Ok((
            y,
            Self {
                weight,
                kept: KeptInput::Quantized(Box::new(x.for_weight_grad())),
                cut: SequenceParallel::NONE,
                dtype,
            },
        ))
    }

    /// Returns this rank's rows of the input's gradient.
    pub fn backward(self, backward: &mut Backward, dy: Operands) -> Result<Tensor> {
        let (shards, weight, dtype) = (backward.shards, self.weight, self.dtype);
        self.backward_by(backward, dy, |dy| {
            let dx = Tensor::empty(shards.device(), dtype, dy.height(), weight.inputs())?;
            weight.input_grad(dy, &weight.matrix(shards, WeightUse::Backward)?, &dx).map(|()| dx)
        })
    }

    /// The same, where `input_grad` makes that gradient for all rows, or one further back.
    pub fn backward_by(
        self,
        backward: &mut Backward,
        dy: Operands,
        input_grad: impl FnOnce(&Operands) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (shards, weight) = (backward.shards, self.weight);
        // Each collective hides behind one of the two products, unless the second is put off.
        let early = backward.put_off.is_none().then(|| self.fetch(shards)).transpose()?;
        let cut = self.cut.clone();
        let weight_grad = move |dy: Operands| {
            move |shards: &ShardedParams| {
                let x = early.map_or_else(|| self.fetch(shards), Ok)?(shards)?;
                weight.weight_grad(shards, &dy, &x)
            }
        };
        if cut.is_whole() {
            // With no collective, this order lets the input's gradient take the input's place.
            backward.for_weights(weight_grad(dy.clone().for_weight_grad()))?;
            return input_grad(&dy);
        }
        let dx = cut.scatter(input_grad(&dy)?)?;
        backward.for_weights(weight_grad(dy.for_weight_grad()))?;
        dx.wait()
    }

    fn fetch(&self, shards: &ShardedParams) -> Result<Arriving> {
        Ok(match &self.kept {
            KeptInput::Quantized(x) => {
                let x = x.clone();
                Box::new(move |_| Ok(*x))
            }
            KeptInput::Rows(saved) => {
                let (rows, weight) = (self.cut.gather(&saved(shards)?)?, self.weight);
                // The forward has noted its magnitude already.
                Box::new(move |shards| weight.input(shards, rows.wait()?, false))
            }
        })
    }
}
