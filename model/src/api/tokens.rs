//! Where the tokens of a micro-batch are.

use std::ops::Range;
use std::rc::Rc;

use super::Result;
use super::error::Public;
use crate::parallel::TokenPlacement;

/// Which tokens of a micro-batch each rank of the [context](primus_rt_collectives::Axis::Context) group has. Cheap to
/// clone.
///
/// Every sequence is split into equal *runs* of consecutive tokens, and a rank has the same runs of each. Its rows are
/// ordered by run, then by sequence. Without context parallelism rank 0 has the only run. Runs may reach past the end
/// of the sequence, into padding: each such token is a document of its own, and adds nothing to the loss.
#[derive(Clone)]
pub struct Tokens(pub(super) Rc<TokenPlacement>);

impl Tokens {
    /// The number of sequences in the micro-batch.
    pub fn sequences(&self) -> usize {
        self.0.zigzag.sequences
    }

    /// The runs of a `rank`, in the order of its rows. Each is a range of token indices within a sequence.
    pub fn runs(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        let zigzag = self.0.of_rank(rank).public()?;
        let runs = (0..zigzag.parts()).map(|part| zigzag.run_of(part));
        Ok(runs.map(|run| run * zigzag.run_length..(run + 1) * zigzag.run_length).collect())
    }

    /// The position in its document of each row of a `rank`. A zero starts a new document, which must see nothing
    /// before.
    pub fn positions(&self, rank: usize) -> Result<Vec<usize>> {
        Ok(self.0.positions(self.0.of_rank(rank).public()?).into_iter().map(|position| position as usize).collect())
    }
}
