use super::Skip;
use crate::Result;
use crate::testing::{Heads, Trial, column_sums, grid, on_every_device};

/// Tokens, heads, and a head's width.
const CASES: [(&str, [usize; 3]); 5] = [
    ("one head and token", [1, 1, 16]),
    ("an odd width", [37, 3, 20]),
    ("heads of three vectors", [37, 5, 48]),
    ("wide rows", [5, 80, 256]),
    ("many rows", [9001, 3, 64]),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, count, width]: &[usize; 3]) -> Result<()> {
    let heads = Heads::padded(count, width);
    let per_head = Heads::exact(count);
    let x = t.input(tokens, heads, -1.0..1.0)?;
    let o = t.input(tokens, heads, -1.0..1.0)?;
    let dy = t.input(tokens, heads, -1.0..1.0)?;
    let dx = t.input(tokens, heads, -1.0..1.0)?;
    let weight = t.parameter(1, per_head, -2.0..2.0)?;
    let dweight = t.parameter(1, per_head, -1.0..1.0)?;
    let op = Skip { weight: &weight.tensor, x: &x.tensor };

    t.poison_results(t.dtype, tokens, heads)?;
    let want_y = grid(tokens, heads.used(), |i, c| o[i][c] + weight[0][c / width] * x[i][c]);
    t.check("y", &op.forward(&o.tensor)?, heads, &want_y)?;

    op.backward(&dy.tensor, &dx.tensor, &dweight.tensor)?;
    t.check_added("dx", &dx, &grid(tokens, heads.used(), |i, c| weight[0][c / width] * dy[i][c]))?;
    let by_head = |i: usize, h: usize| (h * width..(h + 1) * width).map(|c| dy[i][c] * x[i][c]).sum();
    t.check_added("dweight", &dweight, &column_sums(tokens, count, by_head))
}
