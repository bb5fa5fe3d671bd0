use super::TimeStep;
use crate::ops::DecayGrads;
use crate::testing::{Heads, Trial, column_sums, grid, on_every_device, sigmoid};
use crate::{DType, Result};

const FREE: [f32; 2] = [0.0, f32::INFINITY];

/// Tokens, heads, the limits, and the largest a.
type Case = (usize, usize, [f32; 2], f64);

const CASES: [(&str, Case); 6] = [
    ("one head and token", (1, 1, FREE, 4.0)),
    ("no limits", (37, 3, FREE, 4.0)),
    ("both limits", (37, 5, [0.2, 2.0], 4.0)),
    ("exp(a) overflows", (37, 32, FREE, 200.0)),
    ("many heads", (5, 300, FREE, 4.0)),
    ("many rows", (20011, 17, FREE, 4.0)),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, &(tokens, heads, limits, reach): &Case) -> Result<()> {
    let padded = Heads::padded(1, heads);
    let exact = Heads::exact(heads);
    let a = t.input(tokens, padded, -reach..reach)?;
    let a_log = t.parameter(1, exact, -2.0..2.0)?;
    let dt_bias = t.parameter(1, exact, -2.0..2.0)?;
    let op = TimeStep { a_log: &a_log.tensor, dt_bias: &dt_bias.tensor, limits };
    let free = grid(tokens, heads, |i, h| (a[i][h] + dt_bias[0][h]).exp().ln_1p());
    let want_beta = grid(tokens, heads, |i, h| free[i][h].clamp(limits[0].into(), limits[1].into()));
    let want_g = grid(tokens, heads, |i, h| -a_log[0][h].exp() * want_beta[i][h]);

    t.poison_results(DType::F32, tokens, exact)?;
    let [g, beta] = op.forward(&a.tensor)?;
    t.check("g", &g, exact, &want_g)?;
    t.check("beta", &beta, exact, &want_beta)?;

    let dg = t.parameter(tokens, exact, -0.5..1.0)?;
    let dbeta = t.parameter(tokens, exact, -1.0..1.0)?;
    let da_log = t.parameter(1, exact, -1.0..1.0)?;
    let ddt_bias = t.parameter(1, exact, -1.0..1.0)?;
    let [da] = t.outputs(tokens, [padded])?;
    let grads = DecayGrads { da: &da, da_log: &da_log.tensor, ddt_bias: &ddt_bias.tensor };
    op.backward(&a.tensor, [&dg.tensor, &dbeta.tensor], &grads)?;
    let want_da = grid(tokens, heads, |i, h| {
        let slope = if free[i][h] == want_beta[i][h] { sigmoid(a[i][h] + dt_bias[0][h]) } else { 0.0 };
        (dbeta[i][h] - a_log[0][h].exp() * dg[i][h]) * slope
    });
    t.check("da", &da, padded, &want_da)?;
    t.check_added("ddt_bias", &ddt_bias, &column_sums(tokens, heads, |i, h| want_da[i][h]))?;
    t.check_added("da_log", &da_log, &column_sums(tokens, heads, |i, h| dg[i][h] * want_g[i][h]))
}
