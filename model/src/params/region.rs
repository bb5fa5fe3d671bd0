//! Pieces of whole tensors: how state is named outside this crate, whatever the layout.

use std::ops::Range;

use rayon::prelude::*;

/// A box of a whole, unpadded tensor, which is seen as a matrix: its last axis is the columns and the rest are rows.
///
/// The values of a region go row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The tensor's name.
    pub name: String,
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    /// The rows in the box.
    pub rows: Range<usize>,
    /// The columns in the box.
    pub columns: Range<usize>,
}

impl Region {
    /// All of a tensor.
    pub fn whole(name: &str, shape: &[usize]) -> Self {
        let (columns, leading) = shape.split_last().unwrap_or((&1, &[]));
        Self { name: name.to_owned(), shape: shape.to_vec(), rows: 0..leading.iter().product(), columns: 0..*columns }
    }

    /// How many values the box holds.
    pub fn elements(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// Makes the values in parallel. `fill` gets a row of the box, and its first element's index in the whole tensor.
    pub(crate) fn tabulate(&self, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let width = self.shape.last().unwrap_or(&1);
        let mut values = vec![0.0; self.elements()];
        let rows = values.par_chunks_mut(self.columns.len().max(1)).zip(self.rows.clone());
        rows.for_each(|(values, row)| fill(row * width + self.columns.start, values));
        values
    }
}
