use rayon::prelude::*;

use super::{Balance, Load, Router, Routes, Scoring};
use crate::device::cpu::{TASK_LEN, add_to, fill_rows, read};
use crate::{Result, Tensor};

/// The epsilon that is added to a sum of scores, which may all underflow.
const TINY: f32 = 1e-20;

pub(super) fn forward(router: &Router, logits: &Tensor, bias: Option<&Tensor>, routes: &Routes) -> Result<()> {
    let logits = read(logits)?;
    let bias = bias.map_or(Ok(vec![0.0; router.experts]), Tensor::to_f32)?;
    let mut choices = vec![0; routes.choices.len()];
    let tokens = choices.par_chunks_mut(router.top_k).enumerate().with_min_len(TASK_LEN / router.experts);
    let bias = |token: usize| &bias[token * router.experts % bias.len()..];
    tokens.for_each(|(token, chosen)| choose(router, &scores(router, logits.row(token)), bias(token), chosen));
    fill_rows([&routes.shares, &routes.weights], |token, [shares, weights]| {
        let scores = scores(router, logits.row(token));
        let chosen = choices[token * router.top_k..][..router.top_k].iter().map(|&expert| scores[expert as usize]);
        let divisor = divisor(router, chosen.clone());
        let total = scores.iter().sum::<f32>() + TINY;
        weights.iter_mut().zip(chosen).for_each(|(weight, score)| *weight = score / divisor * router.scale);
        shares.iter_mut().zip(&scores).for_each(|(share, score)| *share = score / total);
    })?;
    routes.choices.write_raw(&choices)
}

fn scores(router: &Router, logits: &[f32]) -> Vec<f32> {
    let logits = &logits[..router.experts];
    if router.scoring == Scoring::Sigmoid {
        return logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
    }
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<_> = logits.iter().map(|logit| (logit - largest).exp()).collect();
    let total: f32 = powers.iter().sum();
    powers.into_iter().map(|power| power / total).collect()
}

fn divisor(router: &Router, chosen_scores: impl Iterator<Item = f32>) -> f32 {
    if router.normalize { chosen_scores.sum::<f32>() + TINY } else { 1.0 }
}

/// The key by which an expert is ranked. NaN ranks first, and minus infinity is reserved for what cannot be chosen.
fn choosable(key: f32) -> f32 {
    if key.is_nan() { f32::INFINITY } else { key.max(f32::MIN) }
}

/// Returns the index and value of the largest key, the first on a tie, and masks that key.
fn take_best(keys: &mut [f32]) -> (usize, f32) {
    let best = (1..keys.len()).fold(0, |best, index| if keys[index] > keys[best] { index } else { best });
    (best, std::mem::replace(&mut keys[best], f32::NEG_INFINITY))
}

fn choose(router: &Router, scores: &[f32], bias: &[f32], chosen: &mut [i32]) {
    let mut keys: Vec<_> = scores.iter().zip(bias).map(|(score, bias)| choosable(score + bias)).collect();
    if router.top_groups < router.groups {
        let size = router.experts / router.groups;
        let merit = |group: &mut [f32]| choosable((0..size.min(2)).map(|_| take_best(group).1).sum());
        let mut merits: Vec<_> = keys.clone().chunks_mut(size).map(merit).collect();
        let kept: Vec<_> = (0..router.top_groups).map(|_| take_best(&mut merits).0).collect();
        for (_, keys) in keys.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group)) {
            keys.fill(f32::NEG_INFINITY);
        }
    }
    chosen.fill_with(|| take_best(&mut keys).0 as i32);
}

pub(super) fn backward(
    router: &Router,
    logits: &Tensor,
    choices: &Tensor,
    dweights: &Tensor,
    balance: Option<&Balance>,
    dlogits: &Tensor,
) -> Result<()> {
    let logits = read(logits)?;
    let choices = choices.to_i32()?;
    let dweights = read(dweights)?;
    let (owners, slopes) = match balance {
        Some(balance) => (balance.owners.to_i32()?, share_slopes(router, balance)?),
        None => Default::default(),
    };
    fill_rows([dlogits], |token, [grads]| {
        grads.fill(0.0);
        let scores = scores(router, logits.row(token));
        let chosen = &choices[token * router.top_k..][..router.top_k];
        add_weight_grads(router, &scores, chosen, dweights.row(token), grads);
        if let Some(slopes) = owners.get(token).and_then(|&owner| slopes.get(owner as usize)) {
            let total = scores.iter().sum::<f32>() + TINY;
            let mean = weighted_sum(&scores, slopes) / total;
            grads.iter_mut().zip(slopes).for_each(|(grad, slope)| *grad += (slope - mean) / total);
        }
        let mean = weighted_sum(&scores, grads);
        for (grad, score) in grads.iter_mut().zip(scores) {
            *grad = score * if router.scoring == Scoring::Sigmoid { (1.0 - score) * *grad } else { *grad - mean };
        }
    })
}

fn add_weight_grads(router: &Router, scores: &[f32], chosen: &[i32], dweights: &[f32], dscores: &mut [f32]) {
    let picked: Vec<_> = chosen.iter().map(|&expert| scores.get(expert as usize).map_or(0.0, |&s| s)).collect();
    let divisor = divisor(router, picked.iter().copied());
    let mean = if router.normalize { weighted_sum(&picked, dweights) / divisor } else { 0.0 };
    for (&expert, dweight) in chosen.iter().zip(dweights) {
        if let Some(dscore) = dscores.get_mut(expert as usize) {
            *dscore += router.scale * (dweight - mean) / divisor;
        }
    }
}

fn weighted_sum(weights: &[f32], values: &[f32]) -> f32 {
    weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
}

/// The balancing loss's derivative by each share of each sequence.
fn share_slopes(router: &Router, balance: &Balance) -> Result<Vec<Vec<f32>>> {
    let of_sequence = |(counts, factor): (&[f32], f32)| {
        let choices = counts.iter().sum::<f32>().max(1.0);
        let unit = factor * (router.experts * router.top_k) as f32 / choices / choices;
        counts.iter().map(|count| count * unit).collect()
    };
    Ok(balance.counts.to_f32()?.chunks(router.experts).zip(balance.factors.to_f32()?).map(of_sequence).collect())
}

pub(super) fn add_load(router: &Router, routes: &Routes, owners: &Tensor, load: &Load) -> Result<()> {
    let choices = routes.choices.to_i32()?;
    let shares = read(&routes.shares)?;
    let mut sums = vec![vec![[0.0; 2]; router.experts]; load.counts.height()];
    for (token, (owner, chosen)) in owners.to_i32()?.into_iter().zip(choices.chunks(router.top_k)).enumerate() {
        let Some(sums) = sums.get_mut(owner as usize) else { continue };
        for (expert, ([count, sum], &share)) in (0..).zip(sums.iter_mut().zip(shares.row(token))) {
            *count += f64::from(u8::from(chosen.contains(&expert)));
            *sum += f64::from(share);
        }
    }
    add_to(&load.counts, sums.iter().flatten().map(|[count, _]| *count))?;
    add_to(&load.shares, sums.iter().flatten().map(|[_, sum]| *sum))
}

pub(super) fn add_balance_loss(router: &Router, balance: &Balance, shares: &Tensor, total: &Tensor) -> Result<()> {
    let terms = share_slopes(router, balance)?.into_iter().flatten().zip(shares.to_f32()?);
    add_to(total, [terms.map(|(slope, share)| f64::from(slope) * f64::from(share)).sum()])
}

pub(super) fn update_bias(bias: &Tensor, totals: &Tensor, rate: f32) -> Result<()> {
    let totals: Vec<_> = totals.to_f32()?.into_iter().map(f64::from).collect();
    let mean = totals.iter().sum::<f64>() / totals.len() as f64;
    add_to(
        bias,
        totals.iter().map(|&total| f64::from(rate) * f64::from(i8::from(total < mean) - i8::from(total > mean))),
    )
}
