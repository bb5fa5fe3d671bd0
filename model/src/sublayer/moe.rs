//! The mixture of experts (MoE).

use primus_rt_kernels::ops::{self, MlpActivation, Scoring};

use super::mlp::Mlp;
use super::{Sublayer, output_std};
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
            let dispatched = t.dispatch(x, routing)?;
            return t.experts(dispatched, self.experts);
        };
        let (x, copy) = t.fork(x)?;
        let dispatched = t.dispatch(x, routing)?;
        let common = shared.forward(t, copy, tokens)?; // overlaps the all-to-all
        let routed = t.experts(dispatched, self.experts)?;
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
        let &MoeSpec { experts, top_k, size, groups, top_groups, normalize, .. } = spec;
        let hidden = Dim::padded(model.hidden_size);
        let inner = Dim::padded(size);
        let scoring = if spec.router == RouterKind::Sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
        let op = ops::Router { experts, top_k, scoring, groups, top_groups, normalize, scale: spec.scale as f32 };
        Self {
            router: Router::new(declare, "gate", op, hidden),
            experts: nn::Mlp::new(
                Linear::of_experts(declare, experts, &["gate_proj", "up_proj"], [inner, hidden]),
                MlpActivation::SWIGLU,
                Linear::of_experts(&mut declare.with_std(output_std(model)), experts, &["down_proj"], [hidden, inner]),
            ),
            shared: spec.shared.map(|shared| {
                let dense = DenseSpec::swiglu(shared.size, false);
                Shared {
                    mlp: Mlp::new(&mut declare.within("shared_experts"), model, dense),
                    gate: shared.gated.then(|| Router::gate(declare, "shared_expert_gate", hidden)),
                }
            }),
            routed_cost: (3 * top_k * size * model.hidden_size) as f64,
        }
    }
}
