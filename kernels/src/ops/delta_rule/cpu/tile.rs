//! The small matrices of one chunk.

use std::ops::{Index, IndexMut, Range};

use bytemuck::{cast_slice, cast_slice_mut};

use super::CHUNK;
use crate::device::cpu::scalar::{NEGLIGIBLE, flush};
use crate::device::cpu::{Input, LANES, Lanes, Matrix, MatrixMut, Operand, Update, matmul};

/// A dense matrix of padded rows. Indexing gives a row.
#[derive(Clone)]
pub(super) struct Tile {
    values: Vec<Lanes>,
    shape: [usize; 2],
}

impl Tile {
    #[inline(always)]
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![Lanes::ZERO; rows * cols / LANES], shape: [rows, cols] }
    }

    /// One head's columns of some tokens, and rows of zeros to fill a chunk.
    #[inline(always)]
    pub fn gather(input: &Input, tokens: Range<usize>, head: usize, width: usize) -> Self {
        let mut tile = Self::zeros(CHUNK, width);
        for (i, token) in tokens.enumerate() {
            tile[i].copy_from_slice(&input.lanes(token)[head * width / LANES..][..width / LANES]);
        }
        tile
    }

    /// A copy with columns of zeros added, up to `width`.
    #[inline(always)]
    pub fn widened(&self, width: usize) -> Self {
        let mut tile = Self::zeros(self.shape[0], width);
        (0..self.shape[0]).for_each(|row| tile[row][..self.vectors()].copy_from_slice(&self[row]));
        tile
    }

    /// Zeroes the values that have decayed to nearly nothing, before they become subnormal and slow.
    #[inline(always)]
    pub fn flush(&mut self) {
        for values in &mut self.values {
            *values = values.map(|value| flush(value, NEGLIGIBLE));
        }
    }

    pub fn matmul(a: Operand, b: Operand) -> Self {
        let mut tile = Self::zeros(a.shape()[0], b.shape()[1]);
        tile.update(Update::Set, a, b);
        tile
    }

    pub fn update(&mut self, update: Update, a: Operand, b: Operand) {
        let out = MatrixMut::new(cast_slice_mut(&mut self.values), self.shape, self.shape[1]);
        matmul(out, update, a, b);
    }

    pub fn plain(&self) -> Operand<'_> {
        self.matrix().plain()
    }

    pub fn transposed(&self) -> Operand<'_> {
        self.matrix().transposed()
    }

    /// The elementwise product.
    #[inline(always)]
    pub fn times(&self, other: &Self) -> Self {
        let mut product = self.clone();
        for (value, &factor) in product.values.iter_mut().zip(&other.values) {
            *value *= factor;
        }
        product
    }

    /// Multiplies each row by its factor.
    #[inline(always)]
    pub fn scale_rows(&mut self, factors: &[f32]) {
        for (i, &factor) in factors.iter().enumerate() {
            self[i].iter_mut().for_each(|value| *value *= factor);
        }
    }

    pub fn width(&self) -> usize {
        self.shape[1]
    }

    /// The number of [`Lanes`] in a row.
    #[inline(always)]
    pub fn vectors(&self) -> usize {
        self.shape[1] / LANES
    }

    #[inline(always)]
    pub fn scalars(&self, row: usize) -> &[f32] {
        cast_slice(&self[row])
    }

    #[inline(always)]
    pub fn scalars_mut(&mut self, row: usize) -> &mut [f32] {
        cast_slice_mut(&mut self[row])
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(cast_slice(&self.values), self.shape, self.shape[1])
    }
}

impl Index<usize> for Tile {
    type Output = [Lanes];

    #[inline(always)]
    fn index(&self, row: usize) -> &[Lanes] {
        &self.values[row * self.vectors()..][..self.vectors()]
    }
}

impl IndexMut<usize> for Tile {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [Lanes] {
        let vectors = self.vectors();
        &mut self.values[row * vectors..][..vectors]
    }
}
