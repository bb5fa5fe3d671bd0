//! The mixture of experts (MoE).

use primus_rt_kernels::ops::{self, Scoring};

use super::mlp::{Mlp, activation_op, input_names};
use super::{Sublayer, output, output_std};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{self, Linear, LinearInput, Router, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{DenseSpec, ModelSpec, MoeSpec, RouterKind};

/// The weighted sum of each token's chosen experts, plus the shared expert. No token is dropped.
///
/// Routed experts work on a rank's own share of the tokens, so tensor parallelism shards only the shared expert.
pub(super) struct Moe {
    router: Router,
    experts: nn::Mlp,
    /// The projections into and out of the latent that the routed experts work in, if they have one.
    latent: Option<[Linear; 2]>,
    shared: Option<Shared>,
    /// A token's multiply-adds in its chosen experts.
    routed_cost: f64,
}

/// The expert that every token passes through, optionally scaled by a sigmoid gate.
struct Shared {
    mlp: Mlp,
    gate: Option<Router>,
}

impl Sublayer for Moe {
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        let (x, scored) = t.fork(x.into_var(t.ctx)?)?;
        let routing = t.route(scored, self.router, tokens)?;
        let Some(shared) = &self.shared else {
            let x = self.enter_latent(t, x)?;
            let dispatched = t.dispatch(x, routing)?;
            let routed = t.experts(dispatched, self.experts)?;
            return self.leave_latent(t, routed);
        };
        let (x, copy) = t.fork(x)?;
        let x = self.enter_latent(t, x)?;
        let dispatched = t.dispatch(x, routing)?;
        let common = shared.forward(t, copy, tokens)?; // overlaps the all-to-all
        let routed = t.experts(dispatched, self.experts)?;
        let routed = self.leave_latent(t, routed)?;
        t.add(routed, common)
    }

    fn mixing_cost(&self, _: usize) -> f64 {
        self.routed_cost
    }
}

impl Shared {
    fn forward(&self, t: &mut Tape, x: Var, tokens: &TokenInfo) -> Result<Var> {
        let Some(gate) = self.gate else { return self.mlp.forward(t, x.into(), tokens) };
        let (x, scored) = t.fork(x)?;
        let weights = t.route(scored, gate, tokens)?;
        let y = self.mlp.forward(t, x.into(), tokens)?;
        t.combine(y, weights)
    }
}

impl Moe {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &MoeSpec) -> Self {
        let &MoeSpec { experts, top_k, size, groups, top_groups, normalize, activation, gated, bias, .. } = spec;
        let hidden = Dim::padded(model.hidden_size);
        let inner = Dim::padded(size);
        let width = spec.latent.map_or(hidden, Dim::padded);
        let down_std = if spec.latent.is_some() { model.init_std } else { output_std(model) };
        let scoring = if spec.router == RouterKind::Sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
        let op = ops::Router { experts, top_k, scoring, groups, top_groups, normalize, scale: spec.scale as f32 };
        Self {
            router: Router::new(declare, "gate", op, hidden),
            experts: nn::Mlp::new(
                Linear::of_experts(declare, experts, input_names(gated), [inner, width]),
                activation_op(activation, gated),
                Linear::of_experts(&mut declare.with_std(down_std), experts, &["down_proj"], [width, inner]),
            ),
            latent: spec.latent.map(|_| {
                let into = Linear::new(declare, &[("latent_in_proj", width)], hidden, bias);
                [into, output(declare, model, "latent_out_proj", width, bias)]
            }),
            shared: spec.shared.map(|shared| {
                let dense = DenseSpec { size: shared.size, bias, activation, gated };
                Shared {
                    mlp: Mlp::new(&mut declare.within("shared_experts"), model, dense),
                    gate: shared.gated.then(|| Router::gate(declare, "shared_expert_gate", hidden)),
                }
            }),
            routed_cost: ((input_names(gated).len() + 1) * top_k * size * width.size()) as f64,
        }
    }

    fn enter_latent(&self, t: &mut Tape, x: Var) -> Result<Var> {
        if let Some([into, _]) = self.latent { t.linear(x, into) } else { Ok(x) }
    }

    fn leave_latent(&self, t: &mut Tape, y: Var) -> Result<Var> {
        if let Some([_, out_of]) = self.latent { t.linear(y, out_of) } else { Ok(y) }
    }
}
