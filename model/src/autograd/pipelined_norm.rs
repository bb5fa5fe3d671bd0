//! The residual add and norm between two tensor-parallel sublayers, run chunk by chunk.
//!
//! Run whole, the norm waits for one sublayer's last reduce-scatter, and the next sublayer then waits for its first
//! all-gather. In chunks, each of the two overlaps the other sublayer's GEMMs:
//!
//! ```text
//! collectives         │ scatter 0 │ gather 0 │ scatter 1 │ scatter 2 │ gather 1 │ gather 2
//! GEMMs       first 0 │ first 1   │ first 2  │ second 0                         │ second 1
//! ```
//!
//! A norm treats each token alone, so this changes no bit.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use primus_rt_kernels::Tensor;
use primus_rt_kernels::quantize::Fp8Rows;

use super::collective::WaitForOutput;
use super::ctx::Ctx;
use crate::error::{Error, Result};

/// Adds the next chunk of a sublayer's output to the stream, normalizes it, and starts its all-gather.
type NormalizeChunk = Box<dyn FnMut(Ctx, &Tensor) -> Result<Gathering>>;

/// A chunk's running all-gather, and this rank's rows in FP8 if it is their bytes that are gathered.
pub(crate) type Gathering = (WaitForOutput, Option<Fp8Rows>);

/// A norm whose input is still being reduce-scattered while its output is being all-gathered. Clones share it.
#[derive(Clone)]
pub(crate) struct PipelinedNorm {
    /// The stream's sum. It is complete once every chunk has been [taken](Self::take_gathering).
    pub sum: Tensor,
    /// The norm of the sum, for this rank's tokens. It is complete when the sum is.
    pub output: Tensor,
    chunks: Rc<RefCell<Chunks>>,
}

struct Chunks {
    normalize: NormalizeChunk,
    scattering: VecDeque<WaitForOutput>,
    gathering: VecDeque<Gathering>,
    /// The numbers of chunks that the first sublayer has pushed, and that the second has taken.
    pushed: usize,
    taken: usize,
}

impl PipelinedNorm {
    /// `normalize` must write each chunk's rows of `sum` and `output`.
    pub fn new(sum: Tensor, output: Tensor, normalize: NormalizeChunk) -> Self {
        let chunks = Chunks { normalize, scattering: VecDeque::new(), gathering: VecDeque::new(), pushed: 0, taken: 0 };
        Self { sum, output, chunks: Rc::new(RefCell::new(chunks)) }
    }

    /// Starts the reduce-scatter of the first sublayer's next chunk.
    pub fn push(&self, ctx: Ctx, reduce_scatter: impl FnOnce() -> Result<WaitForOutput>) -> Result<()> {
        let chunks = &mut *self.chunks.borrow_mut();
        // The second sublayer starts with the first chunk, whose all-gather must not queue behind other chunks.
        if chunks.pushed == 1 {
            chunks.advance(ctx)?;
        }
        chunks.pushed += 1;
        chunks.scattering.push_back(reduce_scatter()?);
        Ok(())
    }

    /// Waits for the reduce-scatters that have started, and starts those chunks' all-gathers. It is best called between
    /// two GEMMs, the first of which has hidden the reduce-scatters.
    pub fn advance(&self, ctx: Ctx) -> Result<()> {
        self.chunks.borrow_mut().advance(ctx)
    }

    /// The all-gather of the second sublayer's next chunk, for it to wait for.
    pub fn take_gathering(&self, ctx: Ctx) -> Result<Gathering> {
        let chunks = &mut *self.chunks.borrow_mut();
        // The first chunk's GEMM is what hides the last reduce-scatter.
        if chunks.taken > 0 || chunks.gathering.is_empty() {
            chunks.advance(ctx)?;
        }
        chunks.taken += 1;
        let next = chunks.gathering.pop_front();
        next.ok_or_else(|| Error::Misuse("a sublayer read more chunks than the one before it wrote".into()))
    }
}

impl Chunks {
    fn advance(&mut self, ctx: Ctx) -> Result<()> {
        while let Some(wait) = self.scattering.pop_front() {
            self.gathering.push_back((self.normalize)(ctx, &wait()?)?);
        }
        Ok(())
    }
}
