//! Tensors seen as f32 matrices: in place where they are f32, and through a copy where they are bf16.

use std::ops::Range;
use std::sync::{RwLockReadGuard, RwLockWriteGuard};

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::{Lanes, Matrix, MatrixMut, lanes};
use crate::{DType, Result, Tensor};

/// A tensor's values as f32: borrowed from its buffer, or a dense copy.
pub(crate) struct Access<'a, Guard> {
    tensor: &'a Tensor,
    values: Values<Guard>,
}

enum Values<Guard> {
    Borrowed(Guard),
    Copied(Vec<f32>),
}

/// A tensor being read. No view of its buffer can be written meanwhile.
pub(crate) type Input<'a> = Access<'a, RwLockReadGuard<'a, Vec<f32>>>;
type Output<'a> = Access<'a, RwLockWriteGuard<'a, Vec<f32>>>;

pub(crate) fn read(tensor: &Tensor) -> Result<Input<'_>> {
    let values = match tensor.dtype() {
        DType::Bf16 => Values::Copied(load(tensor)?),
        _ => Values::Borrowed(tensor.storage.read()?),
    };
    Ok(Access { tensor, values })
}

impl Input<'_> {
    /// Releases the buffer's lock, by copying the values.
    pub fn detach(self) -> Result<Self> {
        Ok(Self { values: Values::Copied(load(self.tensor)?), ..self })
    }

    /// All the values of a dense tensor.
    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        match &self.values {
            Values::Borrowed(words) => &words[span(self.tensor)],
            Values::Copied(values) => values,
        }
    }

    #[inline(always)]
    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.values(), self.tensor.shape(), self.stride())
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        self.matrix().row(row)
    }

    /// One padded row, as vectors.
    #[inline(always)]
    pub fn lanes(&self, row: usize) -> &[Lanes] {
        lanes(self.row(row))
    }
}

impl<Guard> Access<'_, Guard> {
    #[inline(always)]
    fn stride(&self) -> usize {
        match self.values {
            Values::Borrowed(_) => self.tensor.stride(),
            Values::Copied(_) => self.tensor.width(),
        }
    }
}

impl Output<'_> {
    fn matrix(&mut self) -> MatrixMut<'_> {
        let stride = self.stride();
        let values = match &mut self.values {
            Values::Borrowed(words) => &mut words[span(self.tensor)],
            Values::Copied(values) => values,
        };
        MatrixMut::new(values, self.tensor.shape(), stride)
    }
}

/// Calls `work` with `targets` as mutable f32 matrices, and rounds them to their dtypes afterwards.
///
/// A target that shares a buffer with an earlier target starts as zeros, so `work` must overwrite it.
pub(crate) fn edit<const N: usize, T>(targets: [&Tensor; N], work: impl FnOnce([MatrixMut; N]) -> T) -> Result<T> {
    let mut outputs: Vec<Output> = Vec::with_capacity(N);
    for tensor in targets {
        let values = if outputs.iter().any(|earlier| earlier.tensor.shares_buffer_with(tensor)) {
            Values::Copied(vec![0.0; tensor.len()])
        } else if tensor.dtype() == DType::Bf16 {
            Values::Copied(load(tensor)?)
        } else {
            Values::Borrowed(tensor.storage.write()?)
        };
        outputs.push(Access { tensor, values });
    }
    let mut matrices = outputs.iter_mut().map(Output::matrix);
    let result = work(std::array::from_fn(|_| matrices.next().unwrap_or_default()));
    // In order, so that a buffer is released before the copies that belong in it are stored.
    for output in outputs {
        if let Values::Copied(values) = &output.values {
            store(values, output.tensor)?;
        }
    }
    Ok(result)
}

/// Adds to each element of a dense tensor.
pub(crate) fn add_to(target: &Tensor, addends: impl IntoIterator<Item = f64>) -> Result<()> {
    edit([target], |[target]| {
        for (value, addend) in target.into_values().iter_mut().zip(addends) {
            *value = (f64::from(*value) + addend) as f32;
        }
    })
}

/// The range of a tensor's buffer from its first element to its last.
#[inline(always)]
fn span(tensor: &Tensor) -> Range<usize> {
    if tensor.is_empty() {
        return 0..0;
    }
    let start = tensor.byte_offset() / tensor.dtype().size();
    start..start + (tensor.height() - 1) * tensor.stride() + tensor.width()
}

/// For each row, its range of elements in the tensor's buffer and in a dense copy.
fn row_places(tensor: &Tensor) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let width = tensor.width();
    let starts = span(tensor).step_by(tensor.stride().max(1)).enumerate();
    starts.map(move |(row, start)| (start..start + width, row * width..(row + 1) * width))
}

fn load(tensor: &Tensor) -> Result<Vec<f32>> {
    let words = tensor.storage.read()?;
    let mut values = vec![0.0; tensor.len()];
    for (stored, dense) in row_places(tensor) {
        match tensor.dtype() {
            DType::Bf16 => cast_slice::<_, bf16>(&words)[stored].convert_to_f32_slice(&mut values[dense]),
            _ => values[dense].copy_from_slice(&words[stored]),
        }
    }
    Ok(values)
}

fn store(values: &[f32], tensor: &Tensor) -> Result<()> {
    let mut words = tensor.storage.write()?;
    for (stored, dense) in row_places(tensor) {
        match tensor.dtype() {
            DType::Bf16 => cast_slice_mut::<_, bf16>(&mut words)[stored].convert_from_f32_slice(&values[dense]),
            _ => words[stored].copy_from_slice(&values[dense]),
        }
    }
    Ok(())
}
