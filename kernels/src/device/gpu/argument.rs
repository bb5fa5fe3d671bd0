//! The arguments of a kernel launch.
//!
//! The driver takes them as untyped bytes. `toolchains/signature.rs` checks their kinds against each kernel's
//! signature.

use std::hash::{Hash, Hasher};

use crate::Tensor;

/// The value of one parameter of a kernel.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct Argument {
    /// The bytes come first, so that a pointer to the argument points to them.
    value: [u8; Self::MAX_BYTES],
    pub kind: ArgumentKind,
}

/// The C++ types that an [`Argument`] can be passed as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ArgumentKind {
    /// A `Matrix<T>` or a `T*`, to a tensor of this size.
    Tensor { bytes: usize },
    /// A `TensorMap` of a tensor of this size.
    TensorMap { bytes: usize },
    /// An `i64`, or an `int` or `u32` if the value is known to fit.
    Integer,
    /// A `float`.
    Float,
    /// A struct with this size and alignment in bytes.
    Struct { size: usize, alignment: usize },
}

impl Argument {
    /// The size of the largest parameter, a tensor map.
    const MAX_BYTES: usize = 128;

    fn new<T: bytemuck::Pod, const N: usize>(kind: ArgumentKind, words: [T; N]) -> Self {
        const { assert!(size_of::<[T; N]>() <= Self::MAX_BYTES) };
        let mut value = [0; Self::MAX_BYTES];
        value[..size_of_val(&words)].copy_from_slice(bytemuck::cast_slice(&words));
        Self { value, kind }
    }

    /// A C++ struct with the layout of the array `fields`.
    pub fn of_struct<T: bytemuck::Pod, const N: usize>(fields: [T; N]) -> Self {
        Self::new(ArgumentKind::Struct { size: size_of_val(&fields), alignment: align_of::<T>() }, fields)
    }

    /// A tensor map of `tensor`, as the driver has `encoded` it.
    pub(super) fn tensor_map(tensor: &Tensor, encoded: [u64; 16]) -> Self {
        Self::new(ArgumentKind::TensorMap { bytes: tensor.bytes() }, encoded)
    }

    /// A `T*` to memory that is no tensor's.
    pub(super) fn pointer(address: u64) -> Self {
        Self::new(ArgumentKind::Tensor { bytes: 0 }, [address])
    }

    /// The size of the tensor that this argument gives the kernel, or zero.
    pub fn tensor_bytes(&self) -> usize {
        match self.kind {
            ArgumentKind::Tensor { bytes } | ArgumentKind::TensorMap { bytes } => bytes,
            _ => 0,
        }
    }
}

impl Hash for Argument {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let size = match self.kind {
            ArgumentKind::TensorMap { .. } => Self::MAX_BYTES,
            ArgumentKind::Struct { size, .. } => size,
            _ => size_of::<[u64; 2]>(),
        };
        state.write(&self.value[..size]);
    }
}

/// A `Matrix<T>`. Its address comes first, so it also serves as a `T*`.
impl From<&Tensor> for Argument {
    fn from(tensor: &Tensor) -> Self {
        Self::new(ArgumentKind::Tensor { bytes: tensor.bytes() }, [tensor.address(), tensor.stride() as u64])
    }
}

/// A null pointer where there is no tensor.
impl From<Option<&Tensor>> for Argument {
    fn from(tensor: Option<&Tensor>) -> Self {
        tensor.map_or(Self::new(ArgumentKind::Tensor { bytes: 0 }, [0_u64]), Self::from)
    }
}

impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self::new(ArgumentKind::Integer, [value as u64])
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::new(ArgumentKind::Float, [value])
    }
}

/// A struct of `int`s or `u32`s. The values must be known to fit.
impl<const N: usize> From<[usize; N]> for Argument {
    fn from(values: [usize; N]) -> Self {
        Self::of_struct(values.map(|value| value as u32))
    }
}

/// A kernel's arguments, in the order of its parameters.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { &[$($crate::device::gpu::Argument::from($value)),*] };
}
pub(crate) use arguments;
