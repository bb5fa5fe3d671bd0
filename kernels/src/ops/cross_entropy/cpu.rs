use super::CrossEntropy;
use crate::cpu::scalar::exp;
use crate::cpu::{add_to, largest, read, sum_by, sum_rows};
use crate::{Result, Tensor};

pub(super) fn run(op: &CrossEntropy, logits: &Tensor, targets: &Tensor, total: &Tensor) -> Result<()> {
    let (shape, vocab, targets) = (logits.shape(), op.vocab, targets.to_i32()?);
    let counted = |token: usize| usize::try_from(targets[token]).ok().filter(|&target| target < vocab);
    let loss = if let Some(scale) = op.gradient_scale {
        sum_rows(
            shape,
            [logits],
            1,
            #[inline(always)]
            |token, [row], loss| {
                let Some(target) = counted(token) else { return row.fill(0.0) };
                let (logits, padding) = row.split_at_mut(vocab);
                loss[0] += loss_and_gradient(logits, target, scale);
                padding.fill(0.0);
            },
        )?
    } else {
        let logits = read(logits)?;
        sum_rows(
            shape,
            [],
            1,
            #[inline(always)]
            |token, [], loss| {
                let Some(target) = counted(token) else { return };
                let logits = &logits.row(token)[..vocab];
                let top = largest(logits);
                loss[0] += top - logits[target] + sum_by(logits, |logit| exp(logit - top)).ln() as f32;
            },
        )?
    };
    add_to(total, loss)
}

/// Returns one token's loss, and replaces its logits with the gradient of `scale` times that.
#[inline(always)]
fn loss_and_gradient(logits: &mut [f32], target: usize, scale: f32) -> f32 {
    let top = largest(logits);
    let shortfall = top - logits[target];
    for logit in logits.iter_mut() {
        *logit = exp(*logit - top);
    }
    let sum = sum_by(logits, |weight| weight);
    let factor = scale / sum as f32;
    for weight in logits.iter_mut() {
        *weight *= factor;
    }
    logits[target] -= scale;
    shortfall + sum.ln() as f32
}
