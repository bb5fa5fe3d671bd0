use super::{AdamW, Moments, WeightCopy};
use crate::testing::{Heads, Tolerance, Trial, grid, on_every_device, round};
use crate::{DType, Result, Tensor};

struct Case {
    op: AdamW,
    len: usize,
    /// How far the tensors are off alignment.
    skew: usize,
    norm_squared: f32,
    /// The factor on the random gradients.
    reach: f64,
}

const OP: AdamW = AdamW { lr: 0.1, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.1, clip: 1.0, step: 1 };
const USUAL: Case = Case { op: OP, len: 1024, skew: 0, norm_squared: 0.25, reach: 1.0 };

const CASES: [(&str, Case); 12] = [
    ("below the clip", USUAL),
    ("clipped", Case { norm_squared: 400.0, ..USUAL }),
    ("clipping off", Case { op: AdamW { clip: 0.0, ..OP }, norm_squared: 400.0, ..USUAL }),
    ("a late step", Case { op: AdamW { step: 5000, ..OP }, ..USUAL }),
    ("eps outweighs the gradient", Case { reach: 1e-8, ..USUAL }),
    ("no gradient", Case { reach: 0.0, norm_squared: 0.0, ..USUAL }),
    ("an infinite norm", Case { norm_squared: f32::INFINITY, ..USUAL }),
    ("a NaN norm", Case { norm_squared: f32::NAN, ..USUAL }),
    ("one element", Case { len: 1, ..USUAL }),
    ("an odd length", Case { len: 1003, ..USUAL }),
    ("unaligned", Case { skew: 3, ..USUAL }),
    ("many elements", Case { len: 600_011, ..USUAL }),
];

on_every_device!(CASES, matches_twin);

fn twin(op: &AdamW, norm: f64, grad: f64, [master, first, second]: [f64; 3]) -> [f64; 3] {
    if !norm.is_finite() {
        return [master, first, second];
    }
    let grad = if op.clip > 0.0 { grad * (op.clip / (norm + 1e-6)).min(1.0) } else { grad };
    let first = op.betas[0] * first + (1.0 - op.betas[0]) * grad;
    let second = op.betas[1] * second + (1.0 - op.betas[1]) * grad * grad;
    let unbiased = |moment: f64, beta: f64| moment / (1.0 - beta.powi(op.step as i32));
    let direction = unbiased(first, op.betas[0]) / (unbiased(second, op.betas[1]).sqrt() + op.eps);
    [master - op.lr * (direction + op.weight_decay * master), first, second]
}

/// Runs two updates from moments of zero: one without weights, and one with.
fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let shape = [1, case.len];
    let heads = Heads::exact(case.len);
    let mut random = |dtype| t.skewed(dtype, shape, case.skew, false);
    let [master, first, second, grad] = [(); 4].map(|()| random(DType::F32));
    let master = master?;
    let first = first?.tensor;
    let second = second?.tensor;
    let grad = grad?.tensor;
    let weights = t.skewed(t.dtype, shape, case.skew, false)?;
    first.zero()?;
    second.zero()?;
    let state = Moments { master: &master.tensor, first: &first, second: &second };
    let norm_squared = Tensor::from_f32(&t.device, DType::F32, 1, 1, &[case.norm_squared])?;

    let mut want: Vec<[f64; 3]> = master[0].iter().map(|&master| [master, 0.0, 0.0]).collect();
    for (step, weights) in (case.op.step..).zip([None, Some(&WeightCopy::Plain(weights.tensor.clone()))]) {
        let op = AdamW { step, ..case.op };
        let grads: Vec<f32> = (0..case.len).map(|_| t.random.uniform(&(-case.reach..case.reach)) as f32).collect();
        grad.write_f32(&grads)?;
        op.update(&grad, &norm_squared, &state, weights)?;
        for (want, grad) in want.iter_mut().zip(grads) {
            *want = twin(&op, f64::from(case.norm_squared).sqrt(), grad.into(), *want);
        }
    }
    for (index, (name, got)) in [("master", state.master), ("first", &first), ("second", &second)].iter().enumerate() {
        t.check_within(Tolerance::relative(2e-6), name, got, heads, &grid(1, case.len, |_, i| want[i][index]))?;
    }
    let master = t.download("master", state.master, heads)?;
    let source = if case.norm_squared.is_finite() { &master } else { &weights.values };
    let want = grid(1, case.len, |_, i| round(t.dtype, source[0][i]));
    t.check_within(Tolerance::relative(0.0), "weights", &weights.tensor, heads, &want)
}
