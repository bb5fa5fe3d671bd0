//! Multi-head latent attention (MLA).

use primus_rt_kernels::ops::Attention;
use primus_rt_kernels::padded;

use super::attention::mean_keys;
use super::{Sublayer, output};
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::nn::{Linear, LinearInput, Norm, Rope, TokenInfo};
use crate::params::{Declare, Dim};
use crate::spec::{MlaSpec, ModelSpec, NormKind, yarn_scale};

/// Attention whose k and v come through a narrow latent. A head of q or k is `plain | rotary`, and k's rotary part is
/// shared by all heads. Every tensor-parallel rank computes the latents and that shared part in full.
pub(super) struct Mla {
    spec: MlaSpec,
    /// The fused projection to `q or its latent | the latent of k and v | k's rotary part`.
    input: Linear,
    input_widths: [usize; 3],
    q: Option<Latent>,
    /// The fused projection to `k's plain part | v`.
    kv: Latent,
    kv_widths: [usize; 2],
    op: Attention,
    output: Linear,
}

/// The up-projection from a latent: a norm, and then a linear layer to the heads.
#[derive(Clone, Copy)]
struct Latent {
    norm: Norm,
    up: Linear,
}

impl Sublayer for Mla {
    fn forward(&self, t: &mut Tape, x: LinearInput, tokens: &TokenInfo) -> Result<Var> {
        let MlaSpec { plain_dim, rope: spec, unrotated, .. } = self.spec;
        let rotate = |t: &mut Tape, x, rope| if unrotated { Ok(x) } else { t.rope(x, rope, tokens) };
        let [mut q, kv, k_rotary] = t.column_linear(x, self.input)?.split(self.input_widths)?;
        if let Some(latent) = self.q {
            q = latent.expand(t, q)?;
        }
        let q = rotate(t, q, Rope { spec, stored: self.op.key_dim, first: padded(plain_dim) })?;
        let [k_plain, v] = self.kv.expand(t, kv)?.split(self.kv_widths)?;
        let k_rotary = rotate(t, k_rotary, Rope { spec, stored: padded(spec.dim), first: 0 })?;
        let k = t.join_heads(k_plain, k_rotary, self.op.heads)?;
        let o = t.attention([q, k, v], self.op, tokens)?;
        t.row_linear(o, self.output)
    }

    fn input_projection(&self) -> Option<Linear> {
        Some(self.input)
    }

    fn mixing_cost(&self, seq_len: usize) -> f64 {
        let MlaSpec { plain_dim, rope, value_dim, .. } = self.spec;
        (self.op.heads * (plain_dim + rope.dim + value_dim)) as f64 * mean_keys(seq_len, None)
    }
}

impl Mla {
    pub fn new(declare: &mut Declare, model: &ModelSpec, &spec: &MlaSpec) -> Self {
        let MlaSpec { heads, plain_dim, rope, value_dim, .. } = spec;
        let [queries, keys] = [rope.dim, 0].map(|rotary| Dim::two_part_heads(heads, plain_dim, rotary).cut(declare.tp));
        let values = Dim::heads(heads, value_dim).cut(declare.tp);
        let kv_rank = Dim::padded(spec.kv_rank);
        let heads = heads / declare.tp.of;
        let q_rank = spec.q_rank.map(Dim::padded);
        let q = q_rank.map_or(("q_proj", queries), |rank| ("q_a_proj", rank));
        let inputs = [q, ("kv_a_proj", kv_rank), ("k_rope_proj", Dim::padded(rope.dim))];
        let biased = &inputs[usize::from(q_rank.is_none())..];
        let input = Linear::new(declare, &inputs, Dim::padded(model.hidden_size), false);
        let input = if spec.bias { input.with_bias(declare, biased) } else { input };

        let mut latent = |name, rank, outputs: &[_]| Latent {
            norm: Norm::new(declare, name, NormKind::Rms, rank, spec.norm_eps.unwrap_or(model.norm_eps)),
            up: Linear::new(declare, outputs, rank, false),
        };
        let scale = ((plain_dim + rope.dim) as f32).sqrt().recip()
            * yarn_scale(rope.stretch(), spec.yarn_strength).powi(2) as f32;
        Self {
            spec,
            input,
            input_widths: inputs.map(|(_, axis)| axis.stored()),
            q: q_rank.map(|rank| latent("q_a_norm", rank, &[("q_b_proj", queries)])),
            kv: latent("kv_a_norm", kv_rank, &[("k_b_proj", keys), ("v_b_proj", values)]),
            kv_widths: [keys, values].map(Dim::stored),
            op: Attention { heads, kv_heads: heads, key_dim: queries.stored() / heads, value_dim, scale, window: None },
            output: output(declare, model, "o_proj", values, spec.bias),
        }
    }
}

impl Latent {
    fn expand(self, t: &mut Tape, latent: Var) -> Result<Var> {
        let latent = t.norm(latent, None, self.norm)?;
        t.linear(latent, self.up)
    }
}
