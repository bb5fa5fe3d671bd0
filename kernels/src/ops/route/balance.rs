//! Load balancing of experts, in two ways: an auxiliary loss on each sequence, and a bias that moves after each step.

use super::{Router, Routes, cpu, gpu};
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// The experts' load, summed over the tokens of each sequence that one rank holds. Both tensors are f32
/// `[sequences, experts]`.
#[derive(Clone)]
pub struct Load {
    /// The number of tokens that chose each expert.
    pub counts: Tensor,
    /// The sums of [`Routes::shares`].
    pub shares: Tensor,
}

/// The load-balancing loss `Σ_s factor_s · experts / (top_k n_s²) · Σ_e count_se share_se`, where sequence s has n_s
/// counted tokens.
///
/// An even load gives 1 before the factor, and a sequence that counts nothing gives 0.
#[derive(Clone, Copy)]
pub struct Balance<'a> {
    /// The index of each token's sequence, as I32 `[tokens, 1]`. A token with any other value, such as −1, is not
    /// counted.
    pub owners: &'a Tensor,
    /// [`Load::counts`], summed over all ranks that hold parts of these sequences.
    pub counts: &'a Tensor,
    /// The loss's factor for each sequence, in f32.
    pub factors: &'a Tensor,
}

impl Balance<'_> {
    pub(super) fn sequences(&self) -> usize {
        self.counts.height()
    }

    pub(super) fn check(&self, check: &Check, experts: usize) -> Result<()> {
        check.dense("counts", self.counts, DType::F32, [self.sequences(), experts])?;
        check.parameter("factors", self.factors, self.sequences()).map(drop)
    }
}

impl Router {
    /// Sums `routes` by sequence. `owners` is as in [`Balance`].
    pub fn load(&self, routes: &Routes, owners: &Tensor, sequences: usize) -> Result<Load> {
        let device = owners.device();
        let tokens = owners.len();
        self.check("expert_load", owners)?
            .dense("owners", owners, DType::I32, [tokens, 1])?
            .dense("choices", &routes.choices, DType::I32, [tokens, self.top_k])?
            .dense("shares", &routes.shares, DType::F32, [tokens, self.experts])?;
        let zeros = || Tensor::zeros(device, DType::F32, sequences, self.experts);
        let load = Load { counts: zeros()?, shares: zeros()? };
        let add_load = if device.is_cpu() { cpu::add_load } else { gpu::add_load };
        add_load(self, routes, owners, &load).map(|()| load)
    }

    /// Adds the balancing loss to the one element of `total`. The loss is linear in `shares`, so a rank's own shares
    /// give its part.
    pub fn add_balance_loss(&self, balance: &Balance, shares: &Tensor, total: &Tensor) -> Result<()> {
        let check = self.check("add_balance_loss", total)?;
        check.parameter("total", total, 1)?.dense("shares", shares, DType::F32, balance.counts.shape())?;
        balance.check(&check, self.experts)?;
        let add = if total.device().is_cpu() { cpu::add_balance_loss } else { gpu::add_balance_loss };
        add(self, balance, shares, total)
    }
}

/// Raises by `rate` the bias of each expert whose total count is below the mean, and lowers those above it.
pub fn update_expert_bias(bias: &Tensor, totals: &Tensor, rate: f32) -> Result<()> {
    let experts = bias.len();
    Check::new("update_expert_bias", bias)
        .parameter("the bias", bias, experts)?
        .parameter("totals", totals, experts)?;
    if bias.device().is_cpu() { cpu::update_bias(bias, totals, rate) } else { gpu::update_bias(bias, totals, rate) }
}
