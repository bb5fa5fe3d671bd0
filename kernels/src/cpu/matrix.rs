//! Borrowed f32 matrices.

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
    #[inline(always)]
    pub fn new(values: Values, [rows, cols]: [usize; 2], stride: usize) -> Self {
        let stride = if cols == 0 { 0 } else { stride };
        let len = rows.checked_sub(1).map_or(0, |last| last * stride + cols);
        assert!(cols <= stride && values.as_ref().len() == len, "the values do not form [{rows}, {cols}]");
        Self { values, rows, cols, stride }
    }

    #[inline(always)]
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Everything from the first element to the last.
    pub fn into_values(self) -> Values {
        self.values
    }
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.cols]
    }
}

impl<'a> MatrixMut<'a> {
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.cols]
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
