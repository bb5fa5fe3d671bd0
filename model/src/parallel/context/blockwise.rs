//! Causal attention between one rank's queries and one rank's keys, merged into a running result by online softmax.
//!
//! It is the inner step of ring attention, and of the context exchanges that users write.

use primus_rt_kernels::ops::{self, Attended, Attention, AttentionInputs, Sequences, Span};
use primus_rt_kernels::{DType, Tensor, padded};

use super::zigzag::ZigzagLayout;
use crate::error::Result;

/// The kernel calls that attend from all the queries of one rank to all the keys of the same or another rank.
pub(crate) struct BlockwiseAttention<'a> {
    op: Attention,
    zigzag: ZigzagLayout,
    pairs: Vec<BlockPair<'a>>,
}

/// One part of the queries, and one part of the keys that is not entirely masked for them.
struct BlockPair<'a> {
    queries: usize,
    keys: usize,
    span: Span<'a>,
}

impl<'a> BlockwiseAttention<'a> {
    /// Pairs the parts of the ranks `queries` and `keys`. `documents` gives the document boundaries of a query part.
    ///
    /// It skips keys that come after the queries, or entirely before their sliding window.
    pub fn new(
        op: Attention,
        queries: ZigzagLayout,
        keys: ZigzagLayout,
        documents: impl Fn(usize) -> Result<&'a Sequences>,
    ) -> Result<Self> {
        let mut pairs = Vec::new();
        for query_part in 0..queries.parts() {
            for key_part in 0..keys.parts() {
                let Some(runs_ahead) = queries.run_of(query_part).checked_sub(keys.run_of(key_part)) else { continue };
                let offset = runs_ahead * queries.run_length;
                if op.window.is_none_or(|window| offset + 1 < window + queries.run_length) {
                    let span = Span { queries: documents(query_part)?, offset };
                    pairs.push(BlockPair { queries: query_part, keys: key_part, span });
                }
            }
        }
        Ok(Self { op, zigzag: queries, pairs })
    }

    /// The running result of `q` before it has seen any key: a zero output and an LSE of −∞, both in f32.
    pub fn empty_result(op: Attention, q: &Tensor) -> Result<Attended> {
        let heads = q.width() / padded(op.key_dim);
        let zeros = |width| Tensor::zeros(q.device(), DType::F32, q.height(), width);
        let running = Attended { o: zeros(heads * padded(op.value_dim))?, lse: zeros(heads)? };
        let minus_infinity = Tensor::from_f32(q.device(), DType::F32, 1, heads, &vec![f32::NEG_INFINITY; heads])?;
        ops::add_bias(&minus_infinity, &running.lse)?;
        Ok(running)
    }

    /// Merges the attention over these keys into `running`.
    pub fn forward(&self, inputs: &AttentionInputs, running: &Attended) -> Result<()> {
        for pair in &self.pairs {
            self.op.forward_more(&self.inputs_of(pair, inputs)?, pair.span, &self.result_of(pair, running)?)?;
        }
        Ok(())
    }

    /// Adds these keys' contribution to the f32 gradients in `sums`. `out` is the final result, over all ranks' keys.
    pub fn backward(
        &self,
        inputs: &AttentionInputs,
        out: &Attended,
        d_o: &Tensor,
        sums: &AttentionInputs,
    ) -> Result<()> {
        for pair in &self.pairs {
            let inputs = self.inputs_of(pair, inputs)?;
            let out = self.result_of(pair, out)?;
            let d_o = self.zigzag.part_of(d_o, pair.queries)?;
            self.op.backward_more(&inputs, pair.span, &out, &d_o, &self.inputs_of(pair, sums)?)?;
        }
        Ok(())
    }

    fn inputs_of(&self, pair: &BlockPair, all: &AttentionInputs) -> Result<AttentionInputs> {
        Ok(AttentionInputs {
            q: self.zigzag.part_of(&all.q, pair.queries)?,
            k: self.zigzag.part_of(&all.k, pair.keys)?,
            v: self.zigzag.part_of(&all.v, pair.keys)?,
        })
    }

    fn result_of(&self, pair: &BlockPair, all: &Attended) -> Result<Attended> {
        Ok(Attended {
            o: self.zigzag.part_of(&all.o, pair.queries)?,
            lse: self.zigzag.part_of(&all.lse, pair.queries)?,
        })
    }
}
