//! Softmax attention.

use primus_rt_kernels::ops::{Activation, Attention};
use primus_rt_kernels::padded;

use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Linear, LinearInput, Norm, Rope, TokenInfo, WideNorm};
use crate::parallel::SharedHeads;
use crate::params::{Declare, Dim};
use crate::spec::{AttentionSpec, ModelSpec, NormKind, QkNorm};

/// `o_proj(softmax(scale · q kᵀ) v ∘ σ(gate))`, with q and k normalized and then rotated by RoPE.
pub(super) struct SelfAttention {
    /// The fused projection to `q | k | v | gate`.
    input: Linear,
    input_widths: [usize; 4],
    q_norm: HeadNorm,
    k_norm: HeadNorm,
    rope: Option<Rope>,
    kv_heads: SharedHeads,
    op: Attention,
    gated: bool,
    output: Linear,
}

/// The QK-norm: none, over each head, or over all heads together.
enum HeadNorm {
    None,
    Each(Norm),
    All(WideNorm),
}

impl Sublayer for SelfAttention {
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        let [q_width, k_width, v_width, gate_width] = self.input_widths;
        let [qk, v, gate] = t.column_linear(x, self.input)?.split([q_width + k_width, v_width, gate_width])?;
        let [q, k] = if matches!(self.q_norm, HeadNorm::None) {
            self.norm_and_rope(t, qk, &HeadNorm::None, tokens)?.split([q_width, k_width])? // one launch for both
        } else {
            let [q, k] = qk.split([q_width, k_width])?;
            [self.norm_and_rope(t, q, &self.q_norm, tokens)?, self.norm_and_rope(t, k, &self.k_norm, tokens)?]
        };
        let k = t.repeat_heads(k, &self.kv_heads)?;
        let v = t.repeat_heads(v, &self.kv_heads)?;
        let mut o = t.attention([q, k, v], self.op, tokens)?; // [T, H, V]
        if self.gated {
            o = t.activate(Activation::Sigmoid, gate, Some(o))?;
        }
        t.row_linear(o, self.output)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }

    fn mixing_cost(&self, seq_len: usize) -> f64 {
        (self.op.heads * (self.op.key_dim + self.op.value_dim)) as f64 * mean_keys(seq_len, self.op.window)
    }
}

impl SelfAttention {
    pub fn new(declare: &mut Declare, model: &ModelSpec, spec: &AttentionSpec) -> Self {
        let &AttentionSpec { heads, kv_heads, head_dim, window, output_gate: gated, .. } = spec;
        let tp = declare.tp;
        let shared = SharedHeads::new(kv_heads, tp);
        let [queries, keys] = [heads, kv_heads].map(|heads| Dim::heads(heads, head_dim).cut(tp));
        let mut inputs = vec![("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        inputs.extend(gated.then_some(("g_proj", queries)));
        let input = Linear::new(declare, &inputs, Dim::padded(model.hidden_size), spec.input_bias);

        let kind = if model.norm == NormKind::RmsPlusOne { model.norm } else { NormKind::Rms };
        let mut norm = |name, heads| match spec.qk_norm {
            QkNorm::None => HeadNorm::None,
            QkNorm::Head => HeadNorm::Each(Norm::new(declare, name, kind, Dim::padded(head_dim), model.norm_eps)),
            QkNorm::All => HeadNorm::All(WideNorm::new(declare, name, kind, [heads, head_dim], 1, model.norm_eps)),
        };
        let scale = spec.scale.unwrap_or((head_dim as f64).sqrt().recip()) as f32;
        Self {
            input,
            input_widths: [queries.stored(), keys.stored(), keys.stored(), if gated { queries.stored() } else { 0 }],
            q_norm: norm("q_norm", heads),
            k_norm: norm("k_norm", kv_heads),
            rope: spec.rope.map(|spec| Rope { spec, stored: padded(head_dim), first: 0 }),
            op: Attention {
                heads: heads / tp.of,
                kv_heads: shared.count(),
                key_dim: head_dim,
                value_dim: head_dim,
                scale,
                window,
            },
            kv_heads: shared,
            gated,
            output: output(declare, model, "o_proj", queries, spec.output_bias),
        }
    }

    fn norm_and_rope(&self, t: &mut Tape, x: Var, norm: &HeadNorm, tokens: &TokenInfo) -> Result<Var> {
        let x = match (norm, self.rope) {
            (HeadNorm::None, _) => x,
            (HeadNorm::Each(norm), Some(rope)) => return t.norm_and_rope(x, *norm, rope, tokens),
            (HeadNorm::Each(norm), None) => t.norm(x, None, *norm)?,
            (HeadNorm::All(norm), _) => t.wide_norm(x, norm)?,
        };
        match self.rope {
            Some(rope) => t.rope(x, rope, tokens),
            None => Ok(x),
        }
    }
}

/// The mean number of keys that a query sees, in a sequence that is one document.
pub(super) fn mean_keys(seq_len: usize, window: Option<usize>) -> f64 {
    let length = seq_len.max(1) as f64;
    let reach = window.map_or(length, |window| length.min(window as f64));
    reach - reach * (reach - 1.0) / (2.0 * length)
}
