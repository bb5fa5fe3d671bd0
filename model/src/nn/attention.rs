//! Softmax attention: on one rank, against a KV cache, or across context-parallel ranks.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::{self, Attended, Attention, AttentionInputs, JoinHeads, Sequences, Span};

use super::decode_cache::DecodeCache;
use super::token_info::{SequenceMode, TokenInfo};
use crate::autograd::{Saved, Tape, Var};
use crate::error::Result;
use crate::parallel::RingAttention;

impl Tape<'_> {
    /// Causal attention within each document.
    pub fn attention(&mut self, [q, k, v]: [Var; 3], op: Attention, tokens: &TokenInfo) -> Result<Var> {
        match &tokens.mode {
            SequenceMode::Local => self.local_attention([q, k, v], op, tokens.sequences.clone()),
            SequenceMode::Decode(cache) => {
                let values = AttentionInputs { q: q.value, k: append(cache, &k.value)?, v: append(cache, &v.value)? };
                let out = op.forward(&values, Span { queries: &tokens.sequences, offset: cache.tokens() })?;
                Ok(Var::new(out.o).0)
            }
            SequenceMode::ContextParallel { exchange, .. } => exchange.attend(self, [q, k, v], op, tokens),
        }
    }

    /// Concatenates `shared` to each of the `heads` of `own`, as MLA does with the rotary part of its keys.
    pub fn join_heads(&mut self, own: Var, shared: Var, heads: usize) -> Result<Var> {
        let op = JoinHeads { heads };
        let y = op.forward(&own.value, &shared.value)?;
        Ok(self.record(y, move |_, dy| Ok(op.backward(&dy, &own.gradient.open()?, &shared.gradient.open()?)?)))
    }

    /// Attention over `sequences` that are whole on this rank.
    pub(super) fn local_attention(&mut self, qkv: [Var; 3], op: Attention, sequences: Sequences) -> Result<Var> {
        let out = self.once(|| Ok(op.forward(&values(&qkv), Span { queries: &sequences, offset: 0 })?))?;
        Ok(self.record_attention(qkv, out, move |inputs, out, d_o, grads| {
            Ok(op.backward(inputs, Span { queries: &sequences, offset: 0 }, out, d_o, grads)?)
        }))
    }

    /// Attention over sequences that are spread round a `ring` of ranks.
    pub(super) fn ring_attention(&mut self, qkv: [Var; 3], ring: RingAttention) -> Result<Var> {
        let out = self.once(|| ring.forward(&values(&qkv)))?;
        Ok(self.record_attention(qkv, out, move |inputs, out, d_o, grads| ring.backward(inputs, out, d_o, grads)))
    }

    /// Records attention's backward, and saves q, k, v, the output and its LSE for it. `gradients` gets those, the
    /// output's gradient, and dq, dk and dv to write.
    fn record_attention(
        &mut self,
        qkv: [Var; 3],
        out: Attended,
        gradients: impl FnOnce(&AttentionInputs, &Attended, &Tensor, &AttentionInputs) -> Result<()> + 'static,
    ) -> Var {
        let inputs = Saved::keep(values(&qkv));
        let [dq, dk, dv] = qkv.map(|input| input.gradient);
        let o = out.o.clone();
        let out = Saved::keep(out);
        self.record(o, move |backward, d_o| {
            let grads = AttentionInputs { q: dq.open()?, k: dk.open()?, v: dv.open()? };
            gradients(&inputs.take(backward.ctx)?, &out.take(backward.ctx)?, &d_o, &grads)
        })
    }
}

fn values([q, k, v]: &[Var; 3]) -> AttentionInputs {
    AttentionInputs { q: q.value.clone(), k: k.value.clone(), v: v.value.clone() }
}

/// Appends the `new` keys or values to the KV cache, and returns all of them so far.
fn append(cache: &DecodeCache, new: &Tensor) -> Result<Tensor> {
    let all = cache.next(|| Tensor::empty(new.device(), new.dtype(), cache.capacity, new.width()))?;
    let end = cache.tokens() + new.height();
    ops::copy(new, &all.rows(cache.tokens()..end)?)?;
    Ok(all.rows(0..end)?)
}
