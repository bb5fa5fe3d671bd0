use super::Beta;
use crate::testing::{Heads, Trial, grid, on_every_device, sigmoid, slope};
use crate::{DType, Result};

/// The op, tokens, and the largest b.
const CASES: [(&str, (Beta, usize, f64)); 5] = [
    ("one head and token", (Beta { heads: 1, max: 1.0 }, 1, 4.0)),
    ("up to two", (Beta { heads: 3, max: 2.0 }, 37, 4.0)),
    ("no padding", (Beta { heads: 32, max: 1.0 }, 65, 4.0)),
    ("saturated", (Beta { heads: 17, max: 2.0 }, 50, 120.0)),
    ("many rows", (Beta { heads: 20, max: 1.0 }, 20011, 4.0)),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &(op, tokens, reach): &(Beta, usize, f64)) -> Result<()> {
    let padded = Heads::padded(1, op.heads);
    let exact = Heads::exact(op.heads);
    let b = t.input(tokens, padded, -reach..reach)?;
    let dbeta = t.parameter(tokens, exact, -1.0..1.0)?;
    let beta = |b| f64::from(op.max) * sigmoid(b);

    t.poison_results(DType::F32, tokens, exact)?;
    t.check("beta", &op.forward(&b.tensor)?, exact, &grid(tokens, op.heads, |i, h| beta(b[i][h])))?;

    let [db] = t.outputs(tokens, [padded])?;
    op.backward(&b.tensor, &dbeta.tensor, &db)?;
    t.check("db", &db, padded, &grid(tokens, op.heads, |i, h| dbeta[i][h] * slope(beta, b[i][h])))
}
