//! Argument checks. They are the same on every device, and GPU kernels rely on them to stay in bounds.

use crate::{DType, Device, Error, Result, Tensor};

/// Checks one op's arguments, on the device and in the dtype of its first.
pub(crate) struct Check<'a> {
    op: &'static str,
    device: &'a Device,
    dtype: DType,
}

impl<'a> Check<'a> {
    pub fn new(op: &'static str, first: &'a Tensor) -> Self {
        Self { op, device: first.device(), dtype: first.dtype() }
    }

    /// Checks an activation, a weight matrix or an activation's gradient: the op's dtype, in padded, aligned rows.
    pub fn activation(&self, name: &str, tensor: &Tensor, shape: [usize; 2]) -> Result<&Self> {
        let computable = self.dtype == DType::Bf16 || (self.dtype == DType::F32 && self.device.is_cpu());
        self.that(computable, || format!("{:?} cannot compute in {:?}", self.device, self.dtype))?;
        self.that(tensor.width().is_multiple_of(16) && tensor.is_vectorized(), || {
            format!("{name} is {tensor:?}, but its rows must be padded to 16 elements and aligned to 8")
        })?;
        self.typed(name, tensor, self.dtype, shape)
    }

    /// Checks those of `tensors` that are present, as activations of one shape.
    pub fn activations(&self, tensors: &[(&str, Option<&Tensor>)], shape: [usize; 2]) -> Result<&Self> {
        for &(name, tensor) in tensors {
            tensor.map(|tensor| self.activation(name, tensor, shape)).transpose()?;
        }
        Ok(self)
    }

    /// Checks a matrix that an op accumulates into: dense, aligned f32.
    pub fn sums(&self, name: &str, tensor: &Tensor, shape: [usize; 2]) -> Result<&Self> {
        self.that(tensor.is_vectorized(), || format!("{name} is {tensor:?}, but must be aligned to 8 elements"))?;
        self.dense(name, tensor, DType::F32, shape)
    }

    /// Checks that a tensor is dense, with exactly this dtype and shape.
    pub fn dense(&self, name: &str, tensor: &Tensor, dtype: DType, shape: [usize; 2]) -> Result<&Self> {
        self.that(tensor.is_dense(), || format!("{name} is {tensor:?}, but must be dense"))?;
        self.typed(name, tensor, dtype, shape)
    }

    /// Checks a small parameter or its gradient: `len` dense f32 values, in any shape.
    pub fn parameter(&self, name: &str, tensor: &Tensor, len: usize) -> Result<&Self> {
        self.that(tensor.len() == len, || format!("{name} is {tensor:?}, but must have {len} elements"))?;
        self.dense(name, tensor, DType::F32, tensor.shape())
    }

    /// Checks a weight for each of this many `rows`, if there are weights: a dense column of f32.
    pub fn row_weights(&self, weights: Option<&Tensor>, rows: usize) -> Result<&Self> {
        weights.map_or(Ok(self), |weights| self.dense("the rows' weights", weights, DType::F32, [rows, 1]))
    }

    /// Checks a tensor of f32 or bf16, with any alignment.
    pub fn floats(&self, name: &str, tensor: &Tensor, shape: [usize; 2]) -> Result<&Self> {
        let dtype = if tensor.dtype() == DType::Bf16 { DType::Bf16 } else { DType::F32 };
        self.typed(name, tensor, dtype, shape)
    }

    pub fn that(&self, holds: bool, fault: impl FnOnce() -> String) -> Result<&Self> {
        if holds { Ok(self) } else { Err(Error::argument(self.op, fault())) }
    }

    /// Checks a tensor's dtype, shape and device.
    pub fn typed(&self, name: &str, tensor: &Tensor, dtype: DType, shape: [usize; 2]) -> Result<&Self> {
        let fits = tensor.dtype() == dtype && tensor.shape() == shape;
        self.that(fits && self.device.shares_memory_with(tensor.device()), || {
            format!("{name} is {tensor:?}, but must be {dtype:?} {shape:?} on {:?}", self.device)
        })
    }
}
