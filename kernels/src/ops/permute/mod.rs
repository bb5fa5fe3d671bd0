//! MoE's permutation: moving tokens to the rows of their experts, or of those experts' ranks, and back.

mod cpu;
mod destinations;
mod gpu;
#[cfg(test)]
mod tests;

pub use self::destinations::Destinations;
use super::Groups;
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor};

/// The rows of an MoE layer's tokens, sorted by group and then by token. A group is an expert, a rank or a node.
///
/// A *choice* is one of a token's top-k experts. It has one row, or none if [`Destinations`] has left it out.
#[derive(Clone)]
pub struct Permutation {
    /// I32 `[tokens, top_k]`: the row of each choice, or −1.
    slots: Tensor,
    /// I32 `[rows, 1]`: the token of each row. Only a GPU fills it.
    pub(crate) tokens: Tensor,
    groups: Groups,
}

impl Permutation {
    /// Sorts the tokens' `choices`, I32 `[tokens, top_k]`, by expert. A choice out of range counts as the last expert.
    /// The host does not wait.
    pub fn sort(choices: &Tensor, experts: usize) -> Result<Self> {
        Self::sort_keys(choices, experts, experts, choices.len())
    }

    /// Sorts `keys` that take this many `values`. Only those below `groups` get rows, which must be at most `rows`.
    fn sort_keys(keys: &Tensor, values: usize, groups: usize, rows: usize) -> Result<Self> {
        let device = keys.device();
        let [tokens, top_k] = keys.shape();
        let fits = i32::try_from(keys.len().max(values).max(rows)).is_ok();
        Check::new("sort_choices", keys)
            .dense("choices", keys, DType::I32, keys.shape())?
            .that(fits && top_k > 0 && groups > 0, || {
                format!("{tokens} tokens cannot take {top_k} of {groups} experts")
            })?;
        let offsets = Tensor::empty(device, DType::I32, values + 1, 1)?;
        let sorted = Self {
            slots: keys.empty_like()?,
            tokens: Tensor::empty(device, DType::I32, rows, 1)?,
            groups: Groups { offsets: offsets.rows(0..groups + 1)?, rows },
        };
        let sort = if device.is_cpu() { cpu::sort } else { gpu::sort };
        sort(keys, &offsets, &sorted).map(|()| sorted)
    }

    /// The permutation of tokens with one choice each that are in order already, `counts` of them for each expert.
    pub(crate) fn of_counts(device: &Device, counts: &[usize]) -> Result<Self> {
        let runs = counts.iter().enumerate().flat_map(|(expert, &count)| std::iter::repeat_n(expert as i32, count));
        Self::sort(&Tensor::from_i32(device, &Vec::from_iter(runs))?, counts.len())
    }

    /// The range of rows that each group has.
    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.groups.rows
    }

    /// The number of tokens.
    pub fn token_count(&self) -> usize {
        self.slots.height()
    }

    /// The same permutation with only its first `rows`, which must include all that are in use.
    pub fn truncated(self, rows: usize) -> Result<Self> {
        Ok(Self { tokens: self.tokens.rows(0..rows)?, groups: Groups { rows, ..self.groups }, ..self })
    }

    /// Copies each token to its rows. `x` is an activation, or any dense tensor whose rows are whole 4-byte words.
    pub fn permute(&self, x: &Tensor) -> Result<Tensor> {
        let rows = Tensor::empty(x.device(), x.dtype(), self.rows(), x.width())?;
        let as_words = |tensor: &Tensor| match tensor.dtype() {
            DType::U8 => tensor.words()?.reshape(tensor.height(), tensor.width() / 4),
            _ => Ok(tensor.clone()),
        };
        let [source, target] = [as_words(x)?, as_words(&rows)?];
        self.check("permute", &source, &target)?;
        let permute = if x.device().is_cpu() { cpu::permute } else { gpu::permute };
        permute(&self.slots, &source, &target).map(|()| rows)
    }

    /// Sets each token of `y` to the sum of its `rows`, in the order of its choices. They are activations, or f32.
    ///
    /// The `addend` is added to the rounded sum, as a separate op would add it. Without one, this and
    /// [`permute`](Self::permute) are each other's backward.
    pub fn unpermute(&self, rows: &Tensor, addend: Option<&Tensor>, y: &Tensor) -> Result<()> {
        self.check("unpermute", y, rows)?;
        Check::new("unpermute", y).floats("y", y, y.shape())?.activations(&[("the addend", addend)], y.shape())?;
        let unpermute = if y.device().is_cpu() { cpu::unpermute } else { gpu::unpermute };
        unpermute(&self.slots, rows, addend, y)
    }

    /// Copies the weight of each choice, from dense f32 `[tokens, top_k]`, to its row of the result `[rows, 1]`.
    pub fn permute_weights(&self, weights: &Tensor) -> Result<Tensor> {
        self.of_choices()?.permute(&weights.reshape(self.slots.len(), 1)?)
    }

    /// The backward of [`Self::permute_weights`]. A choice without a row gets zero.
    pub fn unpermute_weights(&self, rows: &Tensor, weights: &Tensor) -> Result<()> {
        self.of_choices()?.unpermute(rows, None, &weights.reshape(self.slots.len(), 1)?)
    }

    /// This permutation as if each choice were a token. Its `tokens` are then meaningless.
    fn of_choices(&self) -> Result<Self> {
        Ok(Self { slots: self.slots.reshape(self.slots.len(), 1)?, ..self.clone() })
    }

    fn check(&self, op: &'static str, tokens: &Tensor, rows: &Tensor) -> Result<()> {
        let check = Check::new(op, tokens);
        check.dense("the permutation", &self.slots, DType::I32, self.slots.shape())?;
        let tensors = [("the tensor of tokens", tokens, self.token_count()), ("the tensor of rows", rows, self.rows())];
        for (name, tensor, height) in tensors {
            let shape = [height, tokens.width()];
            if tokens.dtype() == DType::Bf16 || !tensor.is_dense() {
                check.activation(name, tensor, shape)?;
            } else {
                check.dense(name, tensor, tokens.dtype(), shape)?;
            }
        }
        Ok(())
    }
}
