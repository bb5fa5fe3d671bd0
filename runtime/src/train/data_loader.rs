//! Training batches, read one step ahead.

use primus_rt_data::{Batch, Cursor, Prefetcher};

use crate::consensus::Consensus;
use crate::setup::Session;
use crate::{Error, Result};

/// This rank's data for one step.
pub struct StepBatch {
    /// This rank's sequences.
    pub batch: Batch,
    /// The number of counted targets on all ranks.
    pub(crate) targets: u64,
    /// The position in the data after this step.
    pub(crate) cursor_after: Cursor,
}

/// This rank's stream of training batches, which a background thread prefetches.
pub struct DataLoader {
    batches: Prefetcher<(Batch, Cursor)>,
    counts_targets: bool,
}

impl DataLoader {
    /// Starts reading at `cursor`, and returns the first batch too. Every rank must call it.
    pub fn start(session: &Session, cursor: &Cursor) -> Result<(Self, StepBatch)> {
        let batches = session.inputs.data.train_batches(cursor, session.rows())?;
        let mut loader = Self { batches, counts_targets: session.counts_targets() };
        let first = session.world().agree_on_input(loader.read())?;
        let targets = session.world().all_gather_values(&first.targets)?.iter().sum();
        Ok((loader, StepBatch { targets, ..first }))
    }

    /// Reads the next batch. Its `targets` count only this rank's share, which the caller must sum over the ranks.
    pub fn read(&mut self) -> Result<StepBatch> {
        let (batch, cursor_after) =
            self.batches.next().ok_or_else(|| Error::failed("the training data has ended"))??;
        let targets = if self.counts_targets { batch.counted_targets() as u64 } else { 0 };
        Ok(StepBatch { targets, batch, cursor_after })
    }
}
