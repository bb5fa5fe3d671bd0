//! Borrowed f32 matrices.

use std::ops::Range;

/// A row-major matrix whose rows are `stride` apart in `values`, which ends with the last row.
#[derive(Clone, Copy, Default)]
pub(crate) struct Strided<Values> {
    values: Values,
    rows: usize,
    cols: usize,
    stride: usize,
}

pub(crate) type Matrix<'a> = Strided<&'a [f32]>;
pub(crate) type MatrixMut<'a> = Strided<&'a mut [f32]>;

/// Parts of rows of an output, which one task writes.
pub(crate) type Rows<'a> = Vec<&'a mut [f32]>;

impl<Values: AsRef<[f32]>> Strided<Values> {
    #[inline(always)]
    pub fn new(values: Values, [rows, cols]: [usize; 2], stride: usize) -> Self {
        let stride = if cols == 0 { 0 } else { stride };
        let len = rows.checked_sub(1).map_or(0, |last| last * stride + cols);
        assert!(cols <= stride && values.as_ref().len() == len, "the values do not form [{rows}, {cols}]");
        Self { values, rows, cols, stride }
    }

    pub fn dense(values: Values, cols: usize) -> Self {
        let rows = values.as_ref().len() / cols;
        Self::new(values, [rows, cols], cols)
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The values from the first element to the last, with any gaps between the rows.
    pub fn into_values(self) -> Values {
        self.values
    }
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.cols]
    }

    /// A view of some rows, of which there must be at least one.
    pub fn rows(self, rows: Range<usize>) -> Self {
        let values = &self.values[rows.start * self.stride..(rows.end - 1) * self.stride + self.cols];
        Self::new(values, [rows.len(), self.cols], self.stride)
    }

    /// The columns of one head.
    pub fn head(self, head: usize, width: usize) -> Self {
        let end = self.values.len() - self.cols + (head + 1) * width;
        Self::new(&self.values[head * width..end], [self.rows, width], self.stride)
    }
}

impl<'a> MatrixMut<'a> {
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.cols]
    }

    /// Cuts the matrix into a part for each head of the first range of rows in `runs`, then for each head of the
    /// second, and so on. The ranges cover all rows.
    pub fn split_heads(self, runs: &[Range<usize>], heads: usize) -> Vec<Rows<'a>> {
        let mut rows = self.values.chunks_mut(self.stride);
        let mut parts = Vec::new();
        for run in runs {
            let first = parts.len();
            parts.resize_with(first + heads, || Vec::with_capacity(run.len()));
            for row in rows.by_ref().take(run.len()) {
                parts[first..]
                    .iter_mut()
                    .zip(row.chunks_mut(self.cols / heads))
                    .for_each(|(part, head)| part.push(head));
            }
        }
        parts
    }

    /// Splits off the first `rows` rows, or as many as there are.
    pub fn split_off(&mut self, rows: usize) -> Self {
        if rows >= self.rows {
            return std::mem::take(self);
        }
        let (front, back) = std::mem::take(&mut self.values).split_at_mut(rows * self.stride);
        let len = front.len().saturating_sub(self.stride - self.cols);
        *self = Self::new(back, [self.rows - rows, self.cols], self.stride);
        Self::new(&mut front[..len], [rows, self.cols], self.stride)
    }
}
