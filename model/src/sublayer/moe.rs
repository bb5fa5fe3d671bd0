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
        self.run(t, x, tokens, true)
    }

    fn replay(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        self.run(t, x, tokens, false)
    }

    fn mixing_cost(&self, _: usize) -> f64 {
        self.routed_cost
    }
}

impl Shared {
    fn forward(&self, t: &mut Tape, x: Var, tokens: &TokenInfo, has_output: bool) -> Result<Var> {
        match self.gate {
            Some(gate) => {
                let (gate, x) = t.route(x, gate, tokens)?;
                let y = self.mlp.forward(t, x.into(), tokens)?;
                t.apply_gate(y, gate)
            }
            None if has_output => self.mlp.forward(t, x.into(), tokens),
            None => self.mlp.replay(t, x.into(), tokens),
        }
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

    /// The forward, which computes its result only if it `has_output`. The shared expert overlaps the all-to-all.
    fn run(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo, has_output: bool) -> Result<Var> {
        let (routing, x) = t.route(x.into_var(t.ctx)?, self.router, tokens)?;
        let Some([into, out_of]) = self.latent else {
            let experts = if has_output { self.experts } else { self.experts.without_output() };
            let (dispatched, x) = t.dispatch(x, routing, experts)?;
            let common = self.shared.as_ref().map(|shared| shared.forward(t, x, tokens, has_output)).transpose()?;
            return t.experts(dispatched, common);
        };
        let (x, copy) = if self.shared.is_some() { t.fork(x).map(|(x, copy)| (x, Some(copy)))? } else { (x, None) };
        let latent = t.linear(x, into)?;
        let (dispatched, _) = t.dispatch(latent, routing, self.experts)?;
        let shared = self.shared.as_ref().zip(copy);
        let common = shared.map(|(shared, x)| shared.forward(t, x, tokens, has_output)).transpose()?;
        let routed = t.experts(dispatched, None)?;
        let y = t.linear(routed, out_of)?;
        if let Some(common) = common { t.add(y, common) } else { Ok(y) }
    }
}
