//! Pieces of whole tensors: how state is named outside this crate, whatever the layout.

use std::ops::Range;

use rayon::prelude::*;

/// A value that is kept for each element of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// The weights at their most precise: the f32 master weights, where there are any.
    Weights,
    /// The step's unclipped gradient, from its reduction until the update.
    Gradient,
    /// The optimizer's state of this name.
    Optimizer(&'static str),
}

/// A rectangle of a whole, unpadded tensor, which is seen as a matrix: its last axis is the columns and the rest are
/// rows.
///
/// The values of a region go row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The tensor's name.
    pub name: String,
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    /// The rows in the region.
    pub rows: Range<usize>,
    /// The columns in the region.
    pub columns: Range<usize>,
}

impl Region {
    /// The region that covers a whole tensor.
    pub fn whole(name: &str, shape: &[usize]) -> Self {
        let (columns, leading) = shape.split_last().unwrap_or((&1, &[]));
        Self { name: name.to_owned(), shape: shape.to_vec(), rows: 0..leading.iter().product(), columns: 0..*columns }
    }

    /// The number of values in the region.
    pub fn elements(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// Computes the region's values in parallel. `fill` gets each row, and the index in the tensor of that row's first
    /// element.
    pub(crate) fn tabulate(&self, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let width = self.shape.last().unwrap_or(&1);
        let mut values = vec![0.0; self.elements()];
        let rows = values.par_chunks_mut(self.columns.len().max(1)).zip(self.rows.clone());
        rows.for_each(|(values, row)| fill(row * width + self.columns.start, values));
        values
    }
}
