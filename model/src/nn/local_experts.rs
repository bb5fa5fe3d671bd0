//! The experts that this rank holds, on the tokens that it has: its own, or those that other ranks have sent it.

use primus_rt_kernels::ops::Permutation;
use primus_rt_kernels::quantize::Source;
use primus_rt_kernels::{DType, Tensor};

use super::linear_input::{DeferredOp, LinearInput};
use super::mlp::Mlp;
use super::routed_rows::RoutedRows;
use crate::autograd::{Backward, Ctx, GradReader, Saved, Tape, Var};
use crate::error::Result;

/// Tokens that are copied to the rows of their experts.
pub(crate) struct LocalTokens {
    experts: Mlp,
    rows: LinearInput,
    order: Permutation,
    weights: Var,
    dtype: DType,
}

impl Tape<'_> {
    /// Copies each token of `x` once for each of its choices in `order`, whose `weights` are given. The backward adds
    /// any `other_gradient` to that of `x`.
    ///
    /// Where the `experts` multiply FP8 bytes, the quantize kernel does the copying, and the rows never exist in bf16.
    pub(super) fn sort_tokens(
        &mut self,
        x: Var,
        other_gradient: Option<GradReader>,
        order: Permutation,
        weights: Var,
        experts: Mlp,
    ) -> Result<LocalTokens> {
        let value = x.value.clone();
        let dtype = value.dtype();
        let (x, dx) = x.save();
        let inverse = order.clone();
        let backward = move |_: &mut Backward, drows: Tensor| {
            let other = other_gradient.map(GradReader::take_if_used).transpose()?.flatten();
            Ok(inverse.unpermute(&drows, other.as_ref(), &dx.open()?)?)
        };
        let permuting = order.clone();
        let permute = move |ctx: Ctx| Ok(permuting.permute(&x.get(ctx)?)?);
        let rows = if experts.up.weight.recipe().is_some_and(|recipe| recipe.has_hopper_kernels(self.ctx.device)) {
            let gradient = self.record_deferred(dtype, [order.rows(), value.width()], backward);
            let source = Source::permuted(order.clone(), value);
            LinearInput::Deferred(Box::new(DeferredOp { source, unfused: Saved::recompute(permute), dtype, gradient }))
        } else {
            let rows = self.record(order.permute(&value)?, backward);
            if order.rows() > order.token_count() { self.recomputable(rows, permute) } else { rows }.into()
        };
        Ok(LocalTokens { experts, rows, order, weights, dtype })
    }

    /// Returns each token's weighted sum of its experts' outputs, plus any `addend`.
    pub(super) fn local_experts(&mut self, tokens: LocalTokens, addend: Option<Var>) -> Result<Var> {
        let LocalTokens { experts, rows, order, weights, dtype } = tokens;
        self.routed_mlp(rows, experts, RoutedRows::new(order, weights, addend, dtype)?)
    }
}
