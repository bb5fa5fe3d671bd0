//! The delta rule's β: how strongly each token is written to the state.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use crate::validate::Check;
use crate::{DType, Result, Tensor, padded};

/// The write strength `β = max · σ(b)`, from b `[tokens, padded(heads)]` to dense f32 `[tokens, heads]`.
#[derive(Clone, Copy, Debug)]
pub struct Beta {
    /// The number of value heads.
    pub heads: usize,
    /// The upper bound of β: 1, or 2 where the state's transition may have negative eigenvalues.
    pub max: f32,
}

impl Beta {
    /// Returns β.
    pub fn forward(&self, b: &Tensor) -> Result<Tensor> {
        Check::new("beta", b).activation("b", b, [b.height(), padded(self.heads)])?;
        if b.device().is_cpu() { cpu::forward(self, b) } else { gpu::forward(self, b) }
    }

    /// Sets `db`, with zeros in its padding.
    pub fn backward(&self, b: &Tensor, dbeta: &Tensor, db: &Tensor) -> Result<()> {
        Check::new("beta", b)
            .activation("b", b, [b.height(), padded(self.heads)])?
            .dense("dbeta", dbeta, DType::F32, [b.height(), self.heads])?
            .activation("db", db, b.shape())?;
        if b.device().is_cpu() { cpu::backward(self, b, dbeta, db) } else { gpu::backward(self, b, dbeta, db) }
    }
}
