//! What the planner needs to know of a schedule: its bubble, and the activations that it keeps.

use super::{ResolvedSchedule, Work};
use crate::Result;

/// The passes whose activations a rank holds at some moment. A pass is one chunk on one micro-batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeldPasses {
    /// The number of forward passes that wait for their backward.
    pub passes: usize,
    /// The number of backward passes that wait for their weight-gradient half.
    pub weight_passes: usize,
}

impl ResolvedSchedule {
    /// The pipeline bubble: the share of a step for which a rank waits, if each chunk takes these times for a forward
    /// pass and for the two halves of a backward pass.
    pub fn idle_share_at(&self, [forward, inputs, weights]: [u64; 3]) -> Result<f64> {
        let duration = |work| match work {
            Work::Forward => forward,
            Work::Backward => inputs + weights,
            Work::BackwardInputs => inputs,
            Work::BackwardWeights => weights,
        };
        let step = self.end_times(duration)?.into_iter().flatten().max().unwrap_or(1);
        let work: u64 = self.actions.iter().flatten().map(|action| duration(action.work)).sum();
        Ok(1.0 - work as f64 / (step * self.actions.len() as u64) as f64)
    }

    /// Whether backward passes are split into input gradients and weight gradients, as in zero-bubble schedules.
    pub fn splits_backward(&self) -> bool {
        self.actions.iter().flatten().any(|action| action.work == Work::BackwardInputs)
    }

    /// Each rank's candidates for its peak memory: the moments that no other exceeds in both kinds of pass.
    pub fn held_passes(&self) -> Vec<Vec<HeldPasses>> {
        let covers = |a: &HeldPasses, b: &HeldPasses| a.passes >= b.passes && a.weight_passes >= b.weight_passes;
        let of_rank = |actions: &Vec<super::Action>| {
            let mut now = HeldPasses::default();
            let mut peaks = Vec::new();
            for action in actions {
                match action.work {
                    Work::Forward => now.passes += 1,
                    Work::Backward => now.passes -= 1,
                    Work::BackwardInputs => {
                        now.passes -= 1;
                        now.weight_passes += 1;
                    }
                    Work::BackwardWeights => now.weight_passes -= 1,
                }
                if !peaks.iter().any(|peak| covers(peak, &now)) {
                    peaks.retain(|peak| !covers(&now, peak));
                    peaks.push(now);
                }
            }
            peaks
        };
        self.actions.iter().map(of_rank).collect()
    }
}
