//! The FP8 formats and their scales. `fp8.cuh` does the same arithmetic, so every device gives the same bytes.

use crate::Device;
use crate::device::dtype::Element;

/// A scale as E8M0: the byte `b` stands for `2^(b − 127)`, and 255 for NaN.
#[derive(Clone, Copy)]
pub(super) struct Scale(pub u8);

const SIGN: u8 = 0x80;
const F32_FRACTION_BITS: u32 = 23;
const F32_FRACTION: u32 = (1 << F32_FRACTION_BITS) - 1;

impl Element {
    /// This format as `device` multiplies it under per-tensor scaling: the FNUZ variant on MI300, and else itself.
    pub fn on(self, device: &Device) -> Self {
        match (self, device.limits().fnuz) {
            (Self::E4M3, true) => Self::E4M3Fnuz,
            (Self::E5M2, true) => Self::E5M2Fnuz,
            _ => self,
        }
    }

    /// The largest magnitude that is not clipped under the scale which is chosen for `amax`.
    pub fn reach(self, amax: f32) -> f32 {
        self.top() * self.scale(amax).value()
    }

    pub(super) const fn fraction_bits(self) -> u32 {
        match self {
            Self::E4M3 | Self::E4M3Fnuz => 3,
            Self::E5M2 | Self::E5M2Fnuz => 2,
        }
    }

    pub(super) const fn bias(self) -> u32 {
        match self {
            Self::E4M3 => 7,
            Self::E5M2 => 15,
            Self::E4M3Fnuz => 8,
            Self::E5M2Fnuz => 16,
        }
    }

    pub(super) const fn top(self) -> f32 {
        match self {
            Self::E4M3 => 448.0,
            Self::E4M3Fnuz => 240.0,
            Self::E5M2 | Self::E5M2Fnuz => 57344.0,
        }
    }

    pub(super) const fn is_fnuz(self) -> bool {
        matches!(self, Self::E4M3Fnuz | Self::E5M2Fnuz)
    }

    /// A constant that, added to the bits of an f32, carries into the exponent if its mantissa exceeds that of the
    /// format's largest value.
    pub(super) fn carry(self) -> u32 {
        !self.top().to_bits() & F32_FRACTION
    }

    /// The least scale under which `amax` is not clipped.
    pub(super) fn scale(self, amax: f32) -> Scale {
        let exponent = (amax.to_bits() + self.carry()) >> F32_FRACTION_BITS;
        let top_exponent = (self.top().to_bits() >> F32_FRACTION_BITS) - 127;
        Scale(if amax.is_finite() { exponent.saturating_sub(top_exponent) as u8 } else { u8::MAX })
    }

    /// Quantizes `x`: rounds to nearest even, and saturates. Infinity and NaN become NaN, so that they are not hidden.
    pub(super) fn encode(self, x: f32, scale: Scale) -> u8 {
        if !x.is_finite() || scale.0 == u8::MAX {
            return self.nan();
        }
        let size = (x.abs() * with_exponent(254 - u32::from(scale.0))).min(self.top());
        // One ulp of `large` is one ulp of the FP8 value, so adding and subtracting it does the rounding.
        let large = with_exponent((size.to_bits() >> F32_FRACTION_BITS).max(128 - self.bias()) + self.dropped_bits());
        let rounded = (size + large) - large;
        let sign = if x.is_sign_negative() && !(self.is_fnuz() && rounded == 0.0) { SIGN } else { 0 };
        sign | ((rounded * with_exponent(self.bias())).to_bits() >> self.dropped_bits()) as u8
    }

    /// Dequantizes `byte`: its value times `scale`.
    pub fn decode(self, byte: u8, scale: f32) -> f32 {
        let size = f32::from_bits(u32::from(byte & !SIGN) << self.dropped_bits()) * with_exponent(254 - self.bias());
        match byte {
            _ if byte == self.nan() || byte == self.nan() | SIGN => f32::NAN,
            SIGN.. => -size * scale,
            _ => size * scale,
        }
    }

    fn nan(self) -> u8 {
        if self.is_fnuz() { SIGN } else { !SIGN }
    }

    fn dropped_bits(self) -> u32 {
        F32_FRACTION_BITS - self.fraction_bits()
    }
}

impl Scale {
    pub fn value(self) -> f32 {
        match self.0 {
            0 => with_exponent(1) / 2.0,
            u8::MAX => f32::NAN,
            byte => with_exponent(byte.into()),
        }
    }
}

/// The largest magnitude, with NaN counted as infinity.
pub(super) fn amax(values: impl IntoIterator<Item = f32>) -> f32 {
    f32::from_bits(values.into_iter().map(|x| x.abs().to_bits()).max().unwrap_or(0).min(f32::INFINITY.to_bits()))
}

/// `2^(field − 127)`.
fn with_exponent(field: u32) -> f32 {
    f32::from_bits(field << F32_FRACTION_BITS)
}
