//! The mixture of experts.

use primus_rt_kernels::ops::{self, Scoring};

use super::mlp::Mlp;
use super::{Fused, output_std};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Context, Experts, GroupedLinear, Router};
use crate::params::{Declare, Dim};
use crate::spec::{DenseSpec, ModelSpec, MoeSpec, RouterKind};

/// The weighted sum of each token's chosen experts, plus the shared one. No token is dropped.
///
/// Routed experts take a rank's own tokens of the stream, so tensor parallelism cuts only the shared one.
pub(super) struct Moe {
    router: Router,
    experts: Experts,
    shared: Option<Shared>,
    /// A token's multiply-adds in its chosen experts.
    routed_cost: f64,
}

struct Shared {
    mlp: Mlp,
    gate: Option<Router>,
}

impl Fused for Moe {
    fn forward(&self, t: &mut Tape, x: Var, context: &Context) -> Result<Var> {
        let (x, scored) = t.fork(x)?;
        let route = t.route(scored, self.router, context)?;
        let Some(shared) = &self.shared else { return Ok(t.experts(x, route, self.experts, |_| Ok(()))?.0) };
        let (x, copy) = t.fork(x)?;
        let (routed, common) = t.experts(x, route, self.experts, |t| shared.forward(t, copy, context))?;
        t.add(routed, common)
    }

    fn mixing_cost(&self, _: usize) -> f64 {
        self.routed_cost
    }
}

impl Shared {
    fn forward(&self, t: &mut Tape, x: Var, context: &Context) -> Result<Var> {
        let Some(gate) = self.gate else { return self.mlp.forward(t, x, context) };
        let (x, scored) = t.fork(x)?;
        let (weights, y) = (t.route(scored, gate, context)?, self.mlp.forward(t, x, context)?);
        t.combine(y, weights)
    }
}

impl Moe {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &MoeSpec) -> Self {
        let &MoeSpec { experts, top_k, size, groups, top_groups, normalize, .. } = spec;
        let (hidden, inner) = (Dim::padded(model.hidden_size), Dim::padded(size));
        let scoring = if spec.router == RouterKind::Sigmoid { Scoring::Sigmoid } else { Scoring::Softmax };
        let op = ops::Router { experts, top_k, scoring, groups, top_groups, normalize, scale: spec.scale as f32 };
        Self {
            router: Router::new(declare, "gate", op, hidden),
            experts: Experts {
                input: GroupedLinear::new(declare, experts, &["gate_proj", "up_proj"], [inner, hidden]),
                down: GroupedLinear::new(
                    &mut declare.with_std(output_std(model)),
                    experts,
                    &["down_proj"],
                    [hidden, inner],
                ),
            },
            shared: spec.shared.map(|shared| {
                let dense = DenseSpec { size: shared.size, bias: false };
                Shared {
                    mlp: Mlp::new(&mut declare.within("shared_experts"), model, dense, true),
                    gate: shared.gated.then(|| Router::gate(declare, "shared_expert_gate", hidden)),
                }
            }),
            routed_cost: (3 * top_k * size * model.hidden_size) as f64,
        }
    }
}
