use std::ops::Range;

use super::CrossEntropy;
use crate::testing::{Grid, Heads, Tolerance, Trial, grid, on_every_device};
use crate::{Result, Tensor};

const SCALE: f32 = 0.25;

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
fn twin(logits: &Grid, targets: &[i32]) -> (f64, Grid) {
    let (mut loss, mut softmax) = (0.0, grid(logits.len(), logits[0].len(), |_, _| 0.0));
    for ((logits, &target), softmax) in logits.iter().zip(targets).zip(&mut softmax) {
        if let Some(chosen) = logits.get(target as usize) {
            let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
            loss -= (chosen.exp() / sum).ln();
            *softmax = logits.iter().map(|logit| logit.exp() / sum).collect();
        }
    }
    (loss, softmax)
}

fn matches_twin(t: &mut Trial, &(tokens, vocab, ref range): &Case) -> Result<()> {
    let (heads, one) = (Heads::padded(1, vocab), Heads::exact(1));
    let logits = t.input(tokens, heads, range.clone())?;
    let edges = [vocab as i32 - 1, -1, 0, vocab as i32];
    let target = |i: usize| edges.get(i % 9).copied().unwrap_or_else(|| t.random.uniform(&(0.0..vocab as f64)) as i32);
    let targets: Vec<i32> = (0..tokens).map(target).collect();
    let (loss, softmax) = twin(&logits.values, &targets);

    for (name, gradient_scale) in [("loss alone", None), ("loss", Some(SCALE))] {
        t.check_within(Tolerance::relative(0.0), "untouched logits", &logits.tensor, heads, &logits.values)?;
        let (op, total) = (CrossEntropy { vocab, gradient_scale }, t.parameter(1, one, 1.0..2.0)?);
        op.run(&logits.tensor, &Tensor::from_i32(&t.device, &targets)?, &total.tensor)?;
        t.check_within(Tolerance::relative(1e-5), name, &total.tensor, one, &vec![vec![total[0][0] + loss]])?;
    }

    // Apart, since the targets' gradients would hide errors in the many small ones.
    let got = t.download("dlogits", &logits.tensor, heads)?;
    for (name, of_targets, floor) in [("dlogits of targets", true, 1e-3), ("other dlogits", false, 1e-12)] {
        let part = |i: usize, c: usize, value| if (c as i32 == targets[i]) == of_targets { value } else { 0.0 };
        let want = grid(tokens, vocab, |i, c| part(i, c, f64::from(SCALE) * (softmax[i][c] - f64::from(of_targets))));
        let tolerance = Tolerance { floor, ..t.tolerance(t.dtype) };
        t.report.compare(name, &grid(tokens, vocab, |i, c| part(i, c, got[i][c])), &want, tolerance);
    }
    Ok(())
}
