//! Attention over a sequence that is sharded over context-parallel ranks.

use primus_rt_kernels::ops::{self, AttentionInputs};
use primus_rt_kernels::padded;

use super::error::Public;
use super::{Error, Result, Tape, Tensor, Tokens, Var};
use crate::autograd;
use crate::contiguous::dense_as;
use crate::nn::{self, TokenInfo};
use crate::parallel::BlockwiseAttention;

/// How attention's queries meet the keys of other ranks: `parallel.context_exchange`.
///
/// It serves every attention and MLA layer whenever `ring * ulysses` is above 1.
pub trait ContextExchange: Send + Sync {
    /// From this rank's `[q, k, v]`, the output of its queries over the whole sequence.
    ///
    /// Move tensors with any [`Group`](super::Group), compute with `attention`, and [record](Tape::record) the
    /// backward.
    fn attend(&self, t: &mut Tape, qkv: [Var; 3], attention: &Attention) -> Result<Var>;
}

/// Adapts a user's context exchange to the trait that the attention op calls.
pub(super) struct CustomExchange<E>(pub E);

impl<E: ContextExchange> nn::ContextExchange for CustomExchange<E> {
    fn attend(
        &self,
        t: &mut autograd::Tape,
        qkv: [autograd::Var; 3],
        op: ops::Attention,
        tokens: &TokenInfo,
    ) -> crate::Result<autograd::Var> {
        let shape = [qkv[0].value.height(), op.heads * padded(op.value_dim)];
        Tape::run(t, tokens, qkv[0].value.dtype(), |t| {
            t.is_in_exchange = true;
            let attention = Attention { op, tokens: t.tokens()? };
            self.0.attend(t, qkv.map(Var), &attention)?.expect_shape(shape, "a context exchange")
        })
    }
}

/// One layer's attention, to be computed a [`Block`] at a time by the built-in kernels. Cheap to clone.
///
/// It knows the layer's scale and window, and where every rank's tokens and documents lie.
#[derive(Clone)]
pub struct Attention {
    op: ops::Attention,
    tokens: Tokens,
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

/// The running result of some queries over the keys that they have attended to so far.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attended {
    /// `[queries, heads × value width]`. It must be f32 while keys are added; the backward wants the inputs' dtype.
    pub output: Tensor,
    /// F32 `[queries, heads]`: the log-sum-exp (LSE) of the scores.
    pub log_sum: Tensor,
}

impl Attention {
    /// The number of query heads on this rank. Head `h` reads the key and value head `h / (heads / kv_heads)`.
    pub fn heads(&self) -> usize {
        self.op.heads
    }

    /// The number of key and value heads on this rank.
    pub fn kv_heads(&self) -> usize {
        self.op.kv_heads
    }

    /// The placement of the tokens on the ranks.
    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    /// The running result of `q` before it has attended to any key.
    pub fn begin(&self, q: &Tensor) -> Result<Attended> {
        let ops::Attended { o, lse } = BlockwiseAttention::empty_result(self.op, &q.0).public()?;
        Ok(Attended { output: Tensor(o), log_sum: Tensor(lse) })
    }

    /// Merges the block's keys into `attended`, which is complete once it has seen each rank's keys, in any order.
    ///
    /// Keys that come later, or lie outside the window or the document, are masked or skipped.
    pub fn forward(&self, block: Block, attended: &Attended) -> Result<()> {
        let running = ops::Attended { o: attended.output.0.clone(), lse: attended.log_sum.0.clone() };
        self.blockwise(block)?.forward(&kernel_inputs(block.qkv), &running).public()
    }

    /// Adds the block's contribution to the f32 `gradients` of its q, k and v. `attended` is the complete result.
    pub fn backward(
        &self,
        block: Block,
        attended: &Attended,
        d_output: &Tensor,
        gradients: [&Tensor; 3],
    ) -> Result<()> {
        let o = dense_as(&attended.output.0, block.qkv[0].0.dtype()).public()?;
        let out = ops::Attended { o, lse: attended.log_sum.0.clone() };
        self.blockwise(block)?
            .backward(&kernel_inputs(block.qkv), &out, &d_output.0, &kernel_inputs(gradients))
            .public()
    }

    fn blockwise(&self, block: Block) -> Result<BlockwiseAttention<'_>> {
        let placement = &self.tokens.0;
        let queries = placement.of_rank(block.queries_of).public()?;
        let keys = placement.of_rank(block.keys_of).public()?;
        let rows = queries.rows();
        if let Some(tensor) = block.qkv.into_iter().find(|tensor| tensor.shape()[0] != rows) {
            return Err(Error::failed(format!("a block takes a rank's {rows} rows, not {:?}", tensor.shape())));
        }
        let [q, k, _] = block.qkv;
        let [heads, kv_heads] = [q, k].map(|tensor| tensor.shape()[1] / padded(self.op.key_dim));
        let op = ops::Attention { heads, kv_heads, ..self.op };
        BlockwiseAttention::new(op, queries, keys, |part| placement.documents(queries, part, q.0.device())).public()
    }
}

fn kernel_inputs([q, k, v]: [&Tensor; 3]) -> AttentionInputs {
    AttentionInputs { q: q.0.clone(), k: k.0.clone(), v: v.0.clone() }
}
