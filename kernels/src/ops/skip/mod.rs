//! Mamba2's skip connection around its recurrence: the D term.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{Result, Tensor};

/// The skip connection `y = o + weight ∘ x`, with one weight for all of a head's channels.
#[derive(Clone, Copy)]
pub struct Skip<'a> {
    /// The weight D, with one element per head.
    pub weight: &'a Tensor,
    /// The recurrence's input, `[tokens, heads × a padded width]`.
    pub x: &'a Tensor,
}

impl Skip<'_> {
    /// Returns y.
    pub fn forward(&self, o: &Tensor) -> Result<Tensor> {
        self.check(&[("o", Some(o))])?;
        if o.device().is_cpu() { cpu::forward(self, o) } else { gpu::forward(self, o) }
    }

    /// Adds to `dweight`, and **adds** to `dx`, which holds what the recurrence gave it. o's gradient is `dy` itself.
    pub fn backward(&self, dy: &Tensor, dx: &Tensor, dweight: &Tensor) -> Result<()> {
        self.check(&[("dy", Some(dy)), ("dx", Some(dx))])?.parameter("dweight", dweight, self.weight.len())?;
        let backward = if dy.device().is_cpu() { cpu::backward } else { gpu::backward };
        backward(self, dy, dx, dweight)
    }

    fn check(&self, others: &[(&str, Option<&Tensor>)]) -> Result<Check<'_>> {
        let check = Check::new("skip", self.x);
        let x = self.x;
        let heads = self.weight.len();
        check.that(x.width() > 0 && x.width().is_multiple_of(16 * heads), || {
            format!("{x:?} is not {heads} padded heads")
        })?;
        check.parameter("weight", self.weight, heads)?.activation("x", x, x.shape())?.activations(others, x.shape())?;
        Ok(check)
    }
}
