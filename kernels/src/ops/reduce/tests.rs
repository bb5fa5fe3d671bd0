use super::{add_column_sums, add_sum_of_squares};
use crate::testing::{Heads, Tolerance, Trial, column_sums, on_every_device};
use crate::{DType, Result};

/// The shape, and how far x is off alignment.
const CASES: [(&str, ([usize; 2], usize)); 8] = [
    ("one element", ([1, 1], 0)),
    ("whole vectors", ([37, 48], 0)),
    ("an odd length", ([37, 131], 0)),
    ("several blocks of vectors", ([1100, 400], 0)),
    ("unaligned", ([37, 48], 3)),
    ("shorter than its misalignment", ([1, 2], 1)),
    ("wide rows", ([3, 50257], 1)),
    ("many rows", ([50021, 40], 0)),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &([rows, cols], skew): &([usize; 2], usize)) -> Result<()> {
    let x = t.skewed(t.dtype, [rows, cols], skew, t.views)?;
    let sums = t.skewed(DType::F32, [1, cols], skew, false)?;
    add_column_sums(&x.tensor, &sums.tensor)?;
    t.check_added("column sums", &sums, &column_sums(rows, cols, |i, c| x[i][c]))?;

    let x = t.skewed(DType::F32, [rows, cols], skew, false)?;
    let total = t.parameter(1, Heads::exact(1), 1.0..2.0)?;
    add_sum_of_squares(&x.tensor, &total.tensor)?;
    let want = total[0][0] + x.values.iter().flatten().map(|x| x * x).sum::<f64>();
    t.check_within(Tolerance::relative(1e-6), "sum of squares", &total.tensor, total.heads, &vec![vec![want]])
}
