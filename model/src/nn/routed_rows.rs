//! What an MLP needs to know if it is the experts of an MoE layer, whose rows are copies of tokens.

use primus_rt_kernels::ops::{self, Groups, Permutation};
use primus_rt_kernels::quantize::Source;
use primus_rt_kernels::{DType, Tensor};

use crate::autograd::{GradWriter, Var};
use crate::error::Result;

#[cfg(test)]
thread_local! {
    /// This crate's tests check in f32 the order that GPUs run, except on a thread that sets this.
    pub(crate) static F32_WEIGHS_OUTPUTS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// The rows of an MoE layer's experts, and how they add up to tokens again.
///
/// A row's router weight multiplies its activation, in front of `down`. The output is then a plain sum of rows, whose
/// backward needs no saved value, and the weights' gradient is a sum over the experts' inner width.
///
/// In f32, which only the CPU runs, the weight multiplies the output of `down` instead. That keeps the bits of earlier
/// releases, so their runs can be repeated: a few steps can magnify another rounding ten thousand times.
pub(super) struct RoutedRows {
    order: Permutation,
    /// The router's weight of each row.
    weights: Tensor,
    dweights: Option<GradWriter>,
    addend: Option<Tensor>,
    daddend: Option<GradWriter>,
    weighs_outputs: bool,
    /// The experts' outputs, if those are weighed.
    outputs: Option<Tensor>,
}

impl RoutedRows {
    /// `weights` are those of the tokens' choices. The `addend` is added to the tokens' sums, which are of `dtype`.
    pub fn new(order: Permutation, weights: Var, addend: Option<Var>, dtype: DType) -> Result<Self> {
        let (addend, daddend) = addend.map(|addend| (addend.value, addend.gradient)).unzip();
        let dweights = Some(weights.gradient);
        let weights = order.permute_weights(&weights.value)?;
        let weighs_outputs = dtype == DType::F32;
        #[cfg(test)]
        let weighs_outputs = weighs_outputs && F32_WEIGHS_OUTPUTS.get();
        Ok(Self { order, weights, dweights, addend, daddend, weighs_outputs, outputs: None })
    }

    pub fn groups(&self) -> &Groups {
        self.order.groups()
    }

    /// The weight of each row's activation. Without those, the backward needs the experts' outputs.
    pub fn activation_weights(&self) -> Option<Tensor> {
        (!self.weighs_outputs).then(|| self.weights.clone())
    }

    /// Returns each token's sum of the experts' output `rows`. Without those, the result is left unwritten.
    pub fn sum(&mut self, rows: Option<&Tensor>, dtype: DType, width: usize) -> Result<Tensor> {
        let addend = self.addend.take();
        let y = Tensor::empty(self.weights.device(), dtype, self.order.token_count(), width)?;
        self.outputs = rows.filter(|_| self.weighs_outputs).cloned();
        let weighed = self.outputs.as_ref().map(|rows| ops::scale_rows(rows, &self.weights)).transpose()?;
        weighed.as_ref().or(rows).map(|rows| self.order.unpermute(rows, addend.as_ref(), &y)).transpose()?;
        Ok(y)
    }

    /// The backward of [`Self::sum`]. The rows' gradient is a copy of their tokens' `dy`, which is not made yet.
    pub fn sum_backward(&mut self, dy: Tensor) -> Result<Source> {
        self.daddend.take().map(|daddend| daddend.send(dy.clone())).transpose()?;
        let Some(outputs) = self.outputs.take() else { return Ok(Source::permuted(self.order.clone(), dy)) };
        let doutputs = outputs.empty_like()?;
        let dweights = self.weights.empty_like()?;
        ops::scale_rows_backward(&outputs, &self.weights, &self.order.permute(&dy)?, &doutputs, &dweights)?;
        self.weights_backward(&dweights).map(|()| doutputs.into())
    }

    /// Sets the gradient of the choices' weights, from that of the rows' weights.
    pub fn weights_backward(&mut self, of_rows: &Tensor) -> Result<()> {
        self.dweights.take().map_or(Ok(()), |dweights| Ok(self.order.unpermute_weights(of_rows, &dweights.open()?)?))
    }
}
