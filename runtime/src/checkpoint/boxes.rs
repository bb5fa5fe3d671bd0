//! A tensor as the manifest lists it: boxes of rows and columns, each stored somewhere in a shard file.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::file::{Checksum, StoredFile};

/// A whole, unpadded tensor, seen as a matrix whose columns are its last axis.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredTensor {
    dtype: StoredType,
    pub shape: Vec<usize>,
    /// The boxes, which cover the tensor without overlap.
    pub boxes: Vec<StoredBox>,
    /// For each box, the furthest row that it or an earlier box reaches.
    #[serde(skip)]
    reach: Vec<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum StoredType {
    F32,
}

/// A range of a tensor's rows and columns, and where its values are stored.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredBox {
    /// The first row, and one past the last. `columns` has the same form.
    pub rows: [usize; 2],
    pub columns: [usize; 2],
    /// An index into the manifest's files.
    pub file: usize,
    /// The byte of that file at which the box's values begin.
    pub offset: u64,
    pub checksum: Checksum,
}

impl StoredTensor {
    pub fn new(shape: Vec<usize>) -> Self {
        Self { dtype: StoredType::F32, shape, boxes: Vec::new(), reach: Vec::new() }
    }

    /// Sorts the boxes for [`Self::boxes_near`]. Returns `None` unless they cover the tensor and lie within `files`.
    pub fn index(&mut self, files: &[StoredFile]) -> Option<()> {
        let (&width, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        let height = leading.iter().try_fold(1, |rows: usize, &axis| rows.checked_mul(axis))?;
        let mut bytes_left = height.checked_mul(width)?.checked_mul(size_of::<f32>())? as u64;
        let mut print_left = fingerprint([0, height], [0, width]);
        for piece in &self.boxes {
            let is_within = |[first, end]: [usize; 2], size| first <= end && end <= size;
            (is_within(piece.rows, height) && is_within(piece.columns, width)).then_some(())?;
            (piece.offset.checked_add(piece.bytes())? <= files.get(piece.file)?.bytes).then_some(())?;
            bytes_left = bytes_left.checked_sub(piece.bytes())?;
            print_left = print_left.wrapping_sub(fingerprint(piece.rows, piece.columns));
        }
        self.boxes.sort_by_key(|piece| (piece.rows, piece.columns));
        let reach = self.boxes.iter().scan(0, |furthest: &mut usize, piece| {
            *furthest = piece.rows[1].max(*furthest);
            Some(*furthest)
        });
        self.reach = reach.collect();
        (bytes_left == 0 && print_left == 0).then_some(())
    }

    /// The shortest slice of the stored boxes (rectangles of the tensor) that includes every box which overlaps `rows`.
    pub fn boxes_near(&self, rows: &Range<usize>) -> &[StoredBox] {
        let later = &self.boxes[self.reach.partition_point(|&end| end <= rows.start)..];
        &later[..later.partition_point(|piece| piece.rows[0] < rows.end)]
    }
}

/// The sum of a pseudo-random number for each element of a box. The fingerprints of boxes add up to their tensor's if
/// they cover each element once, and otherwise almost never.
fn fingerprint(rows: [usize; 2], columns: [usize; 2]) -> u64 {
    let side = |ends: [usize; 2], axis: usize| {
        let [first, end] = ends.map(|index| xxh3_64(bytemuck::bytes_of(&[axis, index])));
        end.wrapping_sub(first)
    };
    side(rows, 0).wrapping_mul(side(columns, 1))
}

impl StoredBox {
    pub fn rows(&self) -> Range<usize> {
        self.rows[0]..self.rows[1]
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns[0]..self.columns[1]
    }

    pub fn bytes(&self) -> u64 {
        (self.rows().len() * self.columns().len() * size_of::<f32>()) as u64
    }
}
