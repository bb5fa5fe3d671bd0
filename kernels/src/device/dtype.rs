//! Element types, and the padding of widths.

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
    /// FP8 values and their scales, whose format is kept beside the tensor.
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

/// An FP8 format. A quantized value is an element of this format times a scale, which is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// OCP's E4M3: four significant bits, up to 448.
    E4M3,
    /// OCP's E5M2: three significant bits, up to 57344.
    E5M2,
    /// MI300's E4M3: a bias of 8, up to 240. The byte of −0 is its only NaN.
    E4M3Fnuz,
    /// MI300's E5M2: a bias of 16, up to 57344, with the same NaN and no infinity.
    E5M2Fnuz,
}

/// `width` rounded up to a multiple of 16, the side of a tensor core's tile. The added channels hold zeros.
pub const fn padded(width: usize) -> usize {
    width.next_multiple_of(16)
}
