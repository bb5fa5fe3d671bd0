//! Context parallelism for the delta rule: it works on one run of consecutive tokens, and the sequence's other runs are
//! on other ranks.
//!
//! A run acts on the state as `S ← M S + B`, and on the state's gradient as `dS ← Mᵀ dS + Z`. So ranks exchange these
//! summaries, and each folds them into the states at its own ends. States and summaries are dense f32 with a row for
//! each sequence. A row holds, head by head, the transpose of S, of `[B | M]` or of `[Z | Mᵀ]`.

use super::{DeltaInputs, DeltaRule, DeltaSaved, Shape, cpu, gpu};
use crate::ops::Sequences;
use crate::validate::Check;
use crate::{DType, Result, Tensor};

/// The work that [`DeltaRule::summarize`] saves for [`DeltaRule::forward_from`].
pub struct DeltaPrepared(DeltaSaved);

impl DeltaRule {
    /// Does the work that needs no state, and returns each sequence's summary `[B | M]`. The caller must not change the
    /// summaries.
    pub fn summarize(&self, inputs: &DeltaInputs, sequences: &Sequences) -> Result<(Tensor, DeltaPrepared)> {
        let shape = self.shape(inputs, sequences)?;
        let summarize = if inputs.q.device().is_cpu() { cpu::summarize } else { gpu::summarize };
        let (summaries, tensors) = summarize(&shape, inputs, sequences.positions())?;
        Ok((summaries, DeltaPrepared(DeltaSaved::new(shape, tensors))))
    }

    /// As `forward`, from the sequences' initial `states`. The caller may change `states` afterwards.
    pub fn forward_from(
        &self,
        inputs: &DeltaInputs,
        sequences: &Sequences,
        prepared: DeltaPrepared,
        states: &Tensor,
    ) -> Result<(Tensor, DeltaSaved)> {
        let shape = self.shape_as_saved(inputs, sequences, &prepared.0)?;
        Check::new("delta_rule", &inputs.q).sums("states", states, shape.states())?;
        let (o, tensors) = if states.device().is_cpu() {
            cpu::forward_from(&shape, inputs, sequences.positions(), states)?
        } else {
            gpu::forward_from(&shape, inputs, &prepared.0.tensors, states)?
        };
        Ok((o, DeltaSaved::new(shape, tensors)))
    }

    /// Returns each sequence's backward summary `[Z | Mᵀ]`, in the form of the forward's. `saved` is `forward_from`'s.
    pub fn summarize_backward(
        &self,
        inputs: &DeltaInputs,
        sequences: &Sequences,
        saved: &DeltaSaved,
        d_o: &Tensor,
    ) -> Result<Tensor> {
        let shape = self.shape_as_saved(inputs, sequences, saved)?;
        Check::new("delta_rule", &inputs.q).activation("d_o", d_o, inputs.v.shape())?;
        if d_o.device().is_cpu() {
            return cpu::summarize_backward(&shape, inputs, sequences.positions(), d_o);
        }
        let [of_sequences, of_segments] = gpu::summarize_backward(&shape, inputs, &saved.tensors, d_o)?;
        saved.d_summaries.set(Some(of_segments));
        Ok(of_sequences)
    }

    /// As `backward`, given the gradients of the sequences' final states. `d_o` is what `summarize_backward` got.
    pub fn backward_from(
        &self,
        inputs: &DeltaInputs,
        sequences: &Sequences,
        saved: &DeltaSaved,
        d_o: &Tensor,
        d_states: &Tensor,
        grads: &DeltaInputs,
    ) -> Result<()> {
        self.any_backward(inputs, sequences, saved, d_o, Some(d_states), grads)
    }

    /// The summary of several runs in a row. `summaries` has a row for each run, of any number of heads.
    pub fn compose(&self, summaries: &Tensor) -> Result<Tensor> {
        let shape = self.shape_of_heads(summaries)?;
        let whole = Tensor::empty(summaries.device(), DType::F32, 1, summaries.width())?;
        let compose = if summaries.device().is_cpu() { cpu::compose } else { gpu::compose };
        compose(&shape, summaries, &whole).map(|()| whole)
    }

    /// The state that enters each of several runs in a row, given the state that enters the `first`. `summaries` is as
    /// in [`Self::compose`].
    pub fn spread(&self, summaries: &Tensor, first: &Tensor) -> Result<Tensor> {
        let shape = self.shape_of_heads(summaries)?;
        Check::new("delta_rule", summaries).sums("the first state", first, shape.states())?;
        let entering = Tensor::empty(first.device(), DType::F32, summaries.height(), first.width())?;
        let spread = if summaries.device().is_cpu() { cpu::spread } else { gpu::spread };
        spread(&shape, summaries, first, &entering).map(|()| entering)
    }

    /// The shape of one sequence with as many heads as a row of `summaries` has.
    fn shape_of_heads(&self, summaries: &Tensor) -> Result<Shape> {
        let check = Check::new("delta_rule", summaries);
        let one_head = Shape { key_heads: 1, value_heads: 1, ..self.shape_without_tokens(&check, 1)? };
        let shape = Shape { value_heads: summaries.width() / one_head.summaries()[1], ..one_head };
        check.that(!summaries.is_empty(), || "there are no summaries".into())?;
        check.sums("summaries", summaries, [summaries.height(), shape.summaries()[1]]).map(|_| shape)
    }
}

impl Shape {
    pub(super) fn states(&self) -> [usize; 2] {
        [self.sequences, self.value_heads * self.value_dim * self.key_dim]
    }

    pub(super) fn summaries(&self) -> [usize; 2] {
        [self.sequences, self.value_heads * (self.value_dim + self.key_dim) * self.key_dim]
    }
}
