//! The built-in context exchange: ring attention between two Ulysses all-to-alls.
//!
//! Where it can, Ulysses takes the heads in two halves. The second half's q, k and v then arrive during the first half's
//! attention, and the first half's output leaves during the second's. The backward overlaps in the same way.

use std::rc::Rc;

use primus_rt_collectives::Axis;
use primus_rt_kernels::ops::{Attention, Sequences};
use primus_rt_kernels::{Tensor, padded};

use super::token_info::{ContextExchange, SequenceMode, TokenInfo};
use crate::autograd::{Tape, Var};
use crate::error::{Error, Result};
use crate::parallel::{RingAttention, ZigzagLayout};

/// The exchange that `parallel.context_exchange = "ulysses-ring"` names. Either of its two groups may have one rank.
pub(crate) struct UlyssesRing;

impl ContextExchange for UlyssesRing {
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], op: Attention, tokens: &TokenInfo) -> Result<Var> {
        let &SequenceMode::ContextParallel { zigzag, ref segments, .. } = &tokens.mode else {
            return Err(Error::Misuse("a context exchange ran without context parallelism".into()));
        };
        if zigzag.ulysses.of == 1 {
            return attend_to_segments(t, qkv, op, zigzag, segments);
        }
        let o = Tensor::empty(t.ctx.device, qkv[0].value.dtype(), zigzag.rows(), op.heads * padded(op.value_dim))?;
        let chunks = split_heads(qkv, op, zigzag)?;
        let heads = op.heads / chunks.len();
        let kv_heads = op.kv_heads / chunks.len();
        let width = o.width() / chunks.len();
        let columns = move |tensor: &Tensor, chunk: usize| tensor.columns(chunk * width..(chunk + 1) * width);

        let mut arriving = Vec::new();
        for [q, k, v] in chunks {
            arriving.push([
                t.ulysses_to_heads(q, heads, zigzag)?,
                t.ulysses_to_heads(k, kv_heads, zigzag)?,
                t.ulysses_to_heads(v, kv_heads, zigzag)?,
            ]);
        }
        let [own_heads, own_kv_heads] = [heads, kv_heads].map(|heads| zigzag.ulysses.heads_read(heads).len());
        let sharded = Attention { heads: own_heads, kv_heads: own_kv_heads, ..op };
        let mut leaving = Vec::new();
        for (chunk, [q, k, v]) in arriving.into_iter().enumerate() {
            let qkv = [t.wait(q)?, t.wait(k)?, t.wait(v)?];
            let output = attend_to_segments(t, qkv, sharded, zigzag, segments)?;
            leaving.push(t.ulysses_to_tokens(output, heads, zigzag, columns(&o, chunk)?)?);
        }
        let gradients = leaving.into_iter().map(|part| Ok(t.wait(part)?.gradient)).collect::<Result<Vec<_>>>()?;
        Ok(t.record(o, move |_, d_o| {
            gradients.into_iter().enumerate().try_for_each(|(chunk, gradient)| gradient.send(columns(&d_o, chunk)?))
        }))
    }
}

/// The two halves of the heads, or all heads as one chunk if the Ulysses group cannot share a half.
fn split_heads(qkv: [Var; 3], op: Attention, zigzag: ZigzagLayout) -> Result<Vec<[Var; 3]>> {
    let shares = 2 * zigzag.ulysses.of;
    // With too few key/value heads, a rank gets one for each half. A ring would then have to carry both.
    let kv_shares = if zigzag.ring.of == 1 { 2 } else { shares };
    if !op.heads.is_multiple_of(shares) || !op.kv_heads.is_multiple_of(kv_shares) {
        return Ok(vec![qkv]);
    }
    let [q, k, v] = qkv.map(|x| {
        let half = x.value.width() / 2;
        x.split([half; 2])
    });
    Ok(q?.into_iter().zip(k?).zip(v?).map(|((q, k), v)| [q, k, v]).collect())
}

/// Attention between the all-to-alls, where a rank has whole `segments`: one for each sequence, or two with a ring.
fn attend_to_segments(
    t: &mut Tape,
    qkv: [Var; 3],
    op: Attention,
    zigzag: ZigzagLayout,
    segments: &Rc<[Sequences]>,
) -> Result<Var> {
    if let [whole] = &segments[..] {
        return t.local_attention(qkv, op, whole.clone());
    }
    let group = t.ctx.group(Axis::Ring).clone();
    t.ring_attention(qkv, RingAttention { group, op, zigzag: zigzag.after_ulysses(), segments: segments.clone() })
}
