//! Moving a dense tensor's bytes to and from the host.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::validate::Check;
use crate::{DType, Device, Error, Event, Result, Tensor};

/// The elements of an integer tensor, which the host will read without waiting for the ops that are issued meanwhile.
#[must_use = "wait for the values"]
pub struct Download {
    tensor: Tensor,
    /// On a GPU, the point in the compute stream at which the tensor is complete.
    complete: Option<Event>,
}

impl Download {
    /// Blocks until the values are on the host. They are zeros on the meta device.
    pub fn wait(self) -> Result<Vec<i32>> {
        let mut values = vec![0; self.tensor.len()];
        match (self.tensor.device(), &self.complete) {
            (Device::Gpu(gpu), Some(complete)) => {
                gpu.download_after(complete, self.tensor.address(), cast_slice_mut(&mut values))?;
            }
            (Device::Meta(_), _) => {}
            _ => values = self.tensor.to_i32()?,
        }
        Ok(values)
    }
}

impl Tensor {
    /// A column of integers, one per token.
    pub fn from_i32(device: &Device, values: &[i32]) -> Result<Self> {
        let tensor = Self::empty(device, DType::I32, values.len(), 1)?;
        tensor.write_raw(values)?;
        Ok(tensor)
    }

    /// The elements of a dense integer tensor. It waits for a GPU, and gives zeros on the meta device.
    pub fn to_i32(&self) -> Result<Vec<i32>> {
        match self.dtype() {
            DType::I32 => self.read_raw(),
            _ => Err(Error::argument("to_i32", format!("{self:?} holds no integers"))),
        }
    }

    /// As [`Self::to_i32`], but a GPU goes on with later ops while the host waits. They must not write the tensor.
    pub fn download_i32(self) -> Result<Download> {
        Check::new("download_i32", &self).dense("the tensor", &self, DType::I32, self.shape())?;
        let complete = self.device().as_gpu().map(|gpu| gpu.stream().record()).transpose()?;
        Ok(Download { tensor: self, complete })
    }

    /// Sets every element of a dense tensor to zero.
    pub fn zero(&self) -> Result<()> {
        match self.device() {
            Device::Cpu(_) => self.with_bytes_mut(|bytes| bytes.fill(0)),
            Device::Gpu(gpu) => gpu.stream().zero(self.address(), self.byte_range()?.len()),
            Device::Meta(meta) => {
                meta.fill(self.bytes());
                Ok(())
            }
        }
    }

    /// Lends the bytes of a dense CPU tensor. No view of its buffer can be written meanwhile.
    pub fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(read(&cast_slice(&self.storage.read()?)[self.byte_range()?]))
    }

    /// Lends the bytes of a dense CPU tensor for writing. No view of its buffer can be used meanwhile.
    pub fn with_bytes_mut<T>(&self, write: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        Ok(write(&mut cast_slice_mut(&mut self.storage.write()?)[self.byte_range()?]))
    }

    fn byte_range(&self) -> Result<Range<usize>> {
        if !self.is_dense() {
            return Err(Error::argument("host access", format!("{self:?} is not dense")));
        }
        Ok(self.byte_offset()..self.byte_offset() + self.len() * self.dtype().size())
    }

    pub(crate) fn write_raw<T: Pod>(&self, values: &[T]) -> Result<()> {
        if size_of_val(values) != self.byte_range()?.len() {
            return Err(Error::argument("write", format!("{} values do not fill {self:?}", values.len())));
        }
        match self.device() {
            Device::Cpu(_) => self.with_bytes_mut(|bytes| bytes.copy_from_slice(cast_slice(values))),
            Device::Gpu(gpu) => gpu.upload(cast_slice(values), self.address()),
            Device::Meta(meta) => {
                meta.fill(self.bytes());
                Ok(())
            }
        }
    }

    pub(crate) fn read_raw<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.byte_range()?.len() / size_of::<T>());
        match self.device() {
            Device::Cpu(_) => self.with_bytes(|bytes| cast_slice_mut(&mut values).copy_from_slice(bytes))?,
            Device::Gpu(gpu) => gpu.stream().download(self.address(), cast_slice_mut(&mut values))?,
            Device::Meta(meta) => meta.read(),
        }
        Ok(values)
    }
}
