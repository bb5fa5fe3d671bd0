//! The routed experts of an MoE layer: dispatch, the experts' grouped GEMMs, and combine.

use primus_rt_collectives::Axis::Ep;
use primus_rt_kernels::ops::Permutation;
use primus_rt_kernels::quantize::Source;

use super::linear_input::{DeferredOp, LinearInput};
use super::mlp::Mlp;
use super::router::Routing;
use crate::autograd::{PendingVar, Saved, Tape, Var};
use crate::error::Result;
use crate::parallel::Dispatch;

/// Tokens on their way to their experts, between [`Tape::dispatch`] and [`Tape::experts`].
pub(crate) struct DispatchedTokens {
    /// The rows that arrive from the all-to-all, or without one the tokens themselves.
    rows: PendingVar,
    routing: Routing,
    /// Under expert parallelism: the all-to-all, and the permutation that sorts the arriving rows by expert.
    remote: Option<(Dispatch, Permutation)>,
}

impl Tape<'_> {
    /// Copies each token once for each of its chosen experts, and starts the all-to-all to those experts' ranks.
    ///
    /// Ops that run before [`Self::experts`], such as a shared expert, overlap that all-to-all in both passes.
    pub fn dispatch(&mut self, x: Var, routing: Routing) -> Result<DispatchedTokens> {
        let group = self.ctx.group(Ep);
        if group.size() == 1 {
            return Ok(DispatchedTokens { rows: PendingVar::ready(x), routing, remote: None });
        }
        let rows = self.permute(x, &routing.order)?;
        let (dispatch, by_expert) = Dispatch::plan(group, routing.order.counts(), rows.value.height())?;
        let rows = self.start(rows, dispatch.clone())?;
        Ok(DispatchedTokens { rows, routing, remote: Some((dispatch, by_expert)) })
    }

    /// Runs the experts on the dispatched tokens, and returns each token's weighted sum of its experts' outputs.
    pub fn experts(&mut self, tokens: DispatchedTokens, experts: Mlp) -> Result<Var> {
        let DispatchedTokens { rows, routing, remote } = tokens;
        let rows = self.wait(rows)?;
        let outputs = match remote {
            None => self.permuted_mlp(rows, experts, &routing.order)?,
            Some((dispatch, by_expert)) => {
                let outputs = self.permuted_mlp(rows, experts, &by_expert)?;
                let outputs = self.unpermute(outputs, by_expert)?;
                let returning = self.start(outputs, dispatch.reversed())?;
                self.wait(returning)?
            }
        };
        self.combine(outputs, routing)
    }

    /// Sums each token's `rows`, which are sorted by expert, with the router's weights.
    pub fn combine(&mut self, rows: Var, Routing { order, weights }: Routing) -> Result<Var> {
        let y = order.combine(&rows.value, &weights.value)?;
        let (rows, drows) = rows.keep();
        let (weights, dweights) = weights.keep();
        Ok(self.record(y, move |backward, dy| {
            let rows = rows.take(backward.ctx)?;
            let weights = weights.take(backward.ctx)?;
            Ok(order.combine_backward(&rows, &weights, &dy, &drows.open()?, &dweights.open()?)?)
        }))
    }

    /// Sorts the rows of `x` by expert, and runs the experts on them. Where those multiply FP8 bytes, the quantize
    /// kernel does the sorting, and the rows never exist in bf16.
    fn permuted_mlp(&mut self, x: Var, experts: Mlp, order: &Permutation) -> Result<Var> {
        if !experts.up.weight.recipe().is_some_and(|recipe| recipe.has_hopper_kernels(self.ctx.device)) {
            let rows = self.permute(x, order)?;
            return self.grouped_mlp(rows.into(), experts, order.groups());
        }
        let dtype = x.value.dtype();
        let shape = [order.rows(), x.value.width()];
        let source = Source::permuted(order.clone(), x.value);
        let inverse = order.clone();
        let dx = x.gradient;
        let gradient = self.record_deferred(dtype, shape, move |_, drows| Ok(inverse.unpermute(&drows, &dx.open()?)?));
        let unfused = source.clone();
        let unfused = Saved::recompute(move |_| Ok(unfused.stored()?));
        let rows = LinearInput::Deferred(Box::new(DeferredOp { source, unfused, dtype, gradient }));
        self.grouped_mlp(rows, experts, order.groups())
    }

    /// Copies each row of `x` once for each of its choices, sorted by expert.
    fn permute(&mut self, x: Var, order: &Permutation) -> Result<Var> {
        let rows = order.permute(&x.value)?;
        let grows = rows.height() > x.value.height();
        let (x, dx) = x.save();
        let inverse = order.clone();
        let rows = self.record(rows, move |_, drows| Ok(inverse.unpermute(&drows, &dx.open()?)?));
        let order = order.clone();
        Ok(if grows { self.recomputable(rows, move |ctx| Ok(order.permute(&x.get(ctx)?)?)) } else { rows })
    }

    /// Undoes [`Self::permute`] for an `order` with one choice for each row.
    fn unpermute(&mut self, rows: Var, order: Permutation) -> Result<Var> {
        let y = rows.value.empty_like()?;
        order.unpermute(&rows.value, &y)?;
        let drows = rows.gradient;
        Ok(self.record(y, move |_, dy| drows.send(order.permute(&dy)?)))
    }
}
