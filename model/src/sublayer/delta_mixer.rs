//! Gated DeltaNet and Kimi Delta Attention: one mixer, with two ways to make its gates.

use primus_rt_kernels::ops::{Activation, Beta, DeltaRule, Recurrence};

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Conv, Decay, Linear, LinearInput, Norm, TokenInfo};
use crate::parallel::SharedHeads;
use crate::params::{Declare, Dim};
use crate::spec::{DeltaRuleSpec, ModelSpec, NormKind, OutputGate};

/// Per head, `S ← diag(exp g) S`, then `S ← S + β k (v − Sᵀk)ᵀ` and `o = Sᵀq`.
pub(super) struct DeltaMixer {
    /// The fused projection to `q | k | v | z | a | b`.
    input: Linear,
    /// The padded widths of `q | k | v`, z, a and b.
    input_widths: [usize; 4],
    qkv_widths: [usize; 3],
    conv: Conv,
    key_heads: SharedHeads,
    a: GateInput,
    decay: Decay,
    lower_bound: Option<f32>,
    beta: Beta,
    rule: DeltaRule,
    z: Option<(GateInput, Activation)>,
    norm: Norm,
    output: Linear,
}

/// The projection of the decay input a or the output gate z: a part of the fused input projection, which in KDA is the
/// first of two low-rank factors.
#[derive(Clone, Copy)]
struct GateInput {
    first: (&'static str, Dim),
    second: Option<Linear>,
}

impl Sublayer for DeltaMixer {
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        let [qkv, z, a, b] = t.column_linear(x, self.input)?.split(self.input_widths)?;
        let [q, k, v] = t.conv_silu(qkv, self.conv, tokens)?.split(self.qkv_widths)?;
        let q = t.repeat_heads(q, &self.key_heads)?;
        let k = t.repeat_heads(k, &self.key_heads)?;
        let a = self.a.finish(t, a)?;
        let g = t.log_decay(a, self.decay, self.lower_bound)?; // [T, H], or [T, H, K] in KDA
        let beta = t.beta(b, self.beta)?; // [T, H]
        let o = t.delta_rule([q, k, v, g, beta], self.rule, None, tokens)?; // [T, H, V]; L2-normalizes q and k
        let gate = match self.z {
            Some((input, activation)) => Some((input.finish(t, z)?, activation)),
            None => None,
        };
        let o = t.norm_for(o, gate, self.norm, Some(self.output))?;
        t.row_linear(o, self.output)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }

    /// Three matrix-vector multiplications with each head's state: Sᵀk, the update and Sᵀq.
    fn mixing_cost(&self, _: usize) -> f64 {
        (3 * self.rule.value_heads * self.rule.key_dim * self.rule.value_dim) as f64
    }
}

impl DeltaMixer {
    pub fn gdn(declare: &mut Declare, model: &ModelSpec, spec: &DeltaRuleSpec) -> Self {
        let a = GateInput { first: ("a_proj", Dim::part(spec.value_heads, declare.tp)), second: None };
        let z = activation(spec).map(|activation| {
            let values = Dim::heads(spec.value_heads, spec.value_dim).cut(declare.tp);
            (GateInput { first: ("g_proj", values), second: None }, activation)
        });
        Self::new(declare, model, spec, Dim::exact(spec.value_heads), a, z)
    }

    pub fn kda(declare: &mut Declare, model: &ModelSpec, spec: &DeltaRuleSpec) -> Self {
        let rank = Dim::padded(spec.value_dim);
        let decays = Dim::heads(spec.value_heads, spec.key_dim);
        let second = Linear::with_gates(declare, &[("f_proj.1", decays.cut(declare.tp))], 1, rank, false);
        let a = GateInput { first: ("f_proj.0", rank), second: Some(second) };
        let z = activation(spec).map(|activation| {
            let values = Dim::heads(spec.value_heads, spec.value_dim).cut(declare.tp);
            let second = Linear::with_gates(declare, &[("g_proj.1", values)], 1, rank, !spec.unbiased_gate);
            (GateInput { first: ("g_proj.0", rank), second: Some(second) }, activation)
        });
        Self::new(declare, model, spec, decays, a, z)
    }

    fn new(
        declare: &mut Declare,
        model: &ModelSpec,
        spec: &DeltaRuleSpec,
        decays: Dim,
        a: GateInput,
        z: Option<(GateInput, Activation)>,
    ) -> Self {
        let &DeltaRuleSpec { key_heads, value_heads, key_dim, value_dim, negative_eigenvalues, .. } = spec;
        let tp = declare.tp;
        let shared = SharedHeads::new(key_heads, tp);
        let hidden = Dim::padded(model.hidden_size);
        let heads = Dim::part(value_heads, tp);
        let keys = Dim::heads(key_heads, key_dim).cut(tp);
        let values = Dim::heads(value_heads, value_dim).cut(tp);

        let mut inputs = vec![("q_proj", keys), ("k_proj", keys), ("v_proj", values)];
        inputs.extend(z.map(|(z, _)| z.first));
        inputs.extend([a.first, ("b_proj", heads)]);
        // In FP8, KDA's narrow q and k can triple the error of every gradient, and would save little time.
        let gates = if a.second.is_some() { inputs.len() } else { 2 };
        let filters = [("q_conv1d", keys), ("k_conv1d", keys), ("v_conv1d", values)];
        let qkv_widths = [keys, keys, values].map(Dim::stored);
        let beta_max = if negative_eigenvalues { 2.0 } else { 1.0 };
        let recurrence = if negative_eigenvalues { Recurrence::DeltaUpToTwo } else { Recurrence::Delta };
        let norm_eps = spec.norm_eps.unwrap_or(model.norm_eps);
        Self {
            input: Linear::with_gates(declare, &inputs, gates, hidden, false),
            input_widths: [qkv_widths.iter().sum(), z.map_or(0, |(z, _)| z.width()), a.width(), heads.stored()],
            qkv_widths,
            conv: Conv { filter: spec.conv_size.map(|taps| declare.filter(&filters, taps)), bias: None },
            a,
            decay: Decay::new(declare, value_heads, decays, spec.init_decay_rate),
            lower_bound: spec.lower_bound.map(|bound| bound as f32),
            beta: Beta { heads: heads.size(), max: beta_max },
            rule: DeltaRule { key_heads: shared.count(), value_heads: heads.size(), key_dim, value_dim, recurrence },
            key_heads: shared,
            z,
            norm: Norm::new(declare, "o_norm", NormKind::Rms, Dim::padded(value_dim), norm_eps),
            output: output(declare, model, "o_proj", values, false),
        }
    }
}

impl GateInput {
    fn width(self) -> usize {
        self.first.1.stored()
    }

    fn finish(self, t: &mut Tape, part: Var) -> Result<Var> {
        match self.second {
            Some(second) => t.linear(part, second),
            None => Ok(part),
        }
    }
}

fn activation(spec: &DeltaRuleSpec) -> Option<Activation> {
    match spec.output_gate {
        OutputGate::Silu => Some(Activation::Silu),
        OutputGate::Sigmoid => Some(Activation::Sigmoid),
        OutputGate::None => None,
    }
}
