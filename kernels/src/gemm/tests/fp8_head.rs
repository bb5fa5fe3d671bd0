//! The LM head in FP8, whole and as a shard of a vocabulary, against its definition in f64.

use crate::check::head::Head;
use crate::gemm::HeadLoss;
use crate::ops::cross_entropy::tests::{SCALE, targets};
use crate::ops::{self, CrossEntropy};
use crate::testing::{Heads, Tolerance, Trial, dot, grid, on_every_device, round};
use crate::{DType, Result, Tensor, padded};

#[derive(Clone, Copy)]
struct Case {
    tokens: usize,
    vocab: usize,
    /// What is added to the logits of a class. E4M3 must hold it exactly.
    bias: fn(usize) -> f64,
    z_loss: f64,
    /// The classes before this shard's, and their log-sum-exp in every row.
    before: Option<(usize, f64)>,
}

const HIDDEN: usize = 40;
/// E5M2 rounds the gradient by up to an eighth, and E4M3 the input by up to a sixteenth.
const ROUNDING: f64 = 0.2;
const PLAIN: Case = Case { tokens: 37, vocab: 700, bias: |_| 0.0, z_loss: 0.0, before: None };

const CASES: [(&str, Case); 9] = [
    ("an odd vocabulary", Case { vocab: 131, ..PLAIN }),
    ("several tiles each way", Case { tokens: 385, ..PLAIN }),
    ("a long row", Case { tokens: 5, vocab: 20_011, ..PLAIN }),
    ("logits far below the padding's zeros", Case { bias: |_| -192.0, ..PLAIN }),
    ("exp(logit) overflows", Case { bias: |_| 192.0, ..PLAIN }),
    ("spans of very different sizes", Case { bias: |class| 6.0 * (class / 256) as f64, ..PLAIN }),
    ("a certain class", Case { bias: |class| if class == 0 { 12.0 } else { 0.0 }, ..PLAIN }),
    ("a z-loss that turns the softmax's gradient round", Case { bias: |_| -30.0, z_loss: 0.05, ..PLAIN }),
    ("a shard", Case { z_loss: 0.01, before: Some((300, 7.0)), ..PLAIN }),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &Case { tokens, vocab, bias, z_loss, before }: &Case) -> Result<()> {
    let heads = Heads::padded(1, HIDDEN);
    let op = CrossEntropy { z_loss: z_loss as f32, ..CrossEntropy::new(vocab, Some(SCALE)) };
    let terms = Heads::exact(op.terms());
    let classes = padded(vocab);
    let first = before.map_or(0, |(first, _)| first);
    // E4M3 holds these, and the tensor cores' short sums of them are exact.
    let mut quarters = || t.random.uniform(&(-2.0..2.0)).round() / 4.0;
    let x = grid(tokens, HIDDEN, |_, c| if c == 0 { 1.0 } else { quarters() });
    let entry = |class, c| if c == 0 { bias(class) } else { quarters() };
    let mut weight = grid(vocab, HIDDEN, entry);
    weight.resize(classes, vec![0.0; HIDDEN]);
    let x = t.activation(&x, heads)?;
    let weight = t.activation(&weight, heads)?;
    let targets: Vec<_> =
        targets(t, tokens, first + vocab).iter().map(|&id| id.min((first + vocab) as i32 - 1)).collect();

    let total = t.parameter(1, terms, 1.0..2.0)?;
    let [dx] = t.outputs(tokens, [heads])?;
    let dweight = t.parameter(classes, heads, 0.0..0.0)?;
    let loss = HeadLoss {
        cross_entropy: op,
        first_class: before.map(|(first, _)| first),
        targets: &Tensor::from_i32(&t.device, &targets)?,
        total: &total.tensor,
        teacher: None,
        quantized: None,
    };
    let all_gather = |own: &Tensor| {
        let Some((_, lse)) = before else { return Ok(own.clone()) };
        let all = Tensor::from_f32(own.device(), DType::F32, 2, tokens, &vec![lse as f32; 2 * tokens])?;
        ops::copy(own, &all.rows(1..2)?).map(|()| all)
    };
    let head = Head { x: &x.tensor, weight: &weight.tensor, dx: &dx, dweight: &dweight.tensor };
    let at_targets = head.run_in_fp8(loss, 2.0 * SCALE, all_gather)?;

    let logits = grid(tokens, vocab, |i, class| round(DType::Bf16, dot(&x[i], &weight[class])));
    let others = before.map_or(0.0, |(_, lse)| lse.exp());
    let lse: Vec<_> =
        logits.iter().map(|row| (others + row.iter().map(|logit| logit.exp()).sum::<f64>()).ln()).collect();
    let own_target = |i: usize| usize::try_from(targets[i] - first as i32).ok();
    let losses =
        |i: usize| own_target(i).map_or([0.0; 2], |class| [lse[i] - logits[i][class], z_loss * lse[i].powi(2)]);
    let want = grid(1, op.terms(), |_, term| total[0][term] + (0..tokens).map(|i| losses(i)[term]).sum::<f64>());
    t.check_within(Tolerance::relative(1e-5), "loss", &total.tensor, terms, &want)?;

    let slope = |i: usize| f64::from(targets[i] >= 0) * f64::from(SCALE) * (1.0 + 2.0 * z_loss * lse[i]);
    let softmax_grad = |i: usize, class: usize| slope(i) * (logits[i][class] - lse[i]).exp();
    let want = grid(tokens, 1, |i, _| own_target(i).map_or(0.0, |class| softmax_grad(i, class) - f64::from(SCALE)));
    t.check_within(Tolerance::relative(1e-4), "at the targets", &at_targets, Heads::exact(1), &want)?;

    // Each result must be within the rounding of its own terms, however small they are beside another row's.
    let dlogit = |i, class| if class >= vocab || own_target(i) == Some(class) { 0.0 } else { softmax_grad(i, class) };
    let is_near = |got: f64, terms: &mut dyn Iterator<Item = f64>| {
        let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term: f64| (sum + term, size + term.abs()));
        (got - sum).abs() <= ROUNDING * size + 1e-8
    };
    let got = t.download("dx", &dx, heads)?;
    let near =
        grid(tokens, HIDDEN, |i, c| is_near(got[i][c], &mut (0..vocab).map(|o| dlogit(i, o) * weight[o][c])).into());
    t.report.expect(!near.concat().contains(&0.0), || "dx is off by more than its rounding".into());
    let got = t.download("dweight", &dweight.tensor, heads)?;
    let near =
        grid(classes, HIDDEN, |o, c| is_near(got[o][c], &mut (0..tokens).map(|i| dlogit(i, o) * x[i][c])).into());
    t.report.expect(!near.concat().contains(&0.0), || "dweight is off by more than its rounding".into());
    // The first input is 1, so these add up the gradient itself. Rounding must leave no bias in that.
    let got: f64 = got.iter().map(|row| row[0]).sum();
    let want: f64 = (0..tokens).flat_map(|i| (0..vocab).map(move |class| (i, class))).map(|(i, o)| dlogit(i, o)).sum();
    t.report.expect((got / want - 1.0).abs() < 0.04, || format!("the gradient adds up to {got}, not {want}"));
    Ok(())
}
