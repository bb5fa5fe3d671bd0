use super::add_column_sums;
use crate::testing::{Trial, column_sums, on_every_device};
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
    t.check_added("column sums", &sums, &column_sums(rows, cols, |i, c| x[i][c]))
}
