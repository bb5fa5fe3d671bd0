//! The learning-rate schedule: a linear warm-up, and then a constant rate or a linear, cosine or WSD decay.

use std::f64::consts::PI;

use crate::checkpoint::RunState;
use crate::config::{LrDecay, LrSchedule};

impl RunState {
    /// The schedule's step at the run's `step`, if each step from this state on has `step_tokens`.
    pub(super) fn schedule_step(&self, step: u64, step_tokens: u64) -> f64 {
        let tokens = self.tokens as f64 + (step as f64 - self.step as f64) * step_tokens as f64;
        self.schedule_step_tokens.map_or(step as f64, |unit| tokens / unit.get() as f64)
    }
}

impl LrSchedule {
    /// The learning rate of `step`, counted from 1. In a schedule that follows tokens, that may be a fraction.
    pub fn at(&self, step: f64) -> f64 {
        if step <= self.warmup_steps as f64 {
            return self.lr * step / self.warmup_steps as f64;
        }
        let fall_starts = match self.schedule {
            LrDecay::Constant => return self.lr,
            LrDecay::Linear | LrDecay::Cosine => self.warmup_steps,
            LrDecay::Wsd => self.decay_steps.saturating_sub(self.cooldown_steps).max(self.warmup_steps),
        };
        if step <= fall_starts as f64 {
            return self.lr;
        }
        if step >= self.decay_steps as f64 {
            return self.min_lr;
        }
        let progress = (step - fall_starts as f64) / (self.decay_steps - fall_starts) as f64;
        let left = if self.schedule == LrDecay::Cosine { (1.0 + (PI * progress).cos()) / 2.0 } else { 1.0 - progress };
        self.min_lr + (self.lr - self.min_lr) * left
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_their_schedules() {
        let half = std::f64::consts::FRAC_1_SQRT_2;
        let cases = [
            (LrDecay::Constant, [4.5, 9.0, 9.0, 9.0, 9.0, 9.0, 9.0]),
            (LrDecay::Linear, [4.5, 9.0, 7.0, 5.0, 3.0, 1.0, 1.0]),
            (LrDecay::Cosine, [4.5, 9.0, 5.0 + 4.0 * half, 5.0, 5.0 - 4.0 * half, 1.0, 1.0]),
            (LrDecay::Wsd, [4.5, 9.0, 9.0, 9.0, 5.0, 1.0, 1.0]),
        ];
        for (schedule, want) in cases {
            let rate =
                LrSchedule { schedule, lr: 9.0, min_lr: 1.0, warmup_steps: 2, decay_steps: 6, cooldown_steps: 2 };
            for (step, want) in (1_u32..).map(f64::from).zip(want) {
                assert!((rate.at(step) - want).abs() < 1e-12, "{schedule:?} at {step}: {}", rate.at(step));
            }
        }
    }

    #[test]
    fn lengths_that_overlap_keep_the_rate_in_range() {
        for schedule in [LrDecay::Linear, LrDecay::Cosine, LrDecay::Wsd] {
            for (warmup_steps, decay_steps, cooldown_steps) in [(0, 1, 0), (5, 5, 0), (9, 3, 1), (2, 6, 100)] {
                let rate = LrSchedule { schedule, lr: 9.0, min_lr: 1.0, warmup_steps, decay_steps, cooldown_steps };
                assert!((1..12).all(|step| (1.0..=9.0).contains(&rate.at(step.into()))), "{rate:?}");
                assert_eq!(rate.at(11.0), 1.0);
            }
        }
    }
}
