//! Tensors, and views of them.

use std::ops::Range;
use std::sync::Arc;

use crate::device::storage::Storage;
use crate::{DType, Device, Error, Result};

/// A row-major matrix on a device; a vector is one row. Clones and views share its memory.
///
/// Activations are `[tokens, channels]`, with heads side by side, which is all that the fused ops need.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    dtype: DType,
    rows: usize,
    cols: usize,
    /// The first element's index in the storage. It counts elements, as the row stride does.
    offset: usize,
    stride: usize,
}

impl Tensor {
    /// A tensor whose contents are unspecified until they are written.
    pub fn empty(device: &Device, dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        let bytes = rows.checked_mul(cols).and_then(|len| len.checked_mul(dtype.size()));
        let bytes = bytes.filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes = bytes.ok_or_else(|| Error::argument("empty", format!("[{rows}, {cols}] is too large")))?;
        Ok(Self::over(Storage::new(device, bytes)?, dtype, rows, cols))
    }

    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, rows: usize, cols: usize) -> Result<Self> {
        let tensor = Self::empty(device, dtype, rows, cols)?;
        tensor.zero()?;
        Ok(tensor)
    }

    /// A dense tensor of this one's device, dtype and shape, with unspecified contents.
    pub fn empty_like(&self) -> Result<Self> {
        Self::empty(self.device(), self.dtype, self.rows, self.cols)
    }

    pub(crate) fn over(storage: Storage, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { storage: Arc::new(storage), dtype, rows, cols, offset: 0, stride: cols }
    }

    /// The tensor's device.
    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// Whether no clone or view shares the tensor's memory.
    pub(crate) fn is_sole_owner(&self) -> bool {
        Arc::strong_count(&self.storage) == 1
    }

    /// The type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape: `[rows, columns]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.cols
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the tensor is contiguous: its rows follow each other with no gap.
    pub fn is_dense(&self) -> bool {
        self.rows <= 1 || self.stride == self.cols
    }

    /// The first element's address on its GPU. Elsewhere, its distance in bytes from the start of its buffer.
    pub fn address(&self) -> u64 {
        self.storage.address() + self.byte_offset() as u64
    }

    /// Whether both tensors are views of the very same elements.
    pub fn is(&self, other: &Self) -> bool {
        self.shares_buffer_with(other) && self.shape() == other.shape() && self.offset == other.offset
    }

    /// Whether both tensors are views of one buffer, overlapping or not. On the CPU, writing one while reading the
    /// other fails.
    pub fn shares_buffer_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    /// A view of some rows.
    pub fn rows(&self, range: Range<usize>) -> Result<Self> {
        self.check_range("rows", &range, self.rows)?;
        let offset = if range.is_empty() { self.offset } else { self.offset + range.start * self.stride };
        Ok(Self { rows: range.len(), offset, ..self.clone() })
    }

    /// A view of some columns.
    pub fn columns(&self, range: Range<usize>) -> Result<Self> {
        self.check_range("columns", &range, self.cols)?;
        let offset = if self.rows == 0 { self.offset } else { self.offset + range.start };
        Ok(Self { cols: range.len(), offset, ..self.clone() })
    }

    /// A view of a dense tensor's elements in another shape.
    pub fn reshape(&self, rows: usize, cols: usize) -> Result<Self> {
        if !self.is_dense() || rows.checked_mul(cols) != Some(self.len()) {
            return Err(Error::argument("reshape", format!("{self:?} cannot be seen as [{rows}, {cols}]")));
        }
        Ok(Self { rows, cols, stride: cols, ..self.clone() })
    }

    /// A view of a dense tensor's bytes as one row of integers.
    pub(crate) fn words(&self) -> Result<Self> {
        let bytes = self.len() * self.dtype.size();
        if !self.is_dense() || !(self.byte_offset() | bytes).is_multiple_of(4) {
            return Err(Error::argument("words", format!("{self:?} is not made of whole words")));
        }
        let cols = bytes / 4;
        let offset = self.byte_offset() / 4;
        Ok(Self { dtype: DType::I32, rows: 1, cols, offset, stride: cols, ..self.clone() })
    }

    /// The size of all elements together, in bytes.
    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    pub(crate) fn byte_offset(&self) -> usize {
        self.offset * self.dtype.size()
    }

    /// Whether every row is a whole number of vectors of eight elements, and starts on one.
    pub(crate) fn is_vectorized(&self) -> bool {
        let stride = if self.rows > 1 { self.stride } else { 0 };
        (self.offset | self.cols | stride).is_multiple_of(8)
    }

    fn check_range(&self, op: &'static str, range: &Range<usize>, len: usize) -> Result<()> {
        if range.start > range.end || range.end > len {
            return Err(Error::argument(op, format!("{range:?} lies outside {self:?}")));
        }
        Ok(())
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} [{}, {}] on {:?}", self.dtype, self.rows, self.cols, self.device())?;
        if self.is_dense() { Ok(()) } else { write!(f, " with rows {} apart", self.stride) }
    }
}
