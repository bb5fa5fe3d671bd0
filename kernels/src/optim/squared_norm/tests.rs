use super::squared_norm;
use crate::testing::{Heads, Tolerance, Trial, on_every_device};
use crate::{DType, Result};

/// The tensors' lengths, and how far each is off alignment.
const CASES: [(&str, (&[usize], usize)); 6] = [
    ("no tensor", (&[], 0)),
    ("one element", (&[1], 0)),
    ("odd lengths", (&[4847, 2, 4096, 4097], 0)),
    ("unaligned", (&[1776, 2], 3)),
    ("several launches", (&[300; 37], 1)),
    ("more than one tile for a block", (&[5, 2_100_011], 0)),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &(lens, skew): &(&[usize], usize)) -> Result<()> {
    let mut tensors = Vec::new();
    let mut want = 0.0;
    for &len in lens {
        let x = t.skewed(DType::F32, [1, len], skew, false)?;
        want += x[0].iter().map(|x| x * x).sum::<f64>();
        tensors.push(x.tensor);
    }
    let total = squared_norm(&t.device, &tensors)?;
    t.check_within(Tolerance::relative(1e-6), "the squared norm", &total, Heads::exact(1), &vec![vec![want]])
}
