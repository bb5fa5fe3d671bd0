//! The memory layout of MXFP8 block scales, which differs between the vendors' tensor cores.

use super::BLOCK;
use crate::Device;
use crate::device::gpu::Vendor;

/// The number of rows, and of columns, whose scales make one tile.
const TILE: usize = 128;

/// The order of the E8M0 bytes, one for each block of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleLayout {
    /// Blackwell's layout: row-major tiles. Each has four scales of 128 rows, with rows that are 32 apart side by side.
    Tiles,
    /// gfx950's layout: row-major.
    Rows,
}

impl ScaleLayout {
    pub fn on(device: &Device) -> Self {
        if device.limits().vendor == Vendor::Amd { Self::Rows } else { Self::Tiles }
    }

    /// The shape to which a matrix's elements are padded.
    pub fn padded(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Tiles => [rows, cols.next_multiple_of(BLOCK)],
            Self::Rows => [rows.next_multiple_of(16), cols.next_multiple_of(TILE)],
        }
    }

    /// The number of scales that a GEMM reads for a matrix of this shape.
    pub fn len(self, [rows, cols]: [usize; 2]) -> usize {
        self.place(cols, if self == Self::Tiles { rows.next_multiple_of(TILE) } else { rows }, 0)
    }

    /// Where the scale of a `block` of a `row` lies, for a matrix of `cols` columns.
    pub fn place(self, cols: usize, row: usize, block: usize) -> usize {
        if self == Self::Rows {
            return row * (cols / BLOCK) + block;
        }
        let tile = row / TILE * cols.div_ceil(TILE) + block / 4;
        tile * TILE * 4 + row % 32 * 16 + row % TILE / 32 * 4 + block % 4
    }
}
