//! Every context rank's tokens and document boundaries, for the sublayers and context exchanges that users write.

use std::cell::OnceCell;

use primus_rt_kernels::Device;
use primus_rt_kernels::ops::Sequences;

use super::zigzag::ZigzagLayout;
use crate::error::{Error, Result};

/// Where all the tokens and documents of one micro-batch lie among the ranks of the context group.
pub(crate) struct TokenPlacement {
    pub zigzag: ZigzagLayout,
    /// Each token's position in its document, for the whole micro-batch.
    positions: Vec<i32>,
    /// The document boundaries in each run of consecutive tokens, uploaded when they are first asked for.
    documents: Vec<OnceCell<Sequences>>,
}

impl TokenPlacement {
    pub fn new(zigzag: ZigzagLayout, positions: &[i32]) -> Self {
        Self { zigzag, positions: positions.to_vec(), documents: vec![OnceCell::new(); zigzag.runs()] }
    }

    /// The zigzag layout as this `rank` of the context group sees it.
    pub fn of_rank(&self, rank: usize) -> Result<ZigzagLayout> {
        self.zigzag.of_rank(rank).ok_or_else(|| Error::failed(format!("the context group has no rank {rank}")))
    }

    /// The position in its document of each row of `rank`.
    pub fn positions(&self, rank: ZigzagLayout) -> Vec<i32> {
        rank.select(&self.positions, 0)
    }

    /// The document boundaries in one `part` of `rank`, on the device.
    pub fn documents(&self, rank: ZigzagLayout, part: usize, device: &Device) -> Result<&Sequences> {
        let cell = &self.documents[rank.run_of(part)];
        if let Some(documents) = cell.get() {
            return Ok(documents);
        }
        let rows = rank.sequences * rank.run_length;
        let documents = Sequences::continuing(device, rank.run_length, &self.positions(rank)[part * rows..][..rows])?;
        Ok(cell.get_or_init(|| documents))
    }
}
