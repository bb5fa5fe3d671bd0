use super::SwiGlu;
use crate::Result;
use crate::testing::{Heads, Trial, grid, on_every_device, silu, slope};

/// Tokens, width, and the largest gate.
const CASES: [(&str, (usize, usize, f64)); 5] = [
    ("one token", (1, 16, 4.0)),
    ("an odd width", (37, 171, 4.0)),
    ("saturated gates", (9, 48, 200.0)),
    ("wide rows", (3, 14336, 4.0)),
    ("many rows", (9001, 250, 4.0)),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &(tokens, width, reach): &(usize, usize, f64)) -> Result<()> {
    let heads = Heads::padded(1, width);
    let gate = t.input(tokens, heads, -reach..reach)?;
    let (up, dy) = (t.input(tokens, heads, -2.0..2.0)?, t.input(tokens, heads, -1.0..1.0)?);
    let op = SwiGlu { gate: &gate.tensor, up: &up.tensor };

    t.poison_results(t.dtype, tokens, heads)?;
    t.check("y", &op.forward()?, heads, &grid(tokens, width, |i, c| silu(gate[i][c]) * up[i][c]))?;

    let [dgate, dup] = t.outputs(tokens, [heads; 2])?;
    op.backward(&dy.tensor, &dgate, &dup)?;
    t.check("dgate", &dgate, heads, &grid(tokens, width, |i, c| dy[i][c] * up[i][c] * slope(silu, gate[i][c])))?;
    t.check("dup", &dup, heads, &grid(tokens, width, |i, c| dy[i][c] * silu(gate[i][c])))
}
