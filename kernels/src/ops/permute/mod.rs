//! MoE's permutation: moving tokens to their experts' rows, and back.

mod cpu;
mod gpu;
#[cfg(test)]
mod tests;

use super::Groups;
use crate::validate::Check;
use crate::{DType, Device, Error, Result, Tensor};

/// The largest number of tokens, up to which counts are exact in f32.
const MAX_TOKENS: usize = 1 << 24;

/// The order of an MoE layer's `tokens × top_k` rows, sorted by expert and then by token. A *choice* is one of a
/// token's top-k experts, and has one row.
#[derive(Clone)]
pub struct Permutation {
    /// I32 `[tokens, top_k]`: the row of each choice.
    slots: Tensor,
    /// I32 `[rows, 1]`: the token of each row. Only a GPU fills it.
    pub(crate) tokens: Tensor,
    counts: Tensor,
    groups: Groups,
}

impl Permutation {
    /// Sorts the tokens' `choices`, I32 `[tokens, top_k]`, by expert. A choice out of range counts as the last expert.
    /// The host does not wait.
    pub fn sort(choices: &Tensor, experts: usize) -> Result<Self> {
        let device = choices.device();
        let [tokens, top_k] = choices.shape();
        let fits = tokens <= MAX_TOKENS && i32::try_from(choices.len().max(experts)).is_ok();
        Check::new("sort_choices", choices)
            .dense("choices", choices, DType::I32, choices.shape())?
            .that(fits && top_k > 0 && experts > 0, || {
                format!("{tokens} tokens cannot take {top_k} of {experts} experts")
            })?;
        let offsets = Tensor::empty(device, DType::I32, experts + 1, 1)?;
        let sorted = Self {
            slots: choices.empty_like()?,
            tokens: Tensor::empty(device, DType::I32, choices.len(), 1)?,
            counts: Tensor::empty(device, DType::F32, 1, experts)?,
            groups: Groups { offsets, rows: choices.len() },
        };
        if device.is_cpu() { cpu::sort(choices, &sorted) } else { gpu::sort(choices, &sorted) }.map(|()| sorted)
    }

    /// Sorts by expert the rows that an all-to-all delivered by source rank and then by expert, with
    /// `counts[source * experts + expert]` of each. Every such row is a token with one choice.
    pub fn regroup(device: &Device, counts: &[usize], experts: usize) -> Result<Self> {
        let rows = counts.iter().fold(0, |rows: usize, &count| rows.saturating_add(count));
        if rows > MAX_TOKENS || experts == 0 || !counts.len().is_multiple_of(experts) {
            let fault = format!("{} counts of {rows} rows in all cannot go to {experts} experts", counts.len());
            return Err(Error::argument("regroup", fault));
        }
        let runs = counts.iter().enumerate().map(|(run, &count)| std::iter::repeat_n((run % experts) as i32, count));
        Self::sort(&Tensor::from_i32(device, &runs.flatten().collect::<Vec<_>>())?, experts)
    }

    /// The number of rows of each expert, as f32 `[1, experts]`.
    pub fn counts(&self) -> &Tensor {
        &self.counts
    }

    /// The range of rows that each expert has.
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// The number of rows: tokens × top_k.
    pub fn rows(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn token_count(&self) -> usize {
        self.slots.height()
    }

    /// Copies each token to its rows.
    pub fn permute(&self, x: &Tensor) -> Result<Tensor> {
        let rows = Tensor::empty(x.device(), x.dtype(), self.slots.len(), x.width())?;
        self.check("permute", x, &rows, None)?;
        let permute = if x.device().is_cpu() { cpu::permute } else { gpu::permute };
        permute(&self.slots, x, &rows).map(|()| rows)
    }

    /// Sets each token of `x` to the sum of its rows. This and [`permute`](Self::permute) are each other's backward.
    pub fn unpermute(&self, rows: &Tensor, x: &Tensor) -> Result<()> {
        self.gather("unpermute", rows, None, x)
    }

    /// Returns the sum of each token's rows times its `weights`, which are f32 `[tokens, top_k]`, in their order.
    pub fn combine(&self, rows: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let y = Tensor::empty(rows.device(), rows.dtype(), self.slots.height(), rows.width())?;
        self.gather("combine", rows, Some(weights), &y).map(|()| y)
    }

    /// Sets `drows` and `dweights`.
    pub fn combine_backward(
        &self,
        rows: &Tensor,
        weights: &Tensor,
        dy: &Tensor,
        drows: &Tensor,
        dweights: &Tensor,
    ) -> Result<()> {
        self.check("combine_backward", dy, rows, Some(weights))?;
        self.check("combine_backward", dy, drows, Some(dweights))?;
        let backward = if dy.device().is_cpu() { cpu::combine_backward } else { gpu::combine_backward };
        backward(&self.slots, rows, weights, dy, [drows, dweights])
    }

    fn gather(&self, op: &'static str, rows: &Tensor, weights: Option<&Tensor>, y: &Tensor) -> Result<()> {
        self.check(op, y, rows, weights)?;
        let combine = if y.device().is_cpu() { cpu::combine } else { gpu::combine };
        combine(&self.slots, rows, weights, y)
    }

    fn check(&self, op: &'static str, tokens: &Tensor, rows: &Tensor, weights: Option<&Tensor>) -> Result<()> {
        let check = Check::new(op, tokens);
        let shape = self.slots.shape();
        check
            .dense("the permutation", &self.slots, DType::I32, shape)?
            .activation("the tensor of tokens", tokens, [self.slots.height(), tokens.width()])?
            .activation("the tensor of rows", rows, [self.slots.len(), tokens.width()])?;
        weights.map_or(Ok(()), |weights| check.dense("the tensor of weights", weights, DType::F32, shape).map(drop))
    }
}
