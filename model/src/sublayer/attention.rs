//! Softmax attention.

use primus_rt_kernels::ops::{Activation, Attention};
use primus_rt_kernels::padded;

use super::{Sublayer, output};
use crate::error::Result;
use crate::params::{Axis, Declare};
use crate::spec::{AttentionSpec, ModelSpec, NormKind, QkNorm};
use crate::tape::{Context, Linear, Norm, Rope, Tape, Var};

/// `o_proj(softmax(scale · q kᵀ) v ∘ σ(gate))`, with q and k normalised and then turned.
pub(super) struct SelfAttention {
    /// Makes `q | k | v | gate`.
    input: Linear,
    input_widths: [usize; 4],
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    rope: Option<Rope>,
    op: Attention,
    gated: bool,
    output: Linear,
}

impl Sublayer for SelfAttention {
    fn forward(&self, t: &mut Tape, x: Var, context: Context) -> Result<Var> {
        let [q, k, v, gate] = t.linear(x, self.input)?.split(self.input_widths)?;
        let q = self.prepare(t, q, self.q_norm, context)?;
        let k = self.prepare(t, k, self.k_norm, context)?;
        let mut o = t.attention([q, k, v], self.op, context)?; // [T, H, V]
        if self.gated {
            o = t.activate(Activation::Sigmoid, gate, Some(o))?;
        }
        t.linear(o, self.output)
    }

    fn mixing_cost(&self, seq_len: usize) -> f64 {
        (self.op.heads * (self.op.key_dim + self.op.value_dim)) as f64 * mean_keys(seq_len, self.op.window)
    }
}

impl SelfAttention {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &AttentionSpec) -> Self {
        let &AttentionSpec { heads, kv_heads, head_dim, window, output_gate: gated, .. } = spec;
        let (queries, keys) = (Axis::heads(heads, head_dim), Axis::heads(kv_heads, head_dim));
        let mut inputs = vec![("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        inputs.extend(gated.then_some(("g_proj", queries)));
        let input = Linear::new(declare, &inputs, Axis::padded(model.hidden_size), spec.input_bias);

        let kind = if model.norm == NormKind::RmsPlusOne { model.norm } else { NormKind::Rms };
        let mut norm = |name, all_heads| match spec.qk_norm {
            QkNorm::None => None,
            QkNorm::Head => Some(Norm::new(declare, name, kind, Axis::padded(head_dim), model.norm_eps)),
            QkNorm::All => Some(Norm::new(declare, name, kind, all_heads, model.norm_eps)),
        };
        let scale = spec.scale.unwrap_or((head_dim as f64).sqrt().recip()) as f32;
        Self {
            input,
            input_widths: [queries.stored(), keys.stored(), keys.stored(), if gated { queries.stored() } else { 0 }],
            q_norm: norm("q_norm", queries),
            k_norm: norm("k_norm", keys),
            rope: spec.rope.map(|spec| Rope { spec, stored: padded(head_dim), first: 0 }),
            op: Attention { heads, kv_heads, key_dim: head_dim, value_dim: head_dim, scale, window },
            gated,
            output: output(declare, model, "o_proj", queries, spec.output_bias),
        }
    }

    fn prepare(&self, t: &mut Tape, mut x: Var, norm: Option<Norm>, context: Context) -> Result<Var> {
        if let Some(norm) = norm {
            x = t.norm(x, None, norm)?;
        }
        if let Some(rope) = self.rope {
            x = t.rope(x, rope, context)?;
        }
        Ok(x)
    }
}

/// How many keys a query sees, on average over a sequence that is one document.
pub(super) fn mean_keys(seq_len: usize, window: Option<usize>) -> f64 {
    let length = seq_len.max(1) as f64;
    let reach = window.map_or(length, |window| length.min(window as f64));
    reach - reach * (reach - 1.0) / (2.0 * length)
}
