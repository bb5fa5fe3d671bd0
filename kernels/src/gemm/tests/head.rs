//! The LM head with its cross-entropy, against their definitions in f64.

use crate::check::head::Head;
use crate::check::random::Random;
use crate::ops::CrossEntropy;
use crate::ops::cross_entropy::tests::{SCALE, targets, twin};
use crate::testing::{Heads, Tolerance, Trial, dot, grid, on_every_device, round};
use crate::{DType, Device, Result, Tensor, padded};

#[derive(Clone, Copy)]
struct Case {
    tokens: usize,
    hidden: usize,
    vocab: usize,
    /// What is added to the logits of a class.
    bias: fn(usize) -> f64,
    z_loss: f64,
}

const PLAIN: Case = Case { tokens: 37, hidden: 40, vocab: 700, bias: |_| 0.0, z_loss: 0.0 };

const CASES: [(&str, Case); 12] = [
    ("an odd vocabulary", Case { vocab: 131, ..PLAIN }),
    ("one token", Case { tokens: 1, vocab: 256, ..PLAIN }),
    ("several tiles each way", Case { tokens: 385, hidden: 100, ..PLAIN }),
    ("more tiles than a GPU runs at once", Case { tokens: 18001, hidden: 16, vocab: 20, ..PLAIN }),
    ("128256 classes", Case { tokens: 5, hidden: 16, vocab: 128_256, ..PLAIN }),
    ("logits far below the padding's zeros", Case { bias: |_| -200.0, ..PLAIN }),
    ("exp(logit) overflows", Case { bias: |_| 300.0, ..PLAIN }),
    ("logits on both sides of a change of shift", Case { bias: |class| 42.0 - (class / 256) as f64, ..PLAIN }),
    ("targets far below the rest", Case { bias: |class| if class / 256 == 1 { 150.0 } else { -150.0 }, ..PLAIN }),
    ("a z-loss", Case { z_loss: 0.05, ..PLAIN }),
    ("a z-loss that turns the softmax's gradient round", Case { bias: |_| -30.0, z_loss: 0.05, ..PLAIN }),
    ("a certain class", Case { bias: |class| if class == 0 { 20.0 } else { 0.0 }, ..PLAIN }),
];

on_every_device!(CASES, matches_twin);

#[test]
fn a_bad_logit_reaches_the_loss() -> Result<()> {
    assert_bad_logits_reach_the_loss(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_bad_logit_reaches_the_loss() -> Result<()> {
    assert_bad_logits_reach_the_loss(&Device::gpu(0)?)
}

/// Its class is no target.
fn assert_bad_logits_reach_the_loss(device: &Device) -> Result<()> {
    for bad in [f32::NAN, f32::INFINITY] {
        let x = &Tensor::from_f32(device, DType::Bf16, 1, 16, &[1.0; 16])?;
        let weight = &Random::new(device).weight(608, 16)?;
        let total = Tensor::zeros(device, DType::F32, 1, 1)?;
        weight.rows(300..301)?.columns(0..1)?.write_f32(&[bad])?;
        let head = Head { x, weight, dx: &x.empty_like()?, dweight: &Tensor::zeros(device, DType::F32, 608, 16)? };
        let op = CrossEntropy::new(600, Some(SCALE));
        head.cross_entropy(op, &Tensor::from_i32(device, &[5])?, &total)?;
        assert!(!total.to_f32()?[0].is_finite(), "{bad}");
    }
    Ok(())
}

fn matches_twin(t: &mut Trial, &Case { tokens, hidden, vocab, bias, z_loss }: &Case) -> Result<()> {
    let heads = Heads::padded(1, hidden);
    let op = CrossEntropy { z_loss: z_loss as f32, ..CrossEntropy::new(vocab, Some(SCALE)) };
    let terms = Heads::exact(op.terms());
    let classes = padded(vocab);
    // Sums of eighths are exact, so every device rounds the logits alike.
    let mut eighths = || t.random.uniform(&(-8.0..8.0)).round() / 8.0;
    let x = grid(tokens, hidden, |_, c| if c == 0 { 1.0 } else { eighths() });
    let entry = |class, c| {
        if class >= vocab {
            0.0
        } else if c == 0 {
            bias(class)
        } else {
            eighths() / 2.0
        }
    };
    let weight = grid(classes, hidden, entry);
    let x = t.activation(&x, heads)?;
    let weight = t.activation(&weight, heads)?;
    let targets = targets(t, tokens, vocab);

    let total = t.parameter(1, terms, 1.0..2.0)?;
    let [dx] = t.outputs(tokens, [heads])?;
    let dweight = t.parameter(classes, heads, -1e-3..1e-3)?;
    t.poison_results(t.dtype, tokens, Heads::padded(1, vocab))?;
    let head = Head { x: &x.tensor, weight: &weight.tensor, dx: &dx, dweight: &dweight.tensor };
    head.cross_entropy(op, &Tensor::from_i32(&t.device, &targets)?, &total.tensor)?;

    let logits = grid(tokens, vocab, |i, class| round(t.dtype, dot(&x[i], &weight[class])));
    let (loss, softmax) = twin(&logits, &targets);
    let lse: Vec<f64> = logits.iter().map(|row| row.iter().map(|logit| logit.exp()).sum::<f64>().ln()).collect();
    let counted = (0..tokens).filter(|&i| (0..vocab as i32).contains(&targets[i]));
    let losses = [loss, counted.map(|i| z_loss * lse[i].powi(2)).sum()];
    let want = grid(1, op.terms(), |_, term| total[0][term] + losses[term]);
    t.check_within(Tolerance::relative(1e-5), "loss", &total.tensor, terms, &want)?;
    let dlogit = |i: usize, class: usize| {
        let slope = 1.0 + 2.0 * z_loss * lse[i];
        softmax[i].get(class).map_or(0.0, |p| f64::from(SCALE) * (slope * p - f64::from(targets[i] == class as i32)))
    };
    let want = grid(classes, hidden, |o, c| dweight[o][c] + (0..tokens).map(|i| dlogit(i, o) * x[i][c]).sum::<f64>());
    // It is f32, but one of its factors is not.
    t.check_within(t.tolerance(t.dtype), "dweight", &dweight.tensor, heads, &want)?;
    // The first column is left out: there the bias multiplies a sum that cancels.
    let got: Vec<_> = t.download("dx", &dx, heads)?.iter().map(|row| row[1..].to_vec()).collect();
    let want = grid(tokens, hidden - 1, |i, c| (0..vocab).map(|o| dlogit(i, o) * weight[o][c + 1]).sum());
    t.report.compare("dx", &got, &want, t.tolerance(t.dtype));
    Ok(())
}
