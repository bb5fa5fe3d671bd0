//! The chunked recurrence of GDN, KDA and Mamba2: on one rank, from a cached state, or across context-parallel ranks.

use primus_rt_kernels::ops::{DeltaInputs, DeltaRule, DeltaSaved, Sequences};

use super::token_info::{SequenceMode, TokenInfo};
use crate::autograd::{Ctx, Saved, Tape, Var};
use crate::error::Result;
use crate::options::Recompute;
use crate::parallel::Direction;
use crate::params::ParamId;

/// The intermediate results of the recurrence's forward, which its backward reads.
enum Intermediates {
    Kept(Saved<DeltaSaved>),
    /// Selective recompute runs the forward again. It keeps only the initial states that came from other ranks.
    Recomputed {
        initial_states: Option<Saved>,
    },
}

impl Intermediates {
    fn take(self, ctx: Ctx, op: DeltaRule, values: &DeltaInputs, sequences: &Sequences) -> Result<DeltaSaved> {
        match self {
            Self::Kept(saved) => saved.take(ctx),
            Self::Recomputed { initial_states: None } => Ok(op.forward(values, sequences)?.1),
            Self::Recomputed { initial_states: Some(states) } => {
                Ok(op.forward_from(values, sequences, op.summarize(values, sequences)?.1, &states.take(ctx)?)?.1)
            }
        }
    }
}

impl Tape<'_> {
    /// Runs the recurrence on `inputs`, which are q, k, v, the log decay and β.
    ///
    /// `skip` is Mamba2's `D`: each head's v, times that weight, is added to the output.
    pub fn delta_rule(
        &mut self,
        inputs: [Var; 5],
        op: DeltaRule,
        skip: Option<ParamId>,
        tokens: &TokenInfo,
    ) -> Result<Var> {
        let [q, k, v, g, beta] = inputs.each_ref().map(|input| input.value.clone());
        let values = DeltaInputs { q, k, v, g, beta, skip: self.ctx.params.optional_weight(skip)? };
        let inputs = inputs.map(Var::save);
        let sequences = tokens.sequences.clone();
        let zigzag = tokens.zigzag();
        let ((o, saved), initial_states) = match &tokens.mode {
            SequenceMode::Local => (op.forward(&values, &sequences)?, None),
            SequenceMode::Decode(cache) => {
                let state = cache.next(|| op.zero_state(self.ctx.device, 1))?;
                return Ok(Var::new(op.resume(&values, &sequences, &state)?).0);
            }
            SequenceMode::ContextParallel { zigzag, .. } => {
                let (summaries, prepared) = op.summarize(&values, &sequences)?;
                let states = self.once(|| zigzag.incoming_states(self.ctx, op, &summaries, Direction::ToLater))?;
                (op.forward_from(&values, &sequences, prepared, &states)?, Some(states))
            }
        };
        let intermediates = if self.recompute() == Some(Recompute::Selective) {
            Intermediates::Recomputed { initial_states: initial_states.map(Saved::keep) }
        } else {
            Intermediates::Kept(Saved::keep(saved))
        };
        Ok(self.record(o, move |backward, dy| {
            let ctx = backward.ctx;
            let [q, k, v, g, beta] = inputs.each_ref().map(|(value, _)| value.get(ctx));
            let values =
                DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip: ctx.params.optional_weight(skip)? };
            let saved = intermediates.take(ctx, op, &values, &sequences)?;
            let [q, k, v, g, beta] = inputs.map(|(_, gradient)| gradient.open());
            let skip = ctx.optional_gradient_or_scratch(skip)?;
            let grads = DeltaInputs { q: q?, k: k?, v: v?, g: g?, beta: beta?, skip };
            if let Some(zigzag) = zigzag {
                let summaries = op.summarize_backward(&values, &sequences, &saved, &dy)?;
                let d_states = zigzag.incoming_states(ctx, op, &summaries, Direction::ToEarlier)?;
                op.backward_from(&values, &sequences, &saved, &dy, &d_states, &grads)?;
            } else {
                op.backward(&values, &sequences, &saved, &dy, &grads)?;
            }
            Ok(())
        }))
    }
}
