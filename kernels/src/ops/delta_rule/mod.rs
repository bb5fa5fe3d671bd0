//! The recurrence of GDN, KDA and Mamba2, computed a chunk of tokens at a time. `docs/kernels.md` has the equations.

mod cpu;
mod gpu;
mod runs;
#[cfg(test)]
mod tests;

use std::cell::Cell;

pub use self::runs::DeltaPrepared;
use super::Sequences;
use crate::validate::Check;
use crate::{DType, Device, Result, Tensor, padded};

/// The largest head dimension of a key, and of attention's values.
pub const MAX_HEAD_DIM: usize = 256;
/// The largest head dimension of the delta rule's values. They are independent columns of the state, which a GPU takes
/// a slice at a time.
pub const MAX_VALUE_DIM: usize = 512;

/// The gated delta rule. Per value head, with a state S `[key_dim, value_dim]` that is zero at each document's start:
///
/// ```text
/// S ← diag(exp g) S      S ← S + β k (v − Sᵀk)ᵀ      o = Sᵀq
/// ```
///
/// First q and k are divided by `sqrt(Σx² + 1e-6)`, and q by `sqrt(key_dim)` too. Mamba2 has neither that nor the
/// `− Sᵀk`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    /// The number of heads of q and k.
    pub key_heads: usize,
    /// The number of value heads, a multiple of `key_heads`. Value head h reads key head
    /// `h / (value_heads / key_heads)`.
    pub value_heads: usize,
    /// The head dimension of q and k, before padding.
    pub key_dim: usize,
    /// The head dimension of v, before padding.
    pub value_dim: usize,
    /// The form of the recurrence.
    pub recurrence: Recurrence,
}

/// The forms of the recurrence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recurrence {
    /// The delta rule with β up to 1.
    Delta,
    /// The delta rule with β up to 2, which needs extra precision on a GPU.
    DeltaUpToTwo,
    /// Mamba2's `S ← exp(g) S + β k vᵀ` for any β ≥ 0, with one decay per head: q, k and v are its C, B and x.
    Mamba2,
}

/// The delta rule's inputs, or their gradients.
#[derive(Clone, Debug)]
pub struct DeltaInputs {
    /// The queries, `[tokens, key_heads × padded(key_dim)]`.
    pub q: Tensor,
    /// The keys, in the shape of q.
    pub k: Tensor,
    /// The values, `[tokens, value_heads × padded(value_dim)]`.
    pub v: Tensor,
    /// The log decay, at most 0, dense f32: `[tokens, value_heads]` for GDN, and for KDA
    /// `[tokens, value_heads × padded(key_dim)]`.
    pub g: Tensor,
    /// The write strength, dense f32 `[tokens, value_heads]`.
    pub beta: Tensor,
    /// Mamba2's D, one f32 for each value head: v times it is added to o. Its gradient is accumulated.
    pub skip: Option<Tensor>,
}

impl DeltaInputs {
    /// Dense tensors of the same shapes, for the gradients. That of `skip` is zero.
    pub(crate) fn empty_like(&self) -> Result<Self> {
        let [q, k, v, g, beta] = [&self.q, &self.k, &self.v, &self.g, &self.beta].map(Tensor::empty_like);
        let skip =
            self.skip.as_ref().map(|skip| Tensor::zeros(skip.device(), DType::F32, 1, skip.len())).transpose()?;
        Ok(Self { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip })
    }
}

/// The tensors that the forward saves for the backward. Their layout differs between the CPU and a GPU.
pub struct DeltaSaved {
    shape: Shape,
    tensors: Vec<Tensor>,
    /// The segments' summaries from `summarize_backward`, which the backward would otherwise compute again.
    d_summaries: Cell<Option<Tensor>>,
}

impl DeltaSaved {
    fn new(shape: Shape, tensors: Vec<Tensor>) -> Self {
        Self { shape, tensors, d_summaries: Cell::new(None) }
    }
}

/// The sizes of one call, with padded head dimensions.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Shape {
    sequences: usize,
    length: usize,
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    /// Whether the decay is per key channel, as in KDA, rather than per head.
    per_channel: bool,
    recurrence: Recurrence,
    /// The factor on q, after its norm if it has one.
    scale: f32,
}

impl DeltaRule {
    /// Returns o, in the shape of v, and what the backward needs.
    pub fn forward(&self, inputs: &DeltaInputs, sequences: &Sequences) -> Result<(Tensor, DeltaSaved)> {
        let shape = self.shape(inputs, sequences)?;
        let forward = if inputs.q.device().is_cpu() { cpu::forward } else { gpu::forward };
        let (o, tensors) = forward(&shape, inputs, sequences.positions(), None)?;
        Ok((o, DeltaSaved::new(shape, tensors)))
    }

    /// The states before any token: dense f32, with a row for each sequence.
    pub fn zero_state(&self, device: &Device, sequences: usize) -> Result<Tensor> {
        Tensor::zeros(device, DType::F32, sequences, self.value_heads * padded(self.value_dim) * padded(self.key_dim))
    }

    /// Decodes: returns o for tokens that follow those which left `state`, and advances `state` past them. It has no
    /// backward.
    pub fn resume(&self, inputs: &DeltaInputs, sequences: &Sequences, state: &Tensor) -> Result<Tensor> {
        let shape = self.shape(inputs, sequences)?;
        Check::new("delta_rule", &inputs.q).sums("state", state, shape.states())?;
        let forward = if inputs.q.device().is_cpu() { cpu::forward } else { gpu::forward };
        forward(&shape, inputs, sequences.positions(), Some(state)).map(|(o, _)| o)
    }

    /// Sets every tensor of `grads`, from the output's gradient.
    pub fn backward(
        &self,
        inputs: &DeltaInputs,
        sequences: &Sequences,
        saved: &DeltaSaved,
        d_o: &Tensor,
        grads: &DeltaInputs,
    ) -> Result<()> {
        self.any_backward(inputs, sequences, saved, d_o, None, grads)
    }

    fn any_backward(
        &self,
        inputs: &DeltaInputs,
        sequences: &Sequences,
        saved: &DeltaSaved,
        d_o: &Tensor,
        d_states: Option<&Tensor>,
        grads: &DeltaInputs,
    ) -> Result<()> {
        let shape = self.shape_as_saved(inputs, sequences, saved)?;
        let check = Check::new("delta_rule", &inputs.q);
        self.shape_as_saved(grads, sequences, saved)?;
        check.that(grads.skip.is_some() == inputs.skip.is_some(), || "the skip and its gradient go together".into())?;
        check.activation("d_o", d_o, inputs.v.shape())?.activation("dq", &grads.q, inputs.q.shape())?;
        d_states.map(|d_states| check.sums("d_states", d_states, shape.states())).transpose()?;
        let summaries = d_states.and(saved.d_summaries.take());
        if d_o.device().is_cpu() {
            cpu::backward(&shape, inputs, sequences.positions(), &saved.tensors, d_o, d_states, grads)
        } else {
            gpu::backward(&shape, inputs, &saved.tensors, d_o, [d_states, summaries.as_ref()], grads)
        }
    }

    fn shape_as_saved(&self, inputs: &DeltaInputs, sequences: &Sequences, saved: &DeltaSaved) -> Result<Shape> {
        let one_device = saved.tensors.iter().all(|tensor| tensor.device().shares_memory_with(inputs.q.device()));
        let one_call = one_device && self.shape(inputs, sequences)? == saved.shape;
        Check::new("delta_rule", &inputs.q)
            .that(one_call, || "the inputs, gradients and saved tensors must be of one call".into())?;
        Ok(saved.shape)
    }

    fn shape(&self, inputs: &DeltaInputs, sequences: &Sequences) -> Result<Shape> {
        let check = Check::new("delta_rule", &inputs.q);
        let tokens = sequences.tokens();
        let shape = self.shape_without_tokens(&check, sequences.count())?;
        let Shape { key_heads, value_heads, key_dim, value_dim, .. } = shape;
        let per_channel = inputs.g.width() != value_heads && self.recurrence != Recurrence::Mamba2;
        check
            .activation("q", &inputs.q, [tokens, key_heads * key_dim])?
            .activation("k", &inputs.k, [tokens, key_heads * key_dim])?
            .activation("v", &inputs.v, [tokens, value_heads * value_dim])?
            .dense("g", &inputs.g, DType::F32, [tokens, value_heads * if per_channel { key_dim } else { 1 }])?
            .that(!per_channel || inputs.g.is_vectorized(), || "g must be aligned to 8 elements".into())?
            .dense("beta", &inputs.beta, DType::F32, [tokens, value_heads])?
            .dense("positions", sequences.positions(), DType::I32, [tokens, 1])?;
        if let Some(skip) = &inputs.skip {
            let is_mamba2 = self.recurrence == Recurrence::Mamba2;
            check.that(is_mamba2, || "only Mamba2 has a skip".into())?.parameter("skip", skip, value_heads)?;
        }
        Ok(Shape { length: sequences.length(), per_channel, ..shape })
    }

    fn shape_without_tokens(&self, check: &Check, sequences: usize) -> Result<Shape> {
        let Self { key_heads, value_heads, recurrence, .. } = *self;
        let dims_fit = (1..=MAX_HEAD_DIM).contains(&self.key_dim) && (1..=MAX_VALUE_DIM).contains(&self.value_dim);
        let heads_fit = value_heads > 0 && value_heads.is_multiple_of(key_heads);
        check.that(dims_fit && heads_fit, || format!("{self:?} is not supported"))?;
        Ok(Shape {
            sequences,
            length: 0,
            key_heads,
            value_heads,
            key_dim: padded(self.key_dim),
            value_dim: padded(self.value_dim),
            per_channel: false,
            recurrence,
            scale: if recurrence == Recurrence::Mamba2 { 1.0 } else { (self.key_dim as f32).sqrt().recip() },
        })
    }
}
