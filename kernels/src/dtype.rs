//! Element types, and the padding of stored widths.

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// Brain floating point: the upper half of an f32.
    Bf16,
    /// Token ids and positions.
    I32,
    /// Floats of eight bits and their scales, whose format is kept beside the tensor.
    U8,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::Bf16 => 2,
            Self::U8 => 1,
        }
    }
}

/// The stored width of `width` channels. Tensor cores work on tiles of 16, and the added channels hold zeros.
pub const fn padded(width: usize) -> usize {
    width.next_multiple_of(16)
}
