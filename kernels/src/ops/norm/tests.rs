use super::{Activation, Gate, NormGrads, RmsNorm};
use crate::Result;
use crate::testing::{
    Data, Grid, Heads, Tolerance, Trial, column_sums, grid, on_every_device, round, sigmoid, silu, slope,
};

const EPS: f32 = 1e-5;

struct Case {
    tokens: usize,
    heads: usize,
    width: usize,
    gate: Option<Activation>,
    /// With an addend in the forward and a bypass in the backward.
    residual: bool,
    reach: f64,
}

const PLAIN: Case = Case { tokens: 37, heads: 1, width: 100, gate: None, residual: false, reach: 2.0 };
const RESIDUAL: Case = Case { residual: true, ..PLAIN };
const GATED: Case = Case { heads: 3, width: 20, gate: Some(Activation::Silu), ..PLAIN };

const CASES: [(&str, Case); 15] = [
    ("an odd width", PLAIN),
    ("one token", Case { tokens: 1, ..PLAIN }),
    ("eps outweighs x", Case { reach: 1e-3, ..PLAIN }),
    ("x is zero", Case { reach: 0.0, ..PLAIN }),
    ("a residual sum", RESIDUAL),
    ("width 1024", Case { width: 1024, ..RESIDUAL }),
    ("width 5120", Case { tokens: 9, width: 5120, ..RESIDUAL }),
    ("width 32768", Case { tokens: 3, width: 32768, ..RESIDUAL }),
    ("many rows", Case { tokens: 9001, ..RESIDUAL }),
    ("heads with a SiLU gate", GATED),
    ("heads with a sigmoid gate", Case { width: 128, gate: Some(Activation::Sigmoid), ..GATED }),
    ("narrow heads", Case { width: 8, ..GATED }),
    ("wide heads", Case { width: 256, ..GATED }),
    ("a gate and a residual sum", Case { residual: true, ..GATED }),
    ("many heads", Case { tokens: 5003, heads: 7, ..GATED }),
];

on_every_device!(CASES, matches_twin);

/// y, dx without the bypass, dz and dweight.
fn twin(case: &Case, x: &Grid, weight: &[f64], z: &Data, dy: &Data) -> [Grid; 4] {
    let (tokens, width, cols) = (case.tokens, case.width, case.heads * case.width);
    let gate = |z| case.gate.map_or(1.0, |gate| if gate == Activation::Silu { silu(z) } else { sigmoid(z) });
    let head_means = |value: &dyn Fn(usize, usize) -> f64| {
        grid(tokens, case.heads, |i, h| (0..width).map(|c| value(i, h * width + c)).sum::<f64>() / width as f64)
    };
    let squares = head_means(&|i, c| x[i][c] * x[i][c]);
    let rms = |i: usize, c: usize| (squares[i][c / width] + f64::from(EPS)).sqrt();
    let unit = grid(tokens, cols, |i, c| x[i][c] / rms(i, c));
    let dunit = grid(tokens, cols, |i, c| dy[i][c] * gate(z[i][c]) * weight[c % width]);
    let along = head_means(&|i, c| dunit[i][c] * unit[i][c]);
    let by_weight = |i: usize, c: usize| dy[i][c] * gate(z[i][c]) * unit[i][c];
    [
        grid(tokens, cols, |i, c| unit[i][c] * weight[c % width] * gate(z[i][c])),
        grid(tokens, cols, |i, c| (dunit[i][c] - unit[i][c] * along[i][c / width]) / rms(i, c)),
        grid(tokens, cols, |i, c| dy[i][c] * unit[i][c] * weight[c % width] * slope(gate, z[i][c])),
        column_sums(tokens, width, |i, c| (0..case.heads).map(|h| by_weight(i, h * width + c)).sum()),
    ]
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let Case { tokens, width, reach, .. } = *case;
    let (heads, one_head) = (Heads::padded(case.heads, width), Heads::padded(1, width));
    let (x, addend) = (t.input(tokens, heads, -reach..reach)?, t.input(tokens, heads, -1.0..1.0)?);
    let (z, dy) = (t.input(tokens, heads, -4.0..4.0)?, t.input(tokens, heads, -1.0..1.0)?);
    let bypass = t.input(tokens, heads, if case.residual { -1.0..1.0 } else { 0.0..0.0 })?;
    let (weight, dweight) = (t.parameter(1, one_head, 0.5..1.5)?, t.parameter(1, one_head, -1.0..1.0)?);
    let gate = case.gate.map(|activation| Gate { z: &z.tensor, activation });
    let op = RmsNorm { weight: &weight.tensor, width, eps: EPS, gate };

    t.poison_results(t.dtype, tokens, heads)?;
    let ((sum, y), want_sum) = if case.residual {
        let want_sum = grid(tokens, heads.used(), |i, c| round(t.dtype, x[i][c] + addend[i][c]));
        (op.add_forward(&x.tensor, &addend.tensor)?, want_sum)
    } else {
        ((x.tensor.clone(), op.forward(&x.tensor)?), x.values)
    };
    let [want_y, want_dx, want_dz, want_dweight] = twin(case, &want_sum, &weight[0], &z, &dy);
    t.check_within(Tolerance::relative(0.0), "sum", &sum, heads, &want_sum)?;
    t.check("y", &y, heads, &want_y)?;

    let [dx, dz] = t.outputs(tokens, [heads; 2])?;
    let (given_bypass, dz) = (case.residual.then_some(&bypass.tensor), gate.map(|_| &dz));
    op.backward(&sum, &NormGrads { dy: &dy.tensor, bypass: given_bypass, dx: &dx, dz, dweight: &dweight.tensor })?;
    t.check("dx", &dx, heads, &grid(tokens, heads.used(), |i, c| want_dx[i][c] + bypass[i][c]))?;
    dz.map_or(Ok(()), |dz| t.check("dz", dz, heads, &want_dz))?;
    t.check_added("dweight", &dweight, &want_dweight)
}
