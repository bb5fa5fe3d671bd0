//! The chunks of tokens in which a tensor-parallel linear layer overlaps its collectives with its GEMMs.
//!
//! A chunk is the same range of every rank's own tokens, rank after rank. So it takes one all-gather or reduce-scatter,
//! which runs beside the GEMMs of other chunks:
//!
//! ```text
//! collectives   gather 0 │ gather 1 │ gather 2 │ scatter 0 │       │ scatter 1 │     │ scatter 2
//! GEMMs                  │ chunk 0             │ chunk 1           │ chunk 2         │
//! ```
//!
//! The first gather and the last scatter are the hardest to hide, so those two chunks are the small ones. Between
//! sublayers a [pipelined norm](crate::autograd::PipelinedNorm) hides them too. The chunks depend on the shapes alone,
//! so turning overlap off changes no bit.

use std::ops::Range;

use primus_rt_collectives::Group;
use primus_rt_kernels::{Tensor, ops};

use super::row_collectives::{PendingRows, all_gather_rows, reduce_scatter_rows};
use crate::contiguous::dense_as;
use crate::error::{Error, Result};

/// Chunks start at multiples of this many of a rank's tokens, so that MXFP8's blocks are those of one rank.
const ALIGNMENT: usize = 32;
/// The fewest tokens in a chunk that keep a GPU's GEMMs efficient.
const MIN_GPU_TOKENS: usize = 1024;

/// Which tokens a linear layer's input or output holds. It and its gradient are read and written chunk by chunk.
#[derive(Clone)]
pub(crate) enum TokenLayout {
    /// The tokens that the GEMM works on, as one chunk.
    Local,
    /// This rank's share. Reading a chunk is an all-gather, and writing one a reduce-scatter.
    Sharded(Group),
    /// All of the group's tokens, in order. Reading or writing a chunk is a copy.
    Gathered(Group),
}

impl TokenLayout {
    pub fn is_sharded(&self) -> bool {
        matches!(self, Self::Sharded(_))
    }

    /// The numbers of rows of the chunks of `x`.
    pub fn heights(&self, x: &Tensor) -> Vec<usize> {
        let ranks = self.group().map_or(1, Group::size);
        self.ranges(x).iter().map(|range| ranks * range.len()).collect()
    }

    /// Starts reading every chunk of `x`.
    pub fn read(&self, x: &Tensor) -> Result<Vec<PendingRows>> {
        let ranges = self.ranges(x);
        match self {
            Self::Sharded(group) => ranges.into_iter().map(|own| all_gather_rows(group, &x.rows(own)?)).collect(),
            Self::Gathered(group) if ranges.len() > 1 => {
                let x = dense_as(x, x.dtype())?;
                let select = |own: Range<usize>| {
                    let chunk = Tensor::empty(x.device(), x.dtype(), group.size() * own.len(), x.width())?;
                    ops::copy(&of_each_rank(&x, group, own.clone())?, &of_each_rank(&chunk, group, 0..own.len())?)?;
                    Ok(PendingRows::Ready(chunk))
                };
                ranges.into_iter().map(select).collect()
            }
            _ => Ok(vec![PendingRows::Ready(x.clone())]),
        }
    }

    /// Starts writing one chunk, which it may overwrite.
    pub fn write(&self, chunk: Tensor) -> Result<PendingRows> {
        match self {
            Self::Sharded(group) => reduce_scatter_rows(group, chunk),
            _ => Ok(PendingRows::Ready(chunk)),
        }
    }

    /// Waits for all the chunks that were [written](Self::write), and returns the tensor that they make up.
    pub fn join(&self, mut chunks: Vec<PendingRows>) -> Result<Tensor> {
        let Some(group) = self.group().filter(|_| chunks.len() > 1) else {
            return chunks.pop().ok_or_else(|| Error::Misuse("a tensor has no chunk".into()))?.wait();
        };
        let chunks = chunks.into_iter().map(PendingRows::wait_for_view).collect::<Result<Vec<_>>>()?;
        let height = chunks.iter().map(Tensor::height).sum();
        let whole = Tensor::empty(chunks[0].device(), chunks[0].dtype(), height, chunks[0].width())?;
        for (chunk, own) in chunks.iter().zip(self.ranges(&whole)) {
            match self {
                Self::Gathered(_) => {
                    ops::copy(&of_each_rank(chunk, group, 0..own.len())?, &of_each_rank(&whole, group, own)?)?
                }
                _ => ops::copy(chunk, &whole.rows(own)?)?,
            }
        }
        Ok(whole)
    }

    fn group(&self) -> Option<&Group> {
        match self {
            Self::Local => None,
            Self::Sharded(group) | Self::Gathered(group) => Some(group),
        }
    }

    /// The range of a rank's own tokens in each chunk of `x`: about a quarter, a half and a quarter, or else all.
    fn ranges(&self, x: &Tensor) -> Vec<Range<usize>> {
        let ranks = self.group().map_or(1, Group::size);
        let own = if self.is_sharded() { x.height() } else { x.height() / ranks };
        let quarter = own / 4 / ALIGNMENT * ALIGNMENT;
        // The CPU gains nothing from chunks, and takes them so that it tests what a GPU runs.
        let min_tokens = if x.device().is_cpu() { 1 } else { MIN_GPU_TOKENS };
        let last = (own - quarter) / ALIGNMENT * ALIGNMENT;
        let edges: &[usize] =
            if ranks > 1 && ranks * quarter >= min_tokens { &[0, quarter, last, own] } else { &[0, own] };
        edges.windows(2).map(|edges| edges[0]..edges[1]).collect()
    }
}

/// A view of the same `rows` of each rank's part of `all`, with one row for each rank.
fn of_each_rank(all: &Tensor, group: &Group, rows: Range<usize>) -> Result<Tensor> {
    let width = all.width();
    Ok(all.reshape(group.size(), all.len() / group.size())?.columns(rows.start * width..rows.end * width)?)
}
