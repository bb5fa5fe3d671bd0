//! Rotary position embeddings (RoPE).

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

pub(crate) use self::gpu::ROPE_HEADER;
use super::Sequences;
use crate::quantize::Output;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// RoPE. It rotates pairs of channels of each head: `(a, b)` becomes `scale · (a cos − b sin, b cos + a sin)`, at an
/// angle of the token's position times the pair's frequency. The other channels are copied.
#[derive(Clone, Copy)]
pub struct Rope<'a> {
    /// The frequency of each pair, in radians per token, as dense f32.
    pub frequencies: &'a Tensor,
    /// The number of channels in a head, with padding.
    pub stored: usize,
    /// The first of a head's rotated channels.
    pub first: usize,
    /// Whether pair i is channels `2i` and `2i + 1` from `first` on, rather than `i` and `i + pairs`.
    pub interleaved: bool,
    /// YaRN's factor on the rotated channels; otherwise 1.
    pub scale: f32,
    /// The sequences, which give each token's position.
    pub sequences: &'a Sequences,
}

impl Rope<'_> {
    /// Returns x, rotated.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.empty_like()?;
        self.rotate(1.0, x, &Output::of(&y)).map(|()| y)
    }

    /// Sets `dx` to `dy`, rotated the other way.
    pub fn backward(&self, dy: &Tensor, dx: &Output) -> Result<()> {
        self.rotate(-1.0, dy, dx)
    }

    /// Sets `target` to `source`, rotated by `sign` times the angles.
    fn rotate(&self, sign: f32, source: &Tensor, target: &Output) -> Result<()> {
        self.check(source)?;
        target.check(&Check::new("rope", source), "the result", source.shape())?;
        if !source.device().is_cpu() {
            return gpu::rotate(self, sign, source, target);
        }
        cpu::rotate(self, sign, source, target.plain()?)?;
        target.quantize()
    }

    pub(super) fn check(&self, source: &Tensor) -> Result<()> {
        let Self { stored, first, .. } = *self;
        let pairs = self.frequencies.len();
        let tokens = self.sequences.tokens();
        let whole_heads =
            stored.is_multiple_of(16) && stored <= super::MAX_HEAD_DIM && source.width().is_multiple_of(stored);
        Check::new("rope", source)
            .that(whole_heads && pairs > 0 && first + 2 * pairs <= stored, || {
                format!("{source:?} has no heads of {stored} with {pairs} pairs from channel {first}")
            })?
            .activation("x", source, [tokens, source.width()])?
            .parameter("frequencies", self.frequencies, pairs)?
            .dense("positions", self.sequences.positions(), DType::I32, [tokens, 1])
            .map(drop)
    }
}
