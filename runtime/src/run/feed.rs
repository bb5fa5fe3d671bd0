//! Training batches, read one step ahead.

use primus_rt_data::{Batch, Cursor, Prefetcher};

use crate::session::Session;
use crate::together::Together;
use crate::{Error, Result};

/// A step's data.
pub(crate) struct Portion {
    /// This rank's sequences.
    pub batch: Batch,
    /// The counted targets of all ranks.
    pub targets: u64,
    pub cursor_after: Cursor,
}

pub(crate) struct Feed {
    batches: Prefetcher<(Batch, Cursor)>,
    counts_targets: bool,
}

impl Feed {
    /// Starts reading at `cursor`. Every rank must call it.
    pub fn start(session: &Session, cursor: &Cursor) -> Result<(Self, Portion)> {
        let batches = session.inputs.data.train_batches(cursor, session.rows())?;
        let mut feed = Self { batches, counts_targets: session.counts_targets() };
        let first = session.world().agree_on_input(feed.read())?;
        let targets = session.world().all_gather_values(&first.targets)?.iter().sum();
        Ok((feed, Portion { targets, ..first }))
    }

    /// The next portion, whose `targets` are as yet this rank's share.
    pub fn read(&mut self) -> Result<Portion> {
        let (batch, cursor_after) =
            self.batches.next().ok_or_else(|| Error::failed("the training data has ended"))??;
        let targets = if self.counts_targets { batch.counted_targets() as u64 } else { 0 };
        Ok(Portion { targets, batch, cursor_after })
    }
}
