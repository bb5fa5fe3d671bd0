//! The built-in context exchange: ring attention between two Ulysses all-to-alls.

use primus_rt_collectives::Axis;
use primus_rt_kernels::ops::Attention;

use super::token_info::{ContextExchange, SequenceMode, TokenInfo};
use crate::autograd::{Tape, Var};
use crate::error::{Error, Result};
use crate::parallel::RingAttention;

/// The exchange that `parallel.context_exchange = "ulysses-ring"` names. Either of its two groups may have one rank.
pub(crate) struct UlyssesRing;

impl ContextExchange for UlyssesRing {
    fn attend(&self, t: &mut Tape, [q, k, v]: [Var; 3], op: Attention, tokens: &TokenInfo) -> Result<Var> {
        let &SequenceMode::ContextParallel { zigzag, ref segments, .. } = &tokens.mode else {
            return Err(Error::Misuse("a context exchange ran without context parallelism".into()));
        };
        // All three start before the first wait, so that packing the next tensor overlaps the transfer of the last.
        let q = t.ulysses_to_heads(q, op.heads, zigzag)?;
        let k = t.ulysses_to_heads(k, op.kv_heads, zigzag)?;
        let v = t.ulysses_to_heads(v, op.kv_heads, zigzag)?;
        let qkv = [t.wait(q)?, t.wait(k)?, t.wait(v)?];

        let [heads, kv_heads] = [op.heads, op.kv_heads].map(|heads| zigzag.ulysses.heads_read(heads).len());
        let sharded = Attention { heads, kv_heads, ..op };
        let o = if let [whole] = &segments[..] {
            t.local_attention(qkv, sharded, whole.clone())?
        } else {
            let group = t.ctx.group(Axis::Ring).clone();
            let ring = RingAttention { group, op: sharded, zigzag: zigzag.after_ulysses(), segments: segments.clone() };
            t.ring_attention(qkv, ring)?
        };
        t.ulysses_to_tokens(o, op.heads, zigzag)
    }
}
