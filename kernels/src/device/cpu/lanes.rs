//! Vector arithmetic in plain Rust, compiled once for each instruction set.

use std::ops::{Add, AddAssign, Mul, MulAssign, Sub, SubAssign};

use bytemuck::{Pod, Zeroable};

use super::scalar;

/// Runs `work` with the widest vectors that this CPU has. That reaches only the code inlined into it, so `work` and
/// what it calls are marked `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// The number of channels in a vector. Every padded width is a multiple of it.
pub(crate) const LANES: usize = crate::padded(1);

/// A SIMD vector: adjacent channels, on which arithmetic is elementwise.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Lanes([f32; LANES]);

#[inline(always)]
pub(crate) fn lanes(padded: &[f32]) -> &[Lanes] {
    bytemuck::cast_slice(padded)
}

#[inline(always)]
pub(crate) fn lanes_mut(padded: &mut [f32]) -> &mut [Lanes] {
    bytemuck::cast_slice_mut(padded)
}

impl Lanes {
    pub const ZERO: Self = Self([0.0; LANES]);
    pub const ONE: Self = Self([1.0; LANES]);

    #[inline(always)]
    pub fn map(mut self, function: impl Fn(f32) -> f32) -> Self {
        for value in &mut self.0 {
            *value = function(*value);
        }
        self
    }

    #[inline(always)]
    pub fn sum(mut self) -> f32 {
        // Without this, the compiler vectorizes the caller's loop only as widely as the last steps of this reduction.
        std::hint::black_box(&mut self);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                self.0[lane] += self.0[lane + half];
            }
        }
        self.0[0]
    }

    /// `σ(x)` and its derivative.
    #[inline(always)]
    pub fn sigmoid(self) -> (Self, Self) {
        let sigmoid = self.map(scalar::sigmoid);
        (sigmoid, sigmoid * (Self::ONE - sigmoid))
    }

    /// `x σ(x)` and its derivative.
    #[inline(always)]
    pub fn silu(self) -> (Self, Self) {
        let (sigmoid, slope) = self.sigmoid();
        (self * sigmoid, sigmoid + self * slope)
    }
}

impl From<f32> for Lanes {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self([value; LANES])
    }
}

macro_rules! operator {
    ($Op:ident, $op:ident, $OpAssign:ident, $op_assign:ident) => {
        impl<Other: Into<Self>> $Op<Other> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $op(mut self, other: Other) -> Self {
                let other = other.into();
                for lane in 0..LANES {
                    self.0[lane].$op_assign(other.0[lane]);
                }
                self
            }
        }

        impl<Other: Into<Self>> $OpAssign<Other> for Lanes {
            #[inline(always)]
            fn $op_assign(&mut self, other: Other) {
                *self = self.$op(other);
            }
        }
    };
}

operator!(Add, add, AddAssign, add_assign);
operator!(Sub, sub, SubAssign, sub_assign);
operator!(Mul, mul, MulAssign, mul_assign);

#[inline(always)]
pub(crate) fn dot(a: &[Lanes], b: &[Lanes]) -> f32 {
    let mut sum = Lanes::ZERO;
    for (&a, &b) in a.iter().zip(b) {
        sum += a * b;
    }
    sum.sum()
}

/// The sum of `term` over any number of values: in f32 within short blocks, and in f64 across them.
#[inline(always)]
pub(crate) fn sum_by(values: &[f32], term: impl Fn(f32) -> f32 + Copy) -> f64 {
    let (whole, rest) = values.as_chunks();
    let mut total: f64 = rest.iter().map(|&value| f64::from(term(value))).sum();
    for block in whole.chunks(64) {
        let mut sum = Lanes::ZERO;
        for &values in block {
            sum += Lanes(values).map(term);
        }
        total += f64::from(sum.sum());
    }
    total
}

/// The largest value. It skips NaN, which a softmax passes on through its exponentials.
#[inline(always)]
pub(crate) fn largest(values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut tops = [f32::NEG_INFINITY; LANES];
    for values in whole {
        for (top, &value) in tops.iter_mut().zip(values) {
            *top = if value > *top { value } else { *top };
        }
    }
    tops.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}
