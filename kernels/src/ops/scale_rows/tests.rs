use super::scale_rows;
use crate::Result;
use crate::testing::{Heads, Trial, grid, on_every_device};

/// Tokens and channels.
const CASES: [(&str, [usize; 2]); 2] = [("one token", [1, 16]), ("odd sizes", [301, 131])];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, width]: &[usize; 2]) -> Result<()> {
    let heads = Heads::padded(1, width);
    let x = t.input(tokens, heads, -1.0..1.0)?;
    let factors = t.parameter(tokens, Heads::exact(1), -2.0..2.0)?;
    t.check("y", &scale_rows(&x.tensor, &factors.tensor)?, heads, &grid(tokens, width, |i, c| x[i][c] * factors[i][0]))
}
