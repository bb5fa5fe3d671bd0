//! Copies of floats between the host and a tensor. A column view goes through a dense copy on its device.

use half::bf16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;

use super::copy;
use crate::{DType, Device, Error, Result, Tensor};

impl Tensor {
    /// A tensor of `values`, rounded to `dtype`.
    pub fn from_f32(device: &Device, dtype: DType, rows: usize, cols: usize, values: &[f32]) -> Result<Self> {
        let tensor = Self::empty(device, dtype, rows, cols)?;
        tensor.write_f32(values)?;
        Ok(tensor)
    }

    /// Overwrites the elements in row-major order, rounding them to the dtype. It does not wait for a GPU.
    pub fn write_f32(&self, values: &[f32]) -> Result<()> {
        if !self.is_dense() {
            return copy(&Self::from_f32(self.device(), self.dtype(), self.height(), self.width(), values)?, self);
        }
        match self.dtype() {
            DType::F32 => self.write_raw(values),
            DType::Bf16 => self.write_raw(&Vec::<bf16>::from_f32_slice(values)),
            DType::I32 | DType::U8 => Err(Error::argument("write_f32", format!("{self:?} holds no floats"))),
        }
    }

    /// The elements in row-major order. It waits for a GPU, and gives zeros on the meta device.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        if !self.is_dense() {
            let dense = self.empty_like()?;
            copy(self, &dense)?;
            return dense.to_f32();
        }
        match self.dtype() {
            DType::F32 => self.read_raw(),
            DType::Bf16 => Ok(self.read_raw::<bf16>()?.to_f32_vec()),
            DType::I32 | DType::U8 => Err(Error::argument("to_f32", format!("{self:?} holds no floats"))),
        }
    }
}
