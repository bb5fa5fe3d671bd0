//! Ops that take each token alone.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Activate, Activation};

use super::rows::RowCut;
use super::var::{Outbox, Saved};
use super::weight::{Operands, Weight};
use super::{Tape, Var};
use crate::error::Result;
use crate::params::{Axis, Declare, ParamId, Parts, Reading, Shards};

/// `y = x weightᵀ + bias`.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    weight: Weight,
    bias: Option<ParamId>,
}

impl Linear {
    /// One product for all of `outputs`, whose results lie side by side.
    pub fn new(declare: &mut Declare, outputs: Parts, input: Axis, bias: bool) -> Self {
        Self::with_gates(declare, outputs, 0, input, bias)
    }

    /// The last `gates` of the outputs steer a recurrence, which magnifies their errors. They are never quantised.
    pub fn with_gates(declare: &mut Declare, outputs: Parts, gates: usize, input: Axis, bias: bool) -> Self {
        Self { weight: Weight::new(declare, outputs, gates, input), bias: bias.then(|| declare.bias(outputs)) }
    }
}

/// What a product keeps of its input, for the weight's gradient.
enum KeptInput {
    /// The transposed bytes alone.
    Quantised(Box<Operands>),
    /// This rank's rows, or the way to make them again.
    Rows(Saved, RowCut),
}

/// An input that may still be on its way.
type Arriving = Box<dyn FnOnce(&Shards) -> Result<Operands>>;

impl KeptInput {
    fn fetch(&self, shards: &Shards, weight: Weight) -> Result<Arriving> {
        Ok(match self {
            Self::Quantised(x) => {
                let x = x.clone();
                Box::new(move |_| Ok(*x))
            }
            Self::Rows(saved, cut) => {
                let rows = cut.gather(&saved(shards)?)?;
                // The forward has noted its magnitude already.
                Box::new(move |shards| weight.input(shards, rows.wait()?, false))
            }
        })
    }
}

impl Tape<'_> {
    /// A sublayer's way in: from this rank's tokens of the stream, to its channels of all the tensor-parallel tokens.
    pub fn column_linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let y = self.product(x, weight, self.sequence_cut())?;
        self.add_bias(y, bias)
    }

    /// A product inside a sublayer, which needs no other rank.
    pub fn linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let y = self.product(x, weight, RowCut::NONE)?;
        self.add_bias(y, bias)
    }

    /// A sublayer's way out: from this rank's channels of all those tokens, back to its tokens of the stream.
    pub fn row_linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let partial = self.product(x, weight, RowCut::NONE)?;
        let y = self.sum_and_scatter(partial)?;
        self.add_bias(y, bias)
    }

    /// `activation(z)`, times `factor` if there is one.
    pub fn activate(&mut self, activation: Activation, z: Var, factor: Option<Var>) -> Result<Var> {
        let (factor, dfactor) = factor.map(|factor| (factor.value, factor.gradient)).unzip();
        let inputs = (z.value.clone(), factor.clone());
        let forward = move |_: &Shards| Ok(Activate { activation, z: &inputs.0, factor: inputs.1.as_ref() }.forward()?);
        let y = self.record(forward(self.shards)?, move |_, dy| {
            let (dz, dfactor) = (z.gradient.open()?, dfactor.map(Outbox::open).transpose()?);
            Ok(Activate { activation, z: &z.value, factor: factor.as_ref() }.backward(&dy, &dz, dfactor.as_ref())?)
        });
        Ok(self.remakeable(y, forward))
    }

    /// This rank's tokens of the sum of all tensor-parallel ranks' `partial`.
    pub(super) fn sum_and_scatter(&mut self, partial: Var) -> Result<Var> {
        let cut = self.sequence_cut();
        let y = cut.scatter(partial.value)?.wait()?;
        Ok(self.record(y, move |_, dy| partial.gradient.send(cut.gather(&dy)?.wait()?)))
    }

    /// Multiplies all the rows of which `x` is a `cut`. It keeps only its own, and gathers again in the backward.
    fn product(&mut self, x: Var, weight: Weight, cut: RowCut) -> Result<Var> {
        let (shards, training, [own_rows, width]) = (self.shards, self.recompute.is_some(), x.value.shape());
        let all = weight.input(shards, cut.gather(&x.value)?.wait()?, training)?;
        let keeps_bytes = training && all.is_compact() && all.height() == own_rows && x.remake.is_none();
        let all = if keeps_bytes { all.written()? } else { all };
        let y = weight.forward(shards, &all, &weight.matrix(shards, Reading::Forward)?, x.value.dtype())?;
        let (bytes, (saved, gradient)) = (keeps_bytes.then_some(all), x.save());
        let kept = match bytes {
            Some(bytes) => KeptInput::Quantised(Box::new(bytes.for_weight_grad())),
            None => KeptInput::Rows(saved, cut.clone()),
        };
        Ok(self.record(y, move |backward, dy| {
            let shards = backward.shards;
            // Each collective hides behind one of the two products, unless the second is put off.
            let early = backward.put_off.is_none().then(|| kept.fetch(shards, weight)).transpose()?;
            let dx = Tensor::empty(dy.device(), dy.dtype(), dy.height(), width)?;
            let dy = weight.output_gradient(shards, dy)?;
            weight.input_grad(&dy, &weight.matrix(shards, Reading::Backward)?, &dx)?;
            let (dx, dy) = (cut.scatter(dx)?, dy.for_weight_grad());
            backward.for_weights(move |shards| {
                let x = early.map_or_else(|| kept.fetch(shards, weight), Ok)?(shards)?;
                weight.weight_grad(shards, &dy, &x)
            })?;
            gradient.send(dx.wait()?)
        }))
    }

    /// In place: no op saves a product's result for its own backward.
    fn add_bias(&mut self, y: Var, bias: Option<ParamId>) -> Result<Var> {
        let Some(bias) = bias else { return Ok(y) };
        ops::add_bias(&self.shards.weight(bias)?, &y.value)?;
        Ok(self.record(y.value, move |backward, dy| {
            ops::add_column_sums(&dy, &backward.shards.gradient(bias)?)?;
            y.gradient.send(dy)
        }))
    }
}
