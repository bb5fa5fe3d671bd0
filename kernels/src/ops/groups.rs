//! Which rows belong to which expert.

use std::ops::Range;

use crate::device::gpu::{Source, source};
use crate::{Result, Tensor};

pub(crate) const GROUPS_HEADER: Source = source!("groups.cuh");

/// Consecutive ranges of rows, one for each expert. Any may be empty. Only the device knows their lengths.
#[derive(Clone)]
pub struct Groups {
    /// Each expert's first row, and then `rows`, as I32 `[experts + 1, 1]`.
    pub(crate) offsets: Tensor,
    pub(crate) rows: usize,
}

impl Groups {
    pub(crate) fn experts(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The number of tile indices that `groups.cuh` uses for tiles of `height` rows, the idle ones included.
    pub(crate) fn tiles(&self, height: usize) -> usize {
        self.rows / height + self.experts()
    }

    /// Each expert's rows. It waits for the device.
    pub(crate) fn ranges(&self) -> Result<Vec<Range<usize>>> {
        Ok(self.offsets.to_i32()?.windows(2).map(|ends| ends[0] as usize..ends[1] as usize).collect())
    }
}
