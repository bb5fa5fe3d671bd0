use super::{scale_rows, scale_rows_backward};
use crate::testing::{Heads, Trial, dot, grid, on_every_device};
use crate::{DType, Result};

/// Tokens and channels.
const CASES: [(&str, [usize; 2]); 3] = [("one token", [1, 16]), ("odd sizes", [301, 131]), ("wide rows", [5, 2064])];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, width]: &[usize; 2]) -> Result<()> {
    let heads = Heads::padded(1, width);
    let x = t.input(tokens, heads, -1.0..1.0)?;
    let factors = t.parameter(tokens, Heads::exact(1), -2.0..2.0)?;
    t.check(
        "y",
        &scale_rows(&x.tensor, &factors.tensor)?,
        heads,
        &grid(tokens, width, |i, c| x[i][c] * factors[i][0]),
    )?;

    let dy = t.input(tokens, heads, -1.0..1.0)?;
    let [dx] = t.outputs(tokens, [heads])?;
    let dfactors = t.dense_output(DType::F32, [tokens, 1], 1)?;
    scale_rows_backward(&x.tensor, &factors.tensor, &dy.tensor, &dx, &dfactors)?;
    t.check("dx", &dx, heads, &grid(tokens, width, |i, c| dy[i][c] * factors[i][0]))?;
    t.check("dfactors", &dfactors, Heads::exact(1), &grid(tokens, 1, |i, _| dot(&x[i], &dy[i])))
}
