//! Floats of eight bits, and their scales. `fp8.cuh` does the same arithmetic, so every device gives the same bytes.

/// An 8-bit float of the OCP standard. A value is an element times a scale, which is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// Four significant bits, up to 448.
    E4M3,
    /// Three significant bits, up to 57344.
    E5M2,
}

/// How a scale follows from the largest magnitude that it has to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The least scale that clips nothing.
    RoundUp,
    /// The OCP standard's, which clips by up to an eighth.
    Floor,
}

/// A scale as E8M0: the byte `b` stands for `2^(b − 127)`, and 255 for NaN.
#[derive(Clone, Copy)]
pub(super) struct Scale(pub u8);

const NAN: u8 = 0x7f;
const SIGN: u8 = 0x80;
const F32_FRACTION_BITS: u32 = 23;
/// That of 1.75, which is the significand of either element's largest value.
const TOP_FRACTION: u32 = 0x60_0000;

impl Element {
    /// The largest magnitude that is not clipped under the scale which is chosen for `amax`.
    pub fn reach(self, amax: f32) -> f32 {
        self.top() * self.scale(amax, Rule::RoundUp).value()
    }

    pub(super) const fn fraction_bits(self) -> u32 {
        match self {
            Self::E4M3 => 3,
            Self::E5M2 => 2,
        }
    }

    pub(super) const fn bias(self) -> u32 {
        match self {
            Self::E4M3 => 7,
            Self::E5M2 => 15,
        }
    }

    pub(super) const fn top_exponent(self) -> u32 {
        match self {
            Self::E4M3 => 8,
            Self::E5M2 => 15,
        }
    }

    pub(super) fn scale(self, amax: f32, rule: Rule) -> Scale {
        let exponent = (amax.to_bits() + rule.carry()) >> F32_FRACTION_BITS;
        Scale(if amax.is_finite() { exponent.saturating_sub(self.top_exponent()) as u8 } else { u8::MAX })
    }

    /// Rounds to nearest even, and clips. What is not finite becomes NaN, so that it cannot pass for a number.
    pub(super) fn encode(self, x: f32, scale: Scale) -> u8 {
        if !x.is_finite() || scale.0 == u8::MAX {
            return NAN;
        }
        let size = (x.abs() * with_exponent(254 - u32::from(scale.0))).min(self.top());
        // The last place of this number is the element's, so the sum does the rounding.
        let large = with_exponent((size.to_bits() >> F32_FRACTION_BITS).max(128 - self.bias()) + self.dropped_bits());
        let rounded = (size + large) - large;
        let sign = if x.is_sign_negative() { SIGN } else { 0 };
        sign | ((rounded * with_exponent(self.bias())).to_bits() >> self.dropped_bits()) as u8
    }

    /// The number that `byte` stands for, times `scale`.
    pub fn decode(self, byte: u8, scale: f32) -> f32 {
        let size = f32::from_bits(u32::from(byte & !SIGN) << self.dropped_bits()) * with_exponent(254 - self.bias());
        match byte {
            NAN | u8::MAX => f32::NAN,
            SIGN.. => -size * scale,
            _ => size * scale,
        }
    }

    fn top(self) -> f32 {
        1.75 * with_exponent(127 + self.top_exponent())
    }

    fn dropped_bits(self) -> u32 {
        F32_FRACTION_BITS - self.fraction_bits()
    }
}

impl Rule {
    /// Added to the bits of an f32, it raises the exponent of those that would be clipped.
    pub(super) fn carry(self) -> u32 {
        if self == Self::RoundUp { (1 << F32_FRACTION_BITS) - 1 - TOP_FRACTION } else { 0 }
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
