//! MLA's keys, whose heads all end in the same rotary channels.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{Result, Tensor};

/// Concatenates each head's own channels with channels that all heads share: from `own` `[tokens, heads × a]` and
/// `shared` `[tokens, b]` to `[tokens, heads × (a + b)]`. Both a and b are padded widths.
#[derive(Clone, Copy, Debug)]
pub struct JoinHeads {
    /// The number of heads.
    pub heads: usize,
}

impl JoinHeads {
    /// Returns the joined heads.
    pub fn forward(&self, own: &Tensor, shared: &Tensor) -> Result<Tensor> {
        let y = Tensor::empty(own.device(), own.dtype(), own.height(), own.width() + self.heads * shared.width())?;
        self.check(own, shared, &y)?;
        let forward = if y.device().is_cpu() { cpu::forward } else { gpu::forward };
        forward(self.heads, own, shared, &y).map(|()| y)
    }

    /// Sets `down` to the gradient of `own`, and `dshared` to that of `shared`, summed over the heads.
    pub fn backward(&self, dy: &Tensor, down: &Tensor, dshared: &Tensor) -> Result<()> {
        self.check(down, dshared, dy)?;
        let backward = if dy.device().is_cpu() { cpu::backward } else { gpu::backward };
        backward(self.heads, dy, down, dshared)
    }

    fn check(&self, own: &Tensor, shared: &Tensor, joined: &Tensor) -> Result<()> {
        let heads = self.heads;
        let tokens = own.height();
        let whole_heads = heads > 0 && own.width() > 0 && own.width().is_multiple_of(16 * heads) && shared.width() > 0;
        Check::new("join_heads", own)
            .that(whole_heads, || format!("{own:?} is not {heads} padded heads, or {shared:?} is empty"))?
            .activation("own", own, own.shape())?
            .activation("shared", shared, [tokens, shared.width()])?
            .activation("joined", joined, [tokens, own.width() + heads * shared.width()])
            .map(drop)
    }
}
