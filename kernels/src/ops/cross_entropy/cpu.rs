use super::{CrossEntropy, Part};
use crate::device::cpu::scalar::exp;
use crate::device::cpu::{add_to, fill_rows, largest, read, sum_by, sum_rows};
use crate::{Result, Tensor};

pub(super) fn lse(op: &CrossEntropy, logits: &Tensor, lse: &Tensor) -> Result<()> {
    let logits = read(logits)?;
    fill_rows(
        [&lse.reshape(lse.len(), 1)?],
        #[inline(always)]
        |token, [lse]| lse[0] = Softmax::of(&logits.row(token)[..op.vocab]).lse(),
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
            1,
            #[inline(always)]
            |token, [lse, at_target], loss| {
                (lse[0], at_target[0]) = (f32::INFINITY, 0.0);
                let Some(Token { target, whole }) = tokens[token] else { return };
                let logits = &logits.row(token)[..vocab];
                let softmax = if let Some(whole) = whole { whole } else { Softmax::of(logits) };
                lse[0] = softmax.lse();
                let Some(own) = target.map(|target| softmax.loss(logits[target])) else { return };
                at_target[0] = scale * (-own).exp_m1();
                loss[0] += own;
            },
        )?
    } else if let Some(scale) = op.gradient_scale {
        sum_rows(
            shape,
            [logits],
            1,
            #[inline(always)]
            |token, [row], loss| {
                let Some(token) = tokens[token] else { return row.fill(0.0) };
                let (logits, padding) = row.split_at_mut(vocab);
                loss[0] += token.loss_and_gradient(logits, scale);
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
                let Some(Token { target: Some(target), whole }) = tokens[token] else { return };
                let logits = &logits.row(token)[..vocab];
                let softmax = if let Some(whole) = whole { whole } else { Softmax::of(logits) };
                loss[0] += softmax.loss(logits[target]);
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
        let top = largest(logits);
        Self { top, sum: sum_by(logits, |logit| exp(logit - top)) }
    }

    #[inline(always)]
    fn lse(self) -> f32 {
        (f64::from(self.top) + self.sum.ln()) as f32
    }

    #[inline(always)]
    fn loss(self, target_logit: f32) -> f32 {
        self.top - target_logit + self.sum.ln() as f32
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
    /// Returns the token's loss, and replaces its logits with the gradient of `scale` times that loss.
    #[inline(always)]
    fn loss_and_gradient(self, logits: &mut [f32], scale: f32) -> f32 {
        let top = if let Some(whole) = self.whole { whole.top } else { largest(logits) };
        let target = self.target.map(|target| (target, logits[target]));
        for logit in logits.iter_mut() {
            *logit = exp(*logit - top);
        }
        let sum = if let Some(whole) = self.whole { whole.sum } else { sum_by(logits, |weight| weight) };
        let factor = scale / sum as f32;
        for weight in logits.iter_mut() {
            *weight *= factor;
        }
        let Some((target, target_logit)) = target else { return 0.0 };
        logits[target] -= scale;
        Softmax { top, sum }.loss(target_logit)
    }
}
