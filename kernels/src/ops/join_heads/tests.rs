use super::JoinHeads;
use crate::Result;
use crate::testing::{Heads, Tolerance, Trial, grid, on_every_device};

const EXACT: Tolerance = Tolerance::relative(0.0);

/// Tokens, heads, and each head's own and shared channels.
const CASES: [(&str, [usize; 4]); 4] = [
    ("one head and token", [1, 1, 16, 16]),
    ("more shared channels than own", [37, 3, 16, 48]),
    ("DeepSeek's sizes", [5, 128, 128, 64]),
    ("many rows", [9001, 3, 32, 16]),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &[tokens, heads, a, b]: &[usize; 4]) -> Result<()> {
    let op = JoinHeads { heads };
    let joined = Heads::padded(heads, a + b);
    let own = t.input(tokens, Heads::padded(heads, a), -1.0..1.0)?;
    let shared = t.input(tokens, Heads::padded(1, b), -1.0..1.0)?;
    let dy = t.input(tokens, joined, -1.0..1.0)?;

    t.poison_results(t.dtype, tokens, joined)?;
    let join = |i: usize| own[i].chunks(a).flat_map(|own| [own, &shared[i]].concat()).collect();
    t.check_within(EXACT, "y", &op.forward(&own.tensor, &shared.tensor)?, joined, &(0..tokens).map(join).collect())?;

    let [down, dshared] = t.outputs(tokens, [own.heads, shared.heads])?;
    op.backward(&dy.tensor, &down, &dshared)?;
    t.check_within(EXACT, "down", &down, own.heads, &grid(tokens, heads * a, |i, c| dy[i][c / a * (a + b) + c % a]))?;
    t.check("dshared", &dshared, shared.heads, &grid(tokens, b, |i, c| dy[i].chunks(a + b).map(|dy| dy[a + c]).sum()))
}
