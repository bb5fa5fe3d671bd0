//! The routed experts of an MoE layer, whether this rank holds them all or expert parallelism spreads them.

use primus_rt_collectives::Axis::Ep;
use primus_rt_kernels::ops::Permutation;

use super::local_experts::LocalTokens;
use super::mlp::Mlp;
use super::remote_experts::RemoteTokens;
use super::router::Routing;
use crate::autograd::{Tape, Var};
use crate::error::Result;

/// Tokens on their way to their experts, between [`Tape::dispatch`] and [`Tape::experts`].
pub(crate) enum DispatchedTokens {
    Local(Box<LocalTokens>),
    Remote(Box<RemoteTokens>),
}

impl Tape<'_> {
    /// Starts moving each token of `x` to its chosen `experts`. It also returns `x` again, for an op that may read it
    /// before [`Self::experts`].
    ///
    /// Such an op, a shared expert, overlaps the all-to-all of expert parallelism in both passes.
    pub fn dispatch(&mut self, x: Var, routing: Routing, experts: Mlp) -> Result<(DispatchedTokens, Var)> {
        let (again, other_gradient) = x.twin();
        let tokens = if self.ctx.group(Ep).size() == 1 {
            let order = Permutation::sort(&routing.choices, routing.op.experts)?;
            DispatchedTokens::Local(self.sort_tokens(x, Some(other_gradient), order, routing.weights, experts)?.into())
        } else {
            DispatchedTokens::Remote(self.send_tokens(x, other_gradient, routing, experts)?.into())
        };
        Ok((tokens, again))
    }

    /// Returns each token's weighted sum of its experts' outputs, plus any `addend`.
    pub fn experts(&mut self, tokens: DispatchedTokens, addend: Option<Var>) -> Result<Var> {
        match tokens {
            DispatchedTokens::Local(tokens) => self.local_experts(*tokens, addend),
            DispatchedTokens::Remote(tokens) => self.remote_experts(*tokens, addend),
        }
    }
}
