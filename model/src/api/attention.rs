//! Attention over a sequence that is cut among ranks.

use primus_rt_kernels::ops::{self, AttentionInputs, Span};
use primus_rt_kernels::{self as kernels, padded};

use super::error::Public;
use super::{DType, Error, Result, Tape, Tensor, Tokens, Var};
use crate::parallel::dense_as;

/// How attention's queries meet the keys of other ranks: `parallel.context_exchange`.
///
/// It serves every attention and MLA layer whenever `ring * ulysses` is above 1.
pub trait ContextExchange: Send + Sync {
    /// From this rank's `[q, k, v]`, the output of its queries over the whole sequence.
    ///
    /// Move tensors with any [`Group`](super::Group), compute with `attention`, and [record](Tape::record) the backward.
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], attention: &Attention) -> Result<Var>;
}

/// Ranks trade tokens for heads within each Ulysses group, and pass keys and values round the ring.
pub(super) struct UlyssesRing;

impl ContextExchange for UlyssesRing {
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], attention: &Attention) -> Result<Var> {
        t.inner.attend_by_heads_in_ring(qkv.map(|input| input.0), attention.op, t.context).map(Var).public()
    }
}

/// One layer's attention, to be computed a [`Block`] at a time by the built-in kernels. Cheap to clone.
///
/// It knows the layer's scale and window, and where every rank's tokens and documents lie.
#[derive(Clone)]
pub struct Attention {
    pub(super) op: ops::Attention,
    pub(super) tokens: Tokens,
}

/// The queries of one rank of the context group, and the keys and values of the same or another.
///
/// Each tensor has all the rows that its rank started with. They may hold fewer heads: any share of the key and value
/// heads, with the query heads that read them.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    qkv: [&'a Tensor; 3],
    queries_of: usize,
    keys_of: usize,
}

impl<'a> Block<'a> {
    /// `q` comes from the context rank `queries_of`, and `k` and `v` from `keys_of`.
    pub fn new((queries_of, q): (usize, &'a Tensor), (keys_of, [k, v]): (usize, [&'a Tensor; 2])) -> Self {
        Self { qkv: [q, k, v], queries_of, keys_of }
    }
}

/// What some queries have found in the keys that they have met so far.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attended {
    /// `[queries, heads × value width]`. It must be f32 while keys are added; the backward wants the inputs' dtype.
    pub output: Tensor,
    /// F32 `[queries, heads]`: the log of the sum of the exponentials of the scores.
    pub log_sum: Tensor,
}

/// One run of queries, and one of keys that they may see, as parts of their ranks' rows.
struct BlockPair<'a> {
    parts: usize,
    queries: usize,
    keys: usize,
    span: Span<'a>,
}

impl Attention {
    /// This rank's query heads. Head `h` reads the key and value head `h / (heads / kv_heads)`.
    pub fn heads(&self) -> usize {
        self.op.heads
    }

    /// Its key and value heads.
    pub fn kv_heads(&self) -> usize {
        self.op.kv_heads
    }

    /// Where the tokens are.
    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    /// The result for `q` before it has met any key.
    pub fn begin(&self, q: &Tensor) -> Result<Attended> {
        let (device, [rows, width]) = (q.device(), q.shape());
        let heads = width / padded(self.op.key_dim);
        let log_sum = Tensor::zeros(&device, DType::F32, [rows, heads])?;
        let nothing_seen = Tensor::from_slice(&device, DType::F32, [1, heads], &vec![f32::NEG_INFINITY; heads])?;
        ops::add_bias(&nothing_seen.0, &log_sum.0).public()?;
        Ok(Attended { output: Tensor::zeros(&device, DType::F32, [rows, heads * padded(self.op.value_dim)])?, log_sum })
    }

    /// Extends `attended` to the block's keys. Once it has met each rank's, in any order, it is complete.
    ///
    /// Keys that come later, or lie outside the window or the document, are masked or skipped.
    pub fn forward(&self, block: Block, attended: &Attended) -> Result<()> {
        let (op, so_far) = (self.op_of(block), [&attended.output.0, &attended.log_sum.0]);
        self.meetings(block)?.iter().try_for_each(|meeting| {
            op.forward_more(&meeting.inputs(block.qkv)?, meeting.span, &meeting.result(so_far)?).public()
        })
    }

    /// Adds the block's share to `gradients`: those of its q, k and v, in f32. `attended` is the complete result.
    pub fn backward(
        &self,
        block: Block,
        attended: &Attended,
        d_output: &Tensor,
        gradients: [&Tensor; 3],
    ) -> Result<()> {
        let (op, output) = (self.op_of(block), dense_as(&attended.output.0, block.qkv[0].0.dtype()).public()?);
        self.meetings(block)?.iter().try_for_each(|meeting| {
            let (inputs, sums) = (meeting.inputs(block.qkv)?, meeting.inputs(gradients)?);
            let (result, d_output) =
                (meeting.result([&output, &attended.log_sum.0])?, meeting.part(&d_output.0, meeting.queries)?);
            op.backward_more(&inputs, meeting.span, &result, &d_output, &sums).public()
        })
    }

    fn op_of(&self, Block { qkv: [q, k, _], .. }: Block) -> ops::Attention {
        let [heads, kv_heads] = [q, k].map(|tensor| tensor.shape()[1] / padded(self.op.key_dim));
        ops::Attention { heads, kv_heads, ..self.op }
    }

    fn meetings(&self, block: Block) -> Result<Vec<BlockPair<'_>>> {
        let (own, other) = (self.tokens.of_rank(block.queries_of)?, self.tokens.of_rank(block.keys_of)?);
        if let Some(tensor) = block.qkv.into_iter().find(|tensor| tensor.shape()[0] != own.rows()) {
            return Err(Error::failed(format!("a block takes a rank's {} rows, not {:?}", own.rows(), tensor.shape())));
        }
        let (parts, mut meetings) = (own.parts(), Vec::new());
        for (queries, keys) in (0..parts).flat_map(|queries| (0..parts).map(move |keys| (queries, keys))) {
            let offset = own.own(queries).checked_sub(other.own(keys)).map(|ahead| ahead * own.length);
            let in_reach = |offset: &usize| self.op.window.is_none_or(|window| offset + 1 < window + own.length);
            if let Some(offset) = offset.filter(in_reach) {
                let span = Span { queries: self.tokens.documents(own, queries, block.qkv[0].0.device())?, offset };
                meetings.push(BlockPair { parts, queries, keys, span });
            }
        }
        Ok(meetings)
    }
}

impl BlockPair<'_> {
    fn inputs(&self, [q, k, v]: [&Tensor; 3]) -> Result<AttentionInputs> {
        let (q, k, v) = (self.part(&q.0, self.queries)?, self.part(&k.0, self.keys)?, self.part(&v.0, self.keys)?);
        Ok(AttentionInputs { q, k, v })
    }

    fn result(&self, [o, log_sum]: [&kernels::Tensor; 2]) -> Result<ops::Attended> {
        Ok(ops::Attended { o: self.part(o, self.queries)?, log_sum: self.part(log_sum, self.queries)? })
    }

    fn part(&self, all: &kernels::Tensor, part: usize) -> Result<kernels::Tensor> {
        let rows = all.height() / self.parts;
        all.rows(part * rows..(part + 1) * rows).public()
    }
}
