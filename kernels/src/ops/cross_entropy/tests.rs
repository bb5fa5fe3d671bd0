use std::ops::Range;

use super::CrossEntropy;
use crate::quantize::{Element, Quantizer, Scaling, Source};
use crate::testing::{Grid, Heads, Tolerance, Trial, grid, on_every_device};
use crate::{DType, Result, Tensor};

pub(crate) const SCALE: f32 = 0.25;

/// Tokens, the vocabulary, and the logits' range.
type Case = (usize, usize, Range<f64>);

const CASES: [(&str, Case); 11] = [
    ("one class", (7, 1, -4.0..4.0)),
    ("one token", (1, 256, -4.0..4.0)),
    ("an odd vocabulary", (37, 131, -4.0..4.0)),
    ("equal logits, so the padding would count", (7, 127, 0.0..0.0)),
    ("logits far below the padding's zeros", (7, 131, -210.0..-200.0)),
    ("exp(logit) overflows", (37, 131, 100.0..300.0)),
    ("many rows", (9001, 131, -4.0..4.0)),
    ("32000 classes", (7, 32000, -8.0..8.0)),
    ("50257 classes", (7, 50257, -8.0..8.0)),
    ("128256 classes", (5, 128_256, -8.0..8.0)),
    ("262144 classes", (5, 262_144, -8.0..8.0)),
];

on_every_device!(CASES, matches_twin);

/// The summed loss, and the softmax of each counted row.
pub(crate) fn twin(logits: &Grid, targets: &[i32]) -> (f64, Grid) {
    let mut loss = 0.0;
    let mut softmax = grid(logits.len(), logits[0].len(), |_, _| 0.0);
    for ((logits, &target), softmax) in logits.iter().zip(targets).zip(&mut softmax) {
        if let Some(chosen) = logits.get(target as usize) {
            let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
            loss -= (chosen.exp() / sum).ln();
            *softmax = logits.iter().map(|logit| logit.exp() / sum).collect();
        }
    }
    (loss, softmax)
}

/// Random classes, with those at and past both ends of the vocabulary.
pub(crate) fn targets(t: &mut Trial, tokens: usize, vocab: usize) -> Vec<i32> {
    let edges = [vocab as i32 - 1, -1, 0, vocab as i32];
    let target = |i: usize| edges.get(i % 9).copied().unwrap_or_else(|| t.random.uniform(&(0.0..vocab as f64)) as i32);
    (0..tokens).map(target).collect()
}

fn matches_twin(t: &mut Trial, &(tokens, vocab, ref range): &Case) -> Result<()> {
    let heads = Heads::padded(1, vocab);
    let one = Heads::exact(1);
    let logits = t.input(tokens, heads, range.clone())?;
    let targets = targets(t, tokens, vocab);
    let (loss, softmax) = twin(&logits.values, &targets);

    let total = t.parameter(1, one, 1.0..2.0)?;
    let got = deferred(t, &logits.tensor, vocab, None, &targets, &total.tensor)?;
    t.check_within(Tolerance::relative(1e-5), "deferred loss", &total.tensor, one, &vec![vec![total[0][0] + loss]])?;
    check_deferred(t, &got, &targets, &softmax);

    for (name, gradient_scale) in [("loss alone", None), ("loss", Some(SCALE))] {
        t.check_within(Tolerance::relative(0.0), "untouched logits", &logits.tensor, heads, &logits.values)?;
        let op = CrossEntropy::new(vocab, gradient_scale);
        let total = t.parameter(1, one, 1.0..2.0)?;
        op.run(&logits.tensor, &Tensor::from_i32(&t.device, &targets)?, &total.tensor)?;
        t.check_within(Tolerance::relative(1e-5), name, &total.tensor, one, &vec![vec![total[0][0] + loss]])?;
    }

    let got = t.download("dlogits", &logits.tensor, heads)?;
    check_gradient(t, &got, &targets, &softmax);
    Ok(())
}

/// The gradient from its two terms, the larger of which is quantized.
fn deferred(
    t: &mut Trial,
    logits: &Tensor,
    vocab: usize,
    part: Option<(usize, &Tensor)>,
    targets: &[i32],
    total: &Tensor,
) -> Result<Grid> {
    let ids = Tensor::from_i32(&t.device, targets)?;
    let at_targets = t.dense_output(DType::F32, [targets.len(), 1], 0)?;
    let others =
        Source::cross_entropy_grad(CrossEntropy::new(vocab, Some(SCALE)), logits, part, &ids, total, &at_targets)?;
    let quantizer = Quantizer { element: Element::E5M2, scaling: Scaling::Mx, seen: None };
    let [others] = quantizer.copies(&others, [false], false)?;
    let mut gradient = t.download("deferred dlogits", &others.values, Heads::padded(1, vocab))?;
    for ((row, &target), entry) in gradient.iter_mut().zip(targets).zip(at_targets.to_f32()?) {
        match row.get_mut((target as usize).wrapping_sub(part.map_or(0, |(first, _)| first))) {
            Some(zero) => *zero += f64::from(entry),
            None => assert_eq!(entry, 0.0),
        }
    }
    Ok(gradient)
}

/// Targets are exact, and the others within half of E5M2's step.
fn check_deferred(t: &mut Trial, got: &Grid, targets: &[i32], softmax: &Grid) {
    let unrounded = grid(got.len(), got[0].len(), |i, c| {
        let want = f64::from(SCALE) * softmax[i][c];
        let largest = f64::from(SCALE);
        let is_near = (got[i][c] - want).abs() <= 0.13 * want + 1e-9 * largest;
        if is_near && c as i32 != targets[i] { want } else { got[i][c] }
    });
    check_gradient(t, &unrounded, targets, softmax);
}

/// The targets' gradients are checked apart, since they would hide errors in the many small ones.
fn check_gradient(t: &mut Trial, got: &Grid, targets: &[i32], softmax: &Grid) {
    let tokens = got.len();
    let vocab = got[0].len();
    for (name, of_targets, floor) in [("dlogits of targets", true, 1e-3), ("other dlogits", false, 1e-12)] {
        let part = |i: usize, c: usize, value| if (c as i32 == targets[i]) == of_targets { value } else { 0.0 };
        let want = grid(tokens, vocab, |i, c| part(i, c, f64::from(SCALE) * (softmax[i][c] - f64::from(of_targets))));
        let tolerance = Tolerance { floor, ..t.tolerance(t.dtype) };
        t.report.compare(name, &grid(tokens, vocab, |i, c| part(i, c, got[i][c])), &want, tolerance);
    }
}

mod in_parts {
    use super::*;

    /// Tokens, the classes of each part, and the logits' range.
    type Case = (usize, &'static [usize], Range<f64>);

    const CASES: [(&str, Case); 7] = [
        ("one part", (9, &[131], -4.0..4.0)),
        ("uneven parts", (37, &[44, 1, 86], -4.0..4.0)),
        ("equal logits, so the padding would count", (9, &[32, 32, 32, 31], 0.0..0.0)),
        ("logits far below the padding's zeros", (9, &[66, 65], -110.0..-100.0)),
        ("exp(logit) overflows, and one part outweighs the others", (37, &[3, 5, 2], 20.0..120.0)),
        ("many rows", (3001, &[20, 19], -4.0..4.0)),
        ("50257 classes", (7, &[25129, 25128], -8.0..8.0)),
    ];

    on_every_device!(CASES, matches_twin);

    fn matches_twin(t: &mut Trial, &(tokens, sizes, ref range): &Case) -> Result<()> {
        let vocab: usize = sizes.iter().sum();
        let one = Heads::exact(1);
        let parts = sizes.iter().map(|&size| t.input(tokens, Heads::padded(1, size), range.clone()));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let join =
            |parts: Vec<Grid>| (0..tokens).map(|i| parts.iter().flat_map(|part| part[i].clone()).collect()).collect();
        let edges = [vocab - 1, 0, sizes[0] - 1, sizes[0] % vocab].map(|edge| edge as i32);
        let target = |i: usize| if i % 9 == 4 { -1 } else { *edges.get(i % 9).unwrap_or(&((i * i % vocab) as i32)) };
        let targets: Vec<i32> = (0..tokens).map(target).collect();
        let (loss, softmax) = twin(&join(parts.iter().map(|part| part.values.clone()).collect()), &targets);

        let lse = t.dense_output(DType::F32, [parts.len(), tokens], 0)?;
        for (index, (part, &vocab)) in parts.iter().zip(sizes).enumerate() {
            CrossEntropy::new(vocab, Some(SCALE)).lse(&part.tensor, &lse.rows(index..index + 1)?)?;
        }
        let total = t.parameter(1, one, 1.0..2.0)?;
        let got = parts.iter().zip(sizes).enumerate().map(|(index, (part, &vocab))| {
            deferred(t, &part.tensor, vocab, Some((sizes[..index].iter().sum(), &lse)), &targets, &total.tensor)
        });
        let got = join(got.collect::<Result<_>>()?);
        check_deferred(t, &got, &targets, &softmax);
        t.check_within(
            Tolerance::relative(1e-5),
            "deferred loss",
            &total.tensor,
            one,
            &vec![vec![total[0][0] + loss]],
        )?;

        for (name, gradient_scale) in [("loss alone", None), ("loss", Some(SCALE))] {
            let total = t.parameter(1, one, 1.0..2.0)?;
            let ids = Tensor::from_i32(&t.device, &targets)?;
            for (index, (part, &vocab)) in parts.iter().zip(sizes).enumerate() {
                t.check_within(Tolerance::relative(0.0), "untouched logits", &part.tensor, part.heads, &part.values)?;
                let op = CrossEntropy::new(vocab, gradient_scale);
                let first = sizes[..index].iter().sum();
                op.run_part(&part.tensor, first, &lse, &ids, &total.tensor)?;
            }
            t.check_within(Tolerance::relative(1e-5), name, &total.tensor, one, &vec![vec![total[0][0] + loss]])?;
        }
        let got = parts.iter().map(|part| t.download("dlogits", &part.tensor, part.heads)).collect::<Result<_>>()?;
        check_gradient(t, &join(got), &targets, &softmax);
        Ok(())
    }
}
