//! Causal softmax attention in the manner of FlashAttention, in memory linear in the length.

mod cost;
mod cpu;
mod gpu;
mod hopper;
mod launch;
mod portable;
#[cfg(test)]
mod tests;

use super::{MAX_HEAD_DIM, Sequences};
use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// Causal attention: `o = softmax(scale · q kᵀ) v`, where a query sees itself and the earlier tokens of its document
/// and window.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// The number of query heads, a multiple of `kv_heads`. Query head h reads KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// The number of heads of k and v.
    pub kv_heads: usize,
    /// The head dimension of q and k, before padding.
    pub key_dim: usize,
    /// The head dimension of v, before padding.
    pub value_dim: usize,
    /// The softmax scale, by which scores are multiplied; above zero.
    pub scale: f32,
    /// The sliding window: the most tokens that a query sees, counting itself.
    pub window: Option<usize>,
}

/// Attention's inputs, or their gradients.
#[derive(Clone, Debug)]
pub struct AttentionInputs {
    /// The queries, `[queries, heads × padded(key_dim)]`.
    pub q: Tensor,
    /// The keys, `[keys, kv_heads × padded(key_dim)]`.
    pub k: Tensor,
    /// The values, `[keys, kv_heads × padded(value_dim)]`.
    pub v: Tensor,
}

impl AttentionInputs {
    /// Dense tensors of the same shapes, for the gradients.
    pub(crate) fn empty_like(&self) -> Result<Self> {
        Ok(Self { q: self.q.empty_like()?, k: self.k.empty_like()?, v: self.v.empty_like()? })
    }
}

/// The position of the queries relative to the keys. Both are the same tokens of each sequence, unless the keys are a
/// KV cache or another rank's block in ring attention.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// The queries' sequences and documents. The keys have as many sequences, all of one length of their own.
    pub queries: &'a Sequences,
    /// The distance from a sequence's first key to its first query. So query i sees key j if
    /// `0 ≤ offset + i − j ≤ min(position(i), window − 1)`.
    pub offset: usize,
}

/// The result of attention over some keys.
#[derive(Clone, Debug)]
pub struct Attended {
    /// The output, `[queries, heads × padded(value_dim)]`; zero for a query that saw no key.
    pub o: Tensor,
    /// The log-sum-exp (LSE) of each query's scores, dense f32 `[queries, heads]`; −∞ for a query that saw no key.
    pub lse: Tensor,
}

/// The sizes of one call, with padded head dimensions.
#[derive(Clone, Copy, Debug)]
struct Shape {
    sequences: usize,
    /// The number of queries in each sequence. `keys` counts per sequence too.
    queries: usize,
    keys: usize,
    offset: usize,
    /// The furthest that a query looks back: `window − 1`, or `i32::MAX`.
    reach: usize,
    heads: usize,
    kv_heads: usize,
    key_dim: usize,
    value_dim: usize,
    scale: f32,
    /// Whether the results are f32, and merged with or added to what they hold, rather than overwritten.
    accumulate: bool,
}

impl Shape {
    /// The number of query heads in all sequences.
    fn all_heads(&self) -> usize {
        self.sequences * self.heads
    }
}

impl Attention {
    /// Returns the output, in the inputs' dtype.
    pub fn forward(&self, inputs: &AttentionInputs, span: Span) -> Result<Attended> {
        let q = &inputs.q;
        let shape = self.shape(inputs, span, false)?;
        let out = Attended {
            o: Tensor::empty(q.device(), q.dtype(), q.height(), self.heads * shape.value_dim)?,
            lse: Tensor::empty(q.device(), DType::F32, q.height(), self.heads)?,
        };
        let forward = if q.device().is_cpu() { cpu::forward } else { gpu::forward };
        forward(&shape, inputs, span.queries.positions(), &out).map(|()| out)
    }

    /// One step of ring attention: merges the attention over these keys into `running`. Its o is dense f32, and it
    /// starts with an o of zeros and an LSE of −∞.
    pub fn forward_more(&self, inputs: &AttentionInputs, span: Span, running: &Attended) -> Result<()> {
        let q = &inputs.q;
        let shape = self.shape(inputs, span, true)?;
        Check::new("attention", q).sums("o", &running.o, [q.height(), self.heads * shape.value_dim])?.dense(
            "lse",
            &running.lse,
            DType::F32,
            [q.height(), self.heads],
        )?;
        let forward = if q.device().is_cpu() { cpu::forward } else { gpu::forward };
        forward(&shape, inputs, span.queries.positions(), running)
    }

    /// Sets every tensor of `grads`. `out` is the result over all of the queries' keys, with o in the inputs' dtype.
    pub fn backward(
        &self,
        inputs: &AttentionInputs,
        span: Span,
        out: &Attended,
        d_o: &Tensor,
        grads: &AttentionInputs,
    ) -> Result<()> {
        Check::new("attention", &inputs.q)
            .activation("dq", &grads.q, inputs.q.shape())?
            .activation("dk", &grads.k, inputs.k.shape())?
            .activation("dv", &grads.v, inputs.v.shape())?;
        run_backward(&self.shape(inputs, span, false)?, inputs, span, out, d_o, grads)
    }

    /// One step of ring attention: as `backward`, but adds these keys' share to `grads`, which are dense f32.
    pub fn backward_more(
        &self,
        inputs: &AttentionInputs,
        span: Span,
        out: &Attended,
        d_o: &Tensor,
        grads: &AttentionInputs,
    ) -> Result<()> {
        Check::new("attention", &inputs.q)
            .sums("dq", &grads.q, inputs.q.shape())?
            .sums("dk", &grads.k, inputs.k.shape())?
            .sums("dv", &grads.v, inputs.v.shape())?;
        run_backward(&self.shape(inputs, span, true)?, inputs, span, out, d_o, grads)
    }

    fn shape(&self, inputs: &AttentionInputs, span: Span, accumulate: bool) -> Result<Shape> {
        let Self { heads, kv_heads, scale, .. } = *self;
        let check = Check::new("attention", &inputs.q);
        let dims_fit = [self.key_dim, self.value_dim].iter().all(|dim| (1..=MAX_HEAD_DIM).contains(dim));
        let heads_fit = heads > 0 && heads.is_multiple_of(kv_heads);
        check.that(dims_fit && heads_fit && scale > 0.0 && self.window != Some(0), || {
            format!("{self:?} is not supported")
        })?;

        let sequences = span.queries.count();
        let queries = span.queries.length();
        let tokens = span.queries.tokens();
        let keys = inputs.k.height() / sequences;
        let key_dim = padded(self.key_dim);
        let value_dim = padded(self.value_dim);
        let countable = keys > 0 && keys.max(span.offset.saturating_add(queries)) < 1 << 30;
        check
            .that(countable, || format!("{keys} keys at an offset of {} are not supported", span.offset))?
            .activation("q", &inputs.q, [tokens, heads * key_dim])?
            .activation("k", &inputs.k, [sequences * keys, kv_heads * key_dim])?
            .activation("v", &inputs.v, [sequences * keys, kv_heads * value_dim])?
            .dense("positions", span.queries.positions(), DType::I32, [tokens, 1])?;
        let offset = span.offset;
        let reach = self.window.map_or(usize::MAX, |window| window - 1).min(i32::MAX as usize);
        Ok(Shape { sequences, queries, keys, offset, reach, heads, kv_heads, key_dim, value_dim, scale, accumulate })
    }
}

fn run_backward(
    shape: &Shape,
    inputs: &AttentionInputs,
    span: Span,
    out: &Attended,
    d_o: &Tensor,
    grads: &AttentionInputs,
) -> Result<()> {
    let tokens = inputs.q.height();
    Check::new("attention", &inputs.q)
        .activations(&[("o", Some(&out.o)), ("d_o", Some(d_o))], [tokens, shape.heads * shape.value_dim])?
        .dense("lse", &out.lse, DType::F32, [tokens, shape.heads])?;
    let backward = if d_o.device().is_cpu() { cpu::backward } else { gpu::backward };
    backward(shape, inputs, span.queries.positions(), out, d_o, grads)
}
