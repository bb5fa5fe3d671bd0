//! Ops that take each token alone.

use primus_rt_collectives::Axis::Tp;
use primus_rt_kernels::ops::{self, Activate, Activation, Source};

use super::matmul::Matmul;
use super::weight::Weight;
use crate::autograd::GradWriter;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::parallel::SequenceParallel;
use crate::params::{Declare, Dim, ParamId, Parts};
use crate::zero::ShardedParams;

/// `y = x weightᵀ + bias`.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    weight: Weight,
    bias: Option<ParamId>,
}

impl Linear {
    /// One product for all of `outputs`, whose results lie side by side.
    pub fn new(declare: &mut Declare, outputs: Parts, input: Dim, bias: bool) -> Self {
        Self::with_gates(declare, outputs, 0, input, bias)
    }

    /// The last `gates` of the outputs steer a recurrence or gate its output, which magnifies their errors. They are never quantized.
    pub fn with_gates(declare: &mut Declare, outputs: Parts, gates: usize, input: Dim, bias: bool) -> Self {
        Self { weight: Weight::new(declare, outputs, gates, input), bias: bias.then(|| declare.bias(outputs)) }
    }

    /// Gives a bias to the `last` of its outputs alone.
    pub fn with_bias(self, declare: &mut Declare, last: Parts) -> Self {
        Self { bias: Some(declare.bias(last)), ..self }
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
        let y = self.product(x, weight, SequenceParallel::NONE)?;
        self.add_bias(y, bias)
    }

    /// A sublayer's way out: from this rank's channels of all those tokens, back to its tokens of the stream.
    pub fn row_linear(&mut self, x: Var, Linear { weight, bias }: Linear) -> Result<Var> {
        let partial = self.product(x, weight, SequenceParallel::NONE)?;
        let y = self.sum_and_scatter(partial)?;
        self.add_bias(y, bias)
    }

    /// A whole sublayer: `down(silu(gate) ∘ up)`, where `input` makes `gate | up`.
    pub fn swiglu(&mut self, x: Var, input: Linear, down: Linear) -> Result<Var> {
        if input.bias.is_none() && input.weight.takes_produced() && down.weight.takes_produced() {
            let y = self.quantized_swiglu(x, input.weight, down.weight)?;
            return self.add_bias(y, down.bias);
        }
        if let (None, Some(first), Some(second)) = (input.bias, input.weight.all_plain(), down.weight.all_plain()) {
            let y = self.plain_swiglu(x, (input.weight, first), (down.weight, second))?;
            return self.add_bias(y, down.bias);
        }
        let [gate, up] = self.column_linear(x, input)?.split([down.weight.inputs(); 2])?;
        let inner = self.activate(Activation::Silu, gate, Some(up))?;
        self.row_linear(inner, down)
    }

    /// `activation(z)`, times `factor` if there is one.
    pub fn activate(&mut self, activation: Activation, z: Var, factor: Option<Var>) -> Result<Var> {
        let (factor, dfactor) = factor.map(|factor| (factor.value, factor.gradient)).unzip();
        let inputs = (z.value.clone(), factor.clone());
        let forward =
            move |_: &ShardedParams| Ok(Activate { activation, z: &inputs.0, factor: inputs.1.as_ref() }.forward()?);
        let y = self.record(forward(self.shards)?, move |_, dy| {
            let (dz, dfactor) = (z.gradient.open()?, dfactor.map(GradWriter::open).transpose()?);
            Ok(Activate { activation, z: &z.value, factor: factor.as_ref() }.backward(&dy, &dz, dfactor.as_ref())?)
        });
        Ok(self.recomputable(y, forward))
    }

    /// This rank's tokens of the sum of all tensor-parallel ranks' `partial`.
    pub(crate) fn sum_and_scatter(&mut self, partial: Var) -> Result<Var> {
        let cut = self.sequence_cut();
        let y = cut.scatter(partial.value)?.wait()?;
        Ok(self.record(y, move |_, dy| partial.gradient.send(cut.gather(&dy)?.wait()?)))
    }

    /// Whether [`Self::column_linear`] would do nothing with its input but quantize it.
    pub(crate) fn quantizes_at_once(&self, linear: Linear) -> bool {
        linear.weight.takes_produced() && self.shards.group(Tp).size() == 1
    }

    fn product(&mut self, x: Var, weight: Weight, cut: SequenceParallel) -> Result<Var> {
        let (y, product, dx) = self.multiply(x, weight, cut)?;
        Ok(self.record(y, move |backward, dy| {
            let dy = weight.output_gradient(backward.shards, dy)?;
            dx.send(product.backward(backward, dy)?)
        }))
    }

    /// SwiGLU's result and its input's gradient are quantized as they are computed, and never stored in bf16.
    fn quantized_swiglu(&mut self, x: Var, input: Weight, down: Weight) -> Result<Var> {
        let (z, first, dx) = self.multiply(x, input, self.sequence_cut())?;
        let (y, second) = self.multiply_produced(Source::swiglu(z.clone()), down, z.dtype())?;
        let partial = self.record(y, move |backward, dy| {
            let dy = down.output_gradient(backward.shards, dy)?;
            let dz = Source::swiglu_grad(z, second.backward(backward, dy)?);
            let dz = input.produced_gradient(backward.shards, dz)?;
            dx.send(first.backward(backward, dz)?)
        });
        self.sum_and_scatter(partial)
    }

    /// SwiGLU and its gradient are computed with the products that make their inputs. Each weight comes with its matrix.
    fn plain_swiglu(
        &mut self,
        x: Var,
        (input, input_matrix): (Weight, ParamId),
        (down, down_matrix): (Weight, ParamId),
    ) -> Result<Var> {
        let cut = self.sequence_cut();
        let [z, inner] = ops::linear_swiglu(&cut.gather(&x.value)?.wait()?, &self.shards.weight(input_matrix)?)?;
        let ((first, dx), kept) = (Matmul::keeping_rows(x, input, cut), z.clone());
        let inner = self.recomputable(Var::new(inner).0, move |_| Ok(ops::swiglu(&kept)?));
        let (y, second, _) = self.multiply(inner, down, SequenceParallel::NONE)?;
        let partial = self.record(y, move |backward, dy| {
            let shards = backward.shards;
            let dz = second.backward_by(backward, down.output_gradient(shards, dy.clone())?, move |_| {
                Ok(ops::swiglu_input_grad(&dy, &shards.weight(down_matrix)?, &z)?)
            })?;
            dx.send(first.backward(backward, input.output_gradient(shards, dz)?)?)
        });
        self.sum_and_scatter(partial)
    }

    /// In place: no op saves a product's result for its own backward.
    fn add_bias(&mut self, y: Var, bias: Option<ParamId>) -> Result<Var> {
        let Some(bias) = bias else { return Ok(y) };
        let columns = y.value.width() - bias.shape()[1]..y.value.width();
        ops::add_bias(&self.shards.weight(bias)?, &y.value.columns(columns.clone())?)?;
        Ok(self.record(y.value, move |backward, dy| {
            ops::add_column_sums(&dy.columns(columns)?, &backward.shards.gradient(bias)?)?;
            y.gradient.send(dy)
        }))
    }
}
