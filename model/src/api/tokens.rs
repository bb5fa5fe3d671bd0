//! Where the tokens of a micro-batch are.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use primus_rt_kernels::Device;
use primus_rt_kernels::ops::Sequences;

use super::error::Public;
use super::{Error, Result};
use crate::tokens::ZigzagLayout;

/// Which tokens of a micro-batch each rank of the [context](primus_rt_collectives::Axis::Context) group has. Cheap to clone.
///
/// Every sequence is cut into equal *runs*, and a rank has the same runs of each. Its rows go run by run, and within
/// a run sequence by sequence. Without context parallelism rank 0 has the one run. ZigzagLayout may reach past the end of the
/// sequence, into padding: each such token is a document of its own, and adds nothing to the loss.
#[derive(Clone)]
pub struct Tokens(Rc<Placement>);

struct Placement {
    runs: ZigzagLayout,
    /// Of the whole micro-batch.
    positions: Vec<i32>,
    /// By run, once an exchange has asked for them.
    documents: Vec<OnceCell<Sequences>>,
}

impl Tokens {
    pub(crate) fn new(runs: ZigzagLayout, positions: &[i32]) -> Self {
        let documents = vec![OnceCell::new(); runs.count()];
        Self(Rc::new(Placement { runs, positions: positions.to_vec(), documents }))
    }

    /// How many sequences the micro-batch has.
    pub fn sequences(&self) -> usize {
        self.0.runs.sequences
    }

    /// The runs of a rank, in the order of its rows, each as the places of its tokens in a sequence.
    pub fn runs(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        let runs = self.of_rank(rank)?;
        Ok((0..runs.parts()).map(|part| runs.own(part) * runs.length..(runs.own(part) + 1) * runs.length).collect())
    }

    /// For each row of a rank, how many tokens of its document come before it. Nothing may be carried across a zero.
    pub fn positions(&self, rank: usize) -> Result<Vec<usize>> {
        Ok(self.of_rank(rank)?.take(&self.0.positions, 0).into_iter().map(|position| position as usize).collect())
    }

    pub(super) fn of_rank(&self, rank: usize) -> Result<ZigzagLayout> {
        let missing = || Error::failed(format!("the context group has no rank {rank}"));
        self.0.runs.of_rank(rank).ok_or_else(missing)
    }

    /// Those of one `part` of the rank that has these `runs`.
    pub(super) fn documents(&self, runs: ZigzagLayout, part: usize, device: &Device) -> Result<&Sequences> {
        let cell = &self.0.documents[runs.own(part)];
        if let Some(documents) = cell.get() {
            return Ok(documents);
        }
        let (positions, rows) = (runs.take(&self.0.positions, 0), runs.sequences * runs.length);
        let documents = Sequences::continuing(device, runs.length, &positions[part * rows..][..rows]).public()?;
        Ok(cell.get_or_init(|| documents))
    }
}
