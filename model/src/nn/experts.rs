//! Routed experts: sorting tokens by their choices, the grouped products, and the weighted sum.

use primus_rt_collectives::Axis::Ep;
use primus_rt_kernels::ops::{Activation, Groups, Permutation};

use super::GroupedLinear;
use super::router::Route;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::parallel::Dispatch;

/// The SwiGLUs that a rank holds, stacked expert after expert.
#[derive(Clone, Copy)]
pub(crate) struct Experts {
    /// Makes `gate | up`.
    pub input: GroupedLinear,
    pub down: GroupedLinear,
}

impl Tape<'_> {
    /// Each token's weighted sum of its experts' outputs.
    ///
    /// `meanwhile` runs while the tokens travel to experts on other ranks, and its backward while their gradients return.
    pub fn experts<T>(
        &mut self,
        x: Var,
        route: Route,
        experts: Experts,
        meanwhile: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Var, T)> {
        let (group, rows) = (self.shards.group(Ep), self.permute(x, &route.order)?);
        let (outputs, other) = if group.size() == 1 {
            (self.grouped_swiglu(rows, experts, route.order.groups())?, meanwhile(self)?)
        } else {
            let (dispatch, order) = Dispatch::plan(group, route.order.counts(), rows.value.height())?;
            let (arrived, other) = self.send_rows(rows, dispatch.clone(), meanwhile)?;
            let rows = self.permute(arrived, &order)?;
            let outputs = self.grouped_swiglu(rows, experts, order.groups())?;
            let outputs = self.restore_order(outputs, order)?;
            (self.send_rows(outputs, dispatch.reversed(), |_| Ok(()))?.0, other)
        };
        Ok((self.combine(outputs, route)?, other))
    }

    /// Each token's weighted sum of its `rows`, which are sorted by expert.
    pub fn combine(&mut self, rows: Var, Route { order, weights }: Route) -> Result<Var> {
        Ok(self.record(order.combine(&rows.value, &weights.value)?, move |_, dy| {
            let (drows, dweights) = (rows.gradient.open()?, weights.gradient.open()?);
            Ok(order.combine_backward(&rows.value, &weights.value, &dy, &drows, &dweights)?)
        }))
    }

    /// A copy of each token for each of its choices, sorted by expert.
    fn permute(&mut self, x: Var, order: &Permutation) -> Result<Var> {
        let (rows, inverse, order) = (order.permute(&x.value)?, order.clone(), order.clone());
        let (grows, (saved, dx)) = (rows.height() > x.value.height(), x.save());
        let rows = self.record(rows, move |_, drows| Ok(inverse.unpermute(&drows, &dx.open()?)?));
        Ok(if grows { self.recomputable(rows, move |shards| Ok(order.permute(&saved(shards)?)?)) } else { rows })
    }

    /// Undoes an `order` with one choice for each row.
    fn restore_order(&mut self, rows: Var, order: Permutation) -> Result<Var> {
        let (y, gradient) = (rows.value.empty_like()?, rows.gradient);
        order.unpermute(&rows.value, &y)?;
        Ok(self.record(y, move |_, dy| gradient.send(order.permute(&dy)?)))
    }

    fn grouped_swiglu(&mut self, rows: Var, experts: Experts, groups: &Groups) -> Result<Var> {
        let [gate, up] = self.grouped_linear(rows, experts.input, groups)?.split([experts.down.inputs(); 2])?;
        let inner = self.activate(Activation::Silu, gate, Some(up))?;
        self.grouped_linear(inner, experts.down, groups)
    }
}
