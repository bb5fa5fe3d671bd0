use super::{Muon, WeightCopy, normalize_rows};
use crate::testing::{Heads, Tolerance, Trial, grid, on_every_device, round};
use crate::{DType, Result, Tensor};

struct Case {
    /// The number of matrices, and the elements of each.
    shape: [usize; 2],
    clip: f64,
    norm_squared: f32,
}

const USUAL: Case = Case { shape: [3, 272], clip: 1.0, norm_squared: 0.25 };

const CASES: [(&str, Case); 6] = [
    ("below the clip", USUAL),
    ("clipped", Case { norm_squared: 400.0, ..USUAL }),
    ("clipping off", Case { clip: 0.0, norm_squared: 400.0, ..USUAL }),
    ("an infinite norm", Case { norm_squared: f32::INFINITY, ..USUAL }),
    ("a NaN norm", Case { norm_squared: f32::NAN, ..USUAL }),
    ("a norm in several parts", Case { shape: [2, 50_000], ..USUAL }),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &Case { shape: [rows, width], clip, norm_squared }: &Case) -> Result<()> {
    let len = rows * width;
    let heads = Heads::exact(len);
    let grad = t.skewed(DType::F32, [1, len], 0, false)?;
    let average = t.skewed(DType::F32, [1, len], 0, false)?;
    let master = t.skewed(DType::F32, [1, len], 0, false)?;
    let weights = t.skewed(t.dtype, [1, len], 0, false)?;
    let direction = t.dense_output(t.dtype, [1, len], 0)?;
    let norm = f64::from(norm_squared).sqrt();
    let norm_squared = &Tensor::from_f32(&t.device, DType::F32, 1, 1, &[norm_squared])?;
    let op = Muon { momentum: 0.9, clip, norm_squared };
    let exact = Tolerance::relative(2e-6);
    let if_finite = |new: f64, old: f64| if norm.is_finite() { new } else { old };

    op.advance(&grad.tensor, &average.tensor, Some(&direction))?;
    let clipped = |i: usize| grad[0][i] * if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
    let moved = grid(1, len, |_, i| if_finite(0.9 * average[0][i] + 0.1 * clipped(i), average[0][i]));
    t.check_within(exact, "the momentum", &average.tensor, heads, &moved)?;
    let nesterov = grid(1, len, |_, i| if_finite(0.9 * moved[0][i] + 0.1 * clipped(i), 0.0));
    t.check("the direction", &direction, heads, &nesterov)?;

    let before = t.download("the direction", &direction, heads)?;
    normalize_rows(&direction.reshape(rows, width)?)?;
    let norms = Vec::from_iter(before[0].chunks(width).map(|row| row.iter().map(|x| x * x).sum::<f64>().sqrt()));
    t.check("the unit rows", &direction, heads, &grid(1, len, |_, i| before[0][i] / norms[i / width].max(1e-7)))?;

    let unit = t.download("the unit rows", &direction, heads)?;
    op.apply([0.75, 8.0], &direction, &master.tensor, Some(&WeightCopy::Plain(weights.tensor.clone())))?;
    let stepped = grid(1, len, |_, i| if_finite(0.75 * master[0][i] - 8.0 * unit[0][i], master[0][i]));
    t.check_within(exact, "the master weights", &master.tensor, heads, &stepped)?;
    let got = t.download("the master weights", &master.tensor, heads)?;
    let rounded = grid(1, len, |_, i| if_finite(round(t.dtype, got[0][i]), weights[0][i]));
    t.check_within(Tolerance::relative(0.0), "the weights", &weights.tensor, heads, &rounded)
}
