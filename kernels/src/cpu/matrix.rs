//! Borrowed f32 matrices, and their products.

use gemm::Parallelism;

/// Rows that are `stride` apart in `values`, which ends with the last of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Strided<Values> {
    values: Values,
    rows: usize,
    cols: usize,
    stride: usize,
}

pub(crate) type Matrix<'a> = Strided<&'a [f32]>;
pub(crate) type MatrixMut<'a> = Strided<&'a mut [f32]>;

impl<Values: AsRef<[f32]>> Strided<Values> {
    #[inline]
    pub fn new(values: Values, [rows, cols]: [usize; 2], stride: usize) -> Self {
        let stride = if cols == 0 { 0 } else { stride };
        let len = rows.checked_sub(1).map_or(0, |last| last * stride + cols);
        assert!(cols <= stride && values.as_ref().len() == len, "the values do not form [{rows}, {cols}]");
        Self { values, rows, cols, stride }
    }

    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }
}

impl<'a> Matrix<'a> {
    #[inline]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.cols]
    }

    pub fn operand(self, transposed: bool) -> Operand<'a> {
        let (mut shape, mut steps) = (self.shape(), [self.stride as isize, 1]);
        if transposed {
            shape.reverse();
            steps.reverse();
        }
        Operand { values: self.values, shape, steps }
    }
}

impl<'a> MatrixMut<'a> {
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.cols]
    }

    /// All the values of a dense matrix.
    pub fn into_values(self) -> &'a mut [f32] {
        self.values
    }

    pub fn into_rows(self) -> impl Iterator<Item = &'a mut [f32]> {
        self.values.chunks_mut(self.stride.max(1)).map(move |row| &mut row[..self.cols])
    }

    /// Takes off the first `rows` rows, or as many as there are.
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

/// A factor of a product: a [`Matrix`], perhaps transposed.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    /// From row to row, and from column to column.
    steps: [isize; 2],
}

impl Operand<'_> {
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }
}

/// What a product does to its target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Update {
    Set,
    Add,
    Subtract,
}

/// Updates `out` with `a b`. The order of each sum depends on the shapes, not on `threads`.
pub(crate) fn multiply(out: MatrixMut, update: Update, a: Operand, b: Operand, threads: Parallelism) {
    let ([rows, cols], depth) = (out.shape(), a.shape[1]);
    assert_eq!([a.shape, b.shape], [[rows, depth], [depth, cols]], "the factors do not fit their product");
    let sign = if update == Update::Subtract { -1.0 } else { 1.0 };
    // SAFETY: the shapes agree, and `Strided::new` saw that each slice holds all its rows without overlap.
    // `out` is borrowed mutably, so it is apart from the factors.
    unsafe {
        gemm::gemm(
            rows,
            cols,
            depth,
            out.values.as_mut_ptr(),
            1,
            out.stride as isize,
            update != Update::Set,
            a.values.as_ptr(),
            a.steps[1],
            a.steps[0],
            b.values.as_ptr(),
            b.steps[1],
            b.steps[0],
            1.0,
            sign,
            false,
            false,
            false,
            threads,
        );
    }
}
