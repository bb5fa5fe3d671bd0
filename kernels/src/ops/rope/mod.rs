//! Rotary position embeddings.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::Sequences;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// Turns pairs of channels of each head: `(a, b)` becomes `scale · (a cos − b sin, b cos + a sin)`, at an angle of
/// the token's position times the pair's frequency. The other channels are copied.
#[derive(Clone, Copy)]
pub struct Rope<'a> {
    /// Dense f32, one per pair, in radians per token.
    pub frequencies: &'a Tensor,
    /// The stored channels of a head.
    pub stored: usize,
    /// The first of a head's turned channels.
    pub first: usize,
    /// Whether pair i is channels `2i` and `2i + 1` from there, rather than `i` and `i + pairs`.
    pub interleaved: bool,
    /// YaRN's factor on the turned channels; otherwise 1.
    pub scale: f32,
    /// The positions.
    pub sequences: &'a Sequences,
}

impl Rope<'_> {
    /// Returns x, turned.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.empty_like()?;
        self.turn(1.0, x, &y).map(|()| y)
    }

    /// Sets `dx`: `dy`, turned the other way.
    pub fn backward(&self, dy: &Tensor, dx: &Tensor) -> Result<()> {
        self.turn(-1.0, dy, dx)
    }

    /// Sets `target` to `source`, turned by `sign` times the angles.
    fn turn(&self, sign: f32, source: &Tensor, target: &Tensor) -> Result<()> {
        let (Self { stored, first, .. }, pairs, tokens) = (*self, self.frequencies.len(), self.sequences.tokens());
        let whole_heads =
            stored.is_multiple_of(16) && stored <= super::MAX_HEAD_DIM && source.width().is_multiple_of(stored);
        Check::new("rope", source)
            .that(whole_heads && pairs > 0 && first + 2 * pairs <= stored, || {
                format!("{source:?} has no heads of {stored} with {pairs} pairs from channel {first}")
            })?
            .activations(&[("x", Some(source)), ("the result", Some(target))], [tokens, source.width()])?
            .parameter("frequencies", self.frequencies, pairs)?
            .dense("positions", self.sequences.positions(), DType::I32, [tokens, 1])?;
        let turn = if source.device().is_cpu() { cpu::turn } else { gpu::turn };
        turn(self, sign, source, target)
    }
}
