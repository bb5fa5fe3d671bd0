//! Choosing experts for a rank's own tokens of the stream, and keeping their loads even.

use primus_rt_collectives::{Axis::Context as ContextRanks, Axis::Tp, Reduce};
use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Balance, Permutation, Routes, Scoring};

use super::Context;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::params::{Declare, Dim, Init, ParamId, RouterId};
use crate::zero::ShardedParams;

/// It is whole on each tensor-parallel rank, and never quantized.
#[derive(Clone, Copy)]
pub(crate) struct Router {
    op: ops::Router,
    weight: ParamId,
    /// It gets no gradient and does not decay, so the optimizer leaves it as it is.
    bias: Option<ParamId>,
    tally: Option<RouterId>,
}

impl Router {
    pub fn new(declare: &mut Declare, name: &str, op: ops::Router, hidden: Dim) -> Self {
        let weight = declare.matrix(&[(name, Dim::padded(op.experts))], hidden);
        let bias = (op.scoring == Scoring::Sigmoid).then(|| {
            declare.vector(&format!("{name}.e_score_correction_bias"), Dim::exact(op.experts), Init::Constant(0.0))
        });
        Self { op, weight, bias, tally: Some(declare.router(op.experts, bias)) }
    }

    /// A sigmoid gate, which is a router with one expert to choose from.
    pub fn gate(declare: &mut Declare, name: &str, hidden: Dim) -> Self {
        let scoring = Scoring::Sigmoid;
        let op = ops::Router { experts: 1, top_k: 1, scoring, groups: 1, top_groups: 1, normalize: false, scale: 1.0 };
        Self { op, weight: declare.matrix(&[(name, Dim::padded(1))], hidden), bias: None, tally: None }
    }
}

/// Each token's choices.
pub(crate) struct Route {
    pub(crate) order: Permutation,
    /// `[T, top_k]`, in f32.
    pub(crate) weights: Var,
}

/// Whose tokens a rank's rows of the stream are.
#[derive(Clone)]
pub(crate) struct RouterTokens {
    /// Each row's sequence, or −1 for padding.
    pub sequences: Tensor,
    /// Each sequence's weight in the balancing loss.
    pub factors: Tensor,
    /// `[rows, experts]`, if routes are pinned: biases so large that no score counts beside them.
    pub pins: Option<Tensor>,
}

/// What the gradient of the balancing loss needs.
struct Imbalance {
    owners: RouterTokens,
    /// `[sequences, experts]`, over all ranks that share the sequences.
    counts: Tensor,
}

impl Imbalance {
    fn operands(&self) -> Balance<'_> {
        Balance { owners: &self.owners.sequences, counts: &self.counts, factors: &self.owners.factors }
    }
}

impl Tape<'_> {
    /// The backward adds the gradient of the balancing loss to that of the weights.
    pub fn route(&mut self, x: Var, router: Router, context: &Context) -> Result<Route> {
        let (Router { op, weight, bias, tally }, dtype) = (router, x.value.dtype());
        let logits = ops::linear_to_f32(&x.value, &self.shards.weight(weight)?)?;
        let pins = tally.and(context.owners.as_ref()).and_then(|owners| owners.pins.clone());
        let routes = op.forward(&logits, pins.or(self.shards.optional_weight(bias)?).as_ref())?;
        let order = Permutation::sort(&routes.choices, op.experts)?;
        // Of all the passes over a token, only one is recorded, whatever is recomputed.
        let imbalance = match (tally, &context.owners, self.recompute) {
            (Some(tally), Some(owners), Some(_)) => count(self.shards, op, tally, &routes, owners)?,
            _ => None,
        };
        let (choices, (saved, dx)) = (routes.choices, x.save());
        let weights = self.record(routes.weights, move |backward, dweights| {
            let dlogits = Tensor::empty(logits.device(), dtype, logits.height(), logits.width())?;
            op.backward(&logits, &choices, &dweights, imbalance.as_ref().map(Imbalance::operands).as_ref(), &dlogits)?;
            ops::linear_input_grad(&dlogits, &backward.shards.weight(weight)?, &dx.open()?)?;
            backward.for_weights(move |shards| {
                Ok(ops::linear_weight_grad(&dlogits, &saved(shards)?, &shards.gradient(weight)?)?)
            })
        });
        Ok(Route { order, weights })
    }
}

/// Adds this rank's choices to the step's, and its part of the balancing loss if that is on.
fn count(
    shards: &ShardedParams,
    op: ops::Router,
    tally: RouterId,
    routes: &Routes,
    of: &RouterTokens,
) -> Result<Option<Imbalance>> {
    let Some(loads) = shards.loads() else { return Ok(None) };
    let load = op.load(routes, &of.sequences, of.factors.len())?;
    ops::add_column_sums(&load.counts, &loads.counts(tally)?)?;
    if loads.balancing.sequence_weight == 0.0 {
        return Ok(None);
    }
    let sum = |counts, axis| shards.group(axis).all_reduce(counts, Reduce::Sum)?.wait();
    let imbalance =
        Imbalance { owners: of.clone(), counts: [Tp, ContextRanks].into_iter().try_fold(load.counts, sum)? };
    op.add_balance_loss(&imbalance.operands(), &load.shares, &loads.aux_loss(tally)?)?;
    Ok(Some(imbalance))
}
