//! What an MLP needs to know if it is the experts of an MoE layer, whose rows are copies of tokens.

use primus_rt_kernels::ops::{Groups, Permutation};
use primus_rt_kernels::quantize::Source;
use primus_rt_kernels::{DType, Tensor};

use crate::autograd::{GradWriter, Var};
use crate::error::Result;

/// The rows of an MoE layer's experts, and how they add up to tokens again.
///
/// A row's router weight multiplies its activation, in front of `down`. The output is then a plain sum of rows, whose
/// backward needs no saved value, and the weights' gradient is a sum over the experts' inner width.
pub(super) struct RoutedRows {
    order: Permutation,
    /// The router's weight of each row.
    pub weights: Tensor,
    dweights: GradWriter,
    addend: Option<Tensor>,
    daddend: Option<GradWriter>,
}

impl RoutedRows {
    /// `weights` are those of the tokens' choices. The `addend` is added to the tokens' sums.
    pub fn new(order: Permutation, weights: Var, addend: Option<Var>) -> Result<Self> {
        let (addend, daddend) = addend.map(|addend| (addend.value, addend.gradient)).unzip();
        let of_rows = order.permute_weights(&weights.value)?;
        Ok(Self { order, weights: of_rows, dweights: weights.gradient, addend, daddend })
    }

    pub fn groups(&self) -> &Groups {
        self.order.groups()
    }

    /// Returns each token's sum of the experts' output `rows`. Without those, the result is left unwritten.
    pub fn sum(&mut self, rows: Option<&Tensor>, dtype: DType, width: usize) -> Result<Tensor> {
        let addend = self.addend.take();
        let y = Tensor::empty(self.weights.device(), dtype, self.order.token_count(), width)?;
        rows.map(|rows| self.order.unpermute(rows, addend.as_ref(), &y)).transpose()?;
        Ok(y)
    }

    /// The backward of [`Self::sum`]. The rows' gradient is a copy of their tokens' `dy`, which is not made yet.
    pub fn sum_backward(&mut self, dy: Tensor) -> Result<Source> {
        self.daddend.take().map(|daddend| daddend.send(dy.clone())).transpose()?;
        Ok(Source::permuted(self.order.clone(), dy))
    }

    /// Sets the gradient of the choices' weights, from that of the rows' weights.
    pub fn weights_backward(self, dweights: &Tensor) -> Result<()> {
        Ok(self.order.unpermute_weights(dweights, &self.dweights.open()?)?)
    }
}
