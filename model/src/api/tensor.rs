//! Devices and tensors.

use std::ops::Range;

use primus_rt_kernels::{self as kernels, ops};

use super::Result;
use super::error::Public;

/// The device that holds a rank's tensors: the CPU, one GPU, or the meta device of a dry run. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Device(pub(super) kernels::Device);

impl Device {
    /// Whether this is a dry run, by which `plan` and the start of a GPU job measure memory.
    ///
    /// Tensors then have shapes but no contents, collectives move nothing, and [`Tensor::to_vec`] gives zeros.
    pub fn is_dry_run(&self) -> bool {
        self.0.is_meta()
    }
}

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16: the upper 16 bits of an f32.
    Bf16,
}

impl DType {
    fn inner(self) -> kernels::DType {
        match self {
            Self::F32 => kernels::DType::F32,
            Self::Bf16 => kernels::DType::Bf16,
        }
    }
}

/// A row-major matrix on a device. Activations are `[tokens, channels]`, with heads side by side.
///
/// Clones and views share its memory. Only [`to_vec`](Self::to_vec) waits for a GPU.
#[derive(Clone, Debug)]
pub struct Tensor(pub(super) kernels::Tensor);

impl Tensor {
    /// A tensor of `[rows, columns]` zeros.
    pub fn zeros(device: &Device, dtype: DType, [rows, columns]: [usize; 2]) -> Result<Self> {
        kernels::Tensor::zeros(&device.0, dtype.inner(), rows, columns).map(Self).public()
    }

    /// A tensor of `values`, row by row, rounded to `dtype`.
    pub fn from_slice(device: &Device, dtype: DType, [rows, columns]: [usize; 2], values: &[f32]) -> Result<Self> {
        kernels::Tensor::from_f32(&device.0, dtype.inner(), rows, columns, values).map(Self).public()
    }

    /// A tensor of zeros with this tensor's device and shape.
    pub fn zeros_like(&self, dtype: DType) -> Result<Self> {
        Self::zeros(&self.device(), dtype, self.shape())
    }

    /// Copies the elements to the host, row by row.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.0.to_f32().public()
    }

    /// A copy with memory of its own, rounded to `dtype`.
    pub fn copied(&self, dtype: DType) -> Result<Self> {
        let [rows, columns] = self.shape();
        let copy = Self(kernels::Tensor::empty(self.0.device(), dtype.inner(), rows, columns).public()?);
        copy.copy_from(self).map(|()| copy)
    }

    /// The tensor's device.
    pub fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// The type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        if self.0.dtype() == kernels::DType::Bf16 { DType::Bf16 } else { DType::F32 }
    }

    /// The shape, as `[rows, columns]`.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    /// A view of some rows.
    pub fn rows(&self, range: Range<usize>) -> Result<Self> {
        self.0.rows(range).map(Self).public()
    }

    /// A view of some columns.
    pub fn columns(&self, range: Range<usize>) -> Result<Self> {
        self.0.columns(range).map(Self).public()
    }

    /// Overwrites this tensor with `source`, which must have the same shape and not overlap it. The dtypes may differ.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        ops::copy(&source.0, &self.0).public()
    }

    /// Adds `source` to this tensor, under the same conditions as [`copy_from`](Self::copy_from).
    pub fn add_from(&self, source: &Self) -> Result<()> {
        ops::add(&source.0, &self.0).public()
    }
}
