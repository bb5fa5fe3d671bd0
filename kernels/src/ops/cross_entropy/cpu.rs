use super::{CrossEntropy, Part};
use crate::device::cpu::scalar::exp;
use crate::device::cpu::{add_to, fill_rows, largest, read, sum_by, sum_rows};
use crate::{Result, Tensor};

pub(super) fn lse(op: &CrossEntropy, logits: &Tensor, factor: f32, lse: &Tensor) -> Result<()> {
    let logits = read(logits)?;
    fill_rows(
        [&lse.reshape(lse.len(), 1)?],
        #[inline(always)]
        |token, [lse]| lse[0] = Softmax::of_scaled(&logits.row(token)[..op.vocab], factor).lse(),
    )
}

pub(super) fn run(
    op: &CrossEntropy,
    logits: &Tensor,
    part: Option<Part>,
    targets: &Tensor,
    total: &Tensor,
    deferred: Option<[&Tensor; 2]>,
) -> Result<()> {
    let shape = logits.shape();
    let vocab = op.vocab;
    let tokens = tokens(op.vocab, part, targets)?;
    let loss = if let Some((results, scale)) = deferred.zip(op.gradient_scale) {
        let logits = read(logits)?;
        sum_rows(
            shape,
            results,
            op.terms(),
            #[inline(always)]
            |token, [lse_and_factor, at_target], losses| {
                lse_and_factor.copy_from_slice(&[f32::INFINITY, 0.0]);
                at_target[0] = 0.0;
                let Some(Token { target, whole }) = tokens[token] else { return };
                let logits = &logits.row(token)[..vocab];
                let softmax = if let Some(whole) = whole { whole } else { Softmax::of(logits) };
                let z_slope = softmax.z_slope(op);
                lse_and_factor.copy_from_slice(&[softmax.lse(), scale * (op.weight + z_slope)]);
                let Some(target) = target else { return };
                let log_probability = -softmax.loss(logits[target]);
                at_target[0] = scale * (op.weight * log_probability.exp_m1() + z_slope * log_probability.exp());
                softmax.add_losses(op, logits[target], losses);
            },
        )?
    } else if let Some(scale) = op.gradient_scale {
        sum_rows(
            shape,
            [logits],
            op.terms(),
            #[inline(always)]
            |token, [row], losses| {
                let Some(token) = tokens[token] else { return row.fill(0.0) };
                let (logits, padding) = row.split_at_mut(vocab);
                token.loss_and_gradient(op, logits, scale, losses);
                padding.fill(0.0);
            },
        )?
    } else {
        let logits = read(logits)?;
        sum_rows(
            shape,
            [],
            op.terms(),
            #[inline(always)]
            |token, [], losses| {
                let Some(Token { target: Some(target), whole }) = tokens[token] else { return };
                let logits = &logits.row(token)[..vocab];
                let softmax = if let Some(whole) = whole { whole } else { Softmax::of(logits) };
                softmax.add_losses(op, logits[target], losses);
            },
        )?
    };
    add_to(total, loss)
}

/// For each token, its target and any softmax over all shards; `None` if the token has no loss.
fn tokens(vocab: usize, part: Option<Part>, targets: &Tensor) -> Result<Vec<Option<Token>>> {
    let (first, lse) = part.map_or(Ok((0, Vec::new())), |part| part.lse.to_f32().map(|all| (part.first, all)))?;
    let token = |(token, target): (usize, i32)| {
        let target = usize::try_from(target).ok()?.checked_sub(first).filter(|&target| target < vocab);
        let of_parts = || lse[token..].iter().step_by(targets.len()).copied().collect::<Vec<_>>();
        let whole = part.map(|_| Softmax::of(&of_parts()));
        (target.is_some() || whole.is_some()).then_some(Token { target, whole })
    };
    Ok(targets.to_i32()?.into_iter().enumerate().map(token).collect())
}

/// A class has the probability `exp(logit − top) / sum`.
#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    sum: f64,
}

impl Softmax {
    #[inline(always)]
    fn of(logits: &[f32]) -> Self {
        Self::of_scaled(logits, 1.0)
    }

    #[inline(always)]
    fn of_scaled(logits: &[f32], factor: f32) -> Self {
        let top = factor * largest(logits);
        Self { top, sum: sum_by(logits, |logit| exp(factor * logit - top)) }
    }

    #[inline(always)]
    fn lse(self) -> f32 {
        (f64::from(self.top) + self.sum.ln()) as f32
    }

    #[inline(always)]
    fn loss(self, target_logit: f32) -> f32 {
        self.top - target_logit + self.sum.ln() as f32
    }

    /// The derivative of the z-loss by the log-sum-exp.
    #[inline(always)]
    fn z_slope(self, op: &CrossEntropy) -> f32 {
        2.0 * op.z_loss * self.lse()
    }

    #[inline(always)]
    fn add_losses(self, op: &CrossEntropy, target_logit: f32, losses: &mut [f32]) {
        let terms = [self.loss(target_logit), op.z_loss * self.lse().powi(2)];
        losses.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
    }
}

#[derive(Clone, Copy)]
struct Token {
    /// The target's column, if it is among these logits.
    target: Option<usize>,
    /// The softmax over the whole vocabulary, if these logits are only a shard of it.
    whole: Option<Softmax>,
}

impl Token {
    /// Adds to `losses`, and replaces the token's logits with the gradient of `scale` times its objective.
    #[inline(always)]
    fn loss_and_gradient(self, op: &CrossEntropy, logits: &mut [f32], scale: f32, losses: &mut [f32]) {
        let top = if let Some(whole) = self.whole { whole.top } else { largest(logits) };
        let target = self.target.map(|target| (target, logits[target]));
        for logit in logits.iter_mut() {
            *logit = exp(*logit - top);
        }
        let sum = if let Some(whole) = self.whole { whole.sum } else { sum_by(logits, |weight| weight) };
        let softmax = Softmax { top, sum };
        let factor = scale * (op.weight + softmax.z_slope(op)) / sum as f32;
        for weight in logits.iter_mut() {
            *weight *= factor;
        }
        let Some((target, target_logit)) = target else { return };
        logits[target] -= scale * op.weight;
        softmax.add_losses(op, target_logit, losses);
    }
}
