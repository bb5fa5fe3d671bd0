//! The MoE router: top-k routing of this rank's tokens, and the load-balancing loss.

use primus_rt_collectives::{Axis, Reduce};
use primus_rt_kernels::gemm::Gemm;
use primus_rt_kernels::ops::{self, Balance, Routes, Scoring};
use primus_rt_kernels::{DType, Tensor};

use super::router_tokens::RouterTokens;
use super::token_info::TokenInfo;
use crate::autograd::{Ctx, Saved, Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, Init, ParamId, RouterId};

/// A router's parameters. Every tensor-parallel rank holds them whole, and they are never quantized.
#[derive(Clone, Copy)]
pub(crate) struct Router {
    op: ops::Router,
    weight: ParamId,
    /// The selection bias of loss-free balancing. It has no gradient and no weight decay, so the optimizer leaves it.
    bias: Option<ParamId>,
    /// The router's entry in the step's expert loads. A shared expert's gate has none.
    id: Option<RouterId>,
}

impl Router {
    pub fn new(declare: &mut Declare, name: &str, op: ops::Router, hidden: Dim) -> Self {
        let weight = declare.router_matrix(name, Dim::padded(op.experts), hidden);
        let bias = (op.scoring == Scoring::Sigmoid).then(|| {
            declare.vector(&format!("{name}.e_score_correction_bias"), Dim::exact(op.experts), Init::Constant(0.0))
        });
        Self { op, weight, bias, id: Some(declare.router(op.experts, bias)) }
    }

    /// The sigmoid gate of a shared expert, which is a router with one expert to choose from.
    pub fn gate(declare: &mut Declare, name: &str, hidden: Dim) -> Self {
        let scoring = Scoring::Sigmoid;
        let op = ops::Router { experts: 1, top_k: 1, scoring, groups: 1, top_groups: 1, normalize: false, scale: 1.0 };
        Self { op, weight: declare.router_matrix(name, Dim::padded(1), hidden), bias: None, id: None }
    }
}

/// Each token's chosen experts, and their weights.
pub(crate) struct Routing {
    pub(super) op: ops::Router,
    /// The experts of each token: I32 `[tokens, top_k]`.
    pub(super) choices: Tensor,
    /// The weight of each choice: `[tokens, top_k]`, in f32.
    pub(super) weights: Var,
}

/// The inputs of the load-balancing loss, which its gradient needs too.
struct BalanceInputs {
    tokens: RouterTokens,
    /// `[sequences, experts]`: how often each sequence chose each expert, summed over the ranks that share it.
    counts: Tensor,
}

impl BalanceInputs {
    fn operands(&self) -> Balance<'_> {
        Balance { owners: &self.tokens.sequences, counts: &self.counts, factors: &self.tokens.factors }
    }
}

impl Tape<'_> {
    /// Chooses each token's experts. The backward adds the load-balancing loss's gradient to that of the weights.
    ///
    /// It also returns `x` again, for the experts. The backward adds to that variable's gradient in place, so its
    /// reader must not share that gradient with another op.
    pub fn route(&mut self, x: Var, router: Router, tokens: &TokenInfo) -> Result<(Routing, Var)> {
        let Router { op, weight, bias, id } = router;
        let ctx = self.ctx;
        let dtype = x.value.dtype();
        let logits = Gemm::forward(&x.value, &ctx.params.weight(weight)?).compute(DType::F32)?;
        let pins = id.and(tokens.router_tokens.as_ref()).and_then(|tokens| tokens.pins.clone());
        let routes = op.forward(&logits, pins.or(ctx.params.optional_weight(bias)?).as_ref())?;
        // Full recompute runs a forward twice but records it once, so each token is counted once.
        let balance = match (id, &tokens.router_tokens) {
            (Some(id), Some(tokens)) if self.is_recording() => count_load(ctx, op, id, &routes, tokens)?,
            _ => None,
        };
        let choices = routes.choices.clone();
        let logits = Saved::keep(logits);
        let (again, experts_gradient) = x.twin();
        let (x, dx) = x.save();
        let x = self.trains(weight).then_some(x);
        let weights = self.record(routes.weights, move |backward, dweights| {
            let logits = logits.take(backward.ctx)?;
            let dlogits = Tensor::empty(logits.device(), dtype, logits.height(), logits.width())?;
            let balance = balance.as_ref().map(BalanceInputs::operands);
            op.backward(&logits, &choices, &dweights, balance.as_ref(), &dlogits)?;
            let gradient = experts_gradient.take()?;
            Gemm::input_grad(&dlogits, &backward.ctx.params.weight(weight)?).add_to(&gradient)?;
            dx.send(gradient)?;
            let Some(x) = x else { return Ok(()) };
            backward.for_weights(move |ctx| {
                let Some(dweight) = ctx.params.gradient(weight)? else { return Ok(()) };
                Ok(Gemm::weight_grad(&dlogits, &x.take(ctx)?).add_to(&dweight)?)
            })
        });
        Ok((Routing { op, choices: routes.choices, weights }, again))
    }

    /// Multiplies each token of `y` by its weight from a [gate](Router::gate).
    pub fn apply_gate(&mut self, y: Var, gate: Routing) -> Result<Var> {
        let scaled = ops::scale_rows(&y.value, &gate.weights.value)?;
        let (y, dy) = y.keep();
        let (weights, dweights) = gate.weights.keep();
        Ok(self.record(scaled, move |backward, dscaled| {
            let y = y.take(backward.ctx)?;
            let weights = weights.take(backward.ctx)?;
            Ok(ops::scale_rows_backward(&y, &weights, &dscaled, &dy.open()?, &dweights.open()?)?)
        }))
    }
}

/// Adds this rank's choices to the step's expert loads, and its part of the load-balancing loss if that is enabled.
fn count_load(
    ctx: Ctx,
    op: ops::Router,
    router: RouterId,
    routes: &Routes,
    tokens: &RouterTokens,
) -> Result<Option<BalanceInputs>> {
    let Some(loads) = ctx.stats.expert_loads() else { return Ok(None) };
    let load = op.load(routes, &tokens.sequences, tokens.factors.len())?;
    ops::add_column_sums(&load.counts, &loads.counts(router)?)?;
    if loads.balancing.sequence_weight == 0.0 {
        return Ok(None);
    }
    let mut counts = load.counts;
    for axis in [Axis::Tp, Axis::Context] {
        counts = ctx.group(axis).all_reduce(counts, Reduce::Sum)?.wait()?;
    }
    let inputs = BalanceInputs { tokens: tokens.clone(), counts };
    op.add_balance_loss(&inputs.operands(), &load.shares, &loads.aux_loss(router)?)?;
    Ok(Some(inputs))
}
