mod split;

use std::ops::Range;

use super::{Gate, Norm, NormGrads};
use crate::ops::Activation;
use crate::quantize::Output;
use crate::testing::{Data, Grid, Heads, Tolerance, Trial, activate, column_sums, grid, on_every_device, round, slope};
use crate::{DType, Result};

const EPS: f32 = 1e-5;

struct Case {
    tokens: usize,
    heads: usize,
    /// The parts of a head, each `width` wide and padded.
    parts: usize,
    width: usize,
    weight_per_head: bool,
    weight_offset: f32,
    factor: f32,
    layer_norm: bool,
    gate: Option<Activation>,
    before_norm: bool,
    /// Whether there is an addend in the forward and a bypass in the backward.
    residual: bool,
    x: Range<f64>,
}

const PLAIN: Case = Case {
    tokens: 37,
    heads: 1,
    parts: 1,
    width: 100,
    weight_per_head: false,
    weight_offset: 0.0,
    factor: 1.0,
    layer_norm: false,
    gate: None,
    before_norm: false,
    residual: false,
    x: -2.0..2.0,
};
const RESIDUAL: Case = Case { residual: true, ..PLAIN };
const GATED: Case = Case { heads: 3, width: 20, gate: Some(Activation::Silu), ..PLAIN };
const GATED_INPUT: Case = Case { before_norm: true, weight_per_head: true, ..GATED };

const LAYER_NORM: Case = Case { layer_norm: true, x: -1.0..3.0, ..PLAIN };

const CASES: [(&str, Case); 31] = [
    ("an odd width", PLAIN),
    ("one token", Case { tokens: 1, ..PLAIN }),
    ("eps outweighs x", Case { x: -1e-3..1e-3, ..PLAIN }),
    ("x is zero", Case { x: 0.0..0.0, ..PLAIN }),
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
    ("weights around zero", Case { weight_offset: 1.0, ..RESIDUAL }),
    ("a factor", Case { weight_offset: 1.0, factor: 0.3, ..RESIDUAL }),
    ("heads with no gate", Case { gate: None, weight_offset: 1.0, ..GATED }),
    ("a norm across padded heads", Case { parts: 5, width: 20, ..PLAIN }),
    ("a weight for each head", Case { weight_per_head: true, ..GATED }),
    ("groups of padded heads", Case { parts: 4, weight_per_head: true, gate: None, ..GATED }),
    ("wide groups", Case { tokens: 9, heads: 2, width: 2560, weight_per_head: true, ..PLAIN }),
    ("groups and many rows", Case { tokens: 3001, weight_per_head: true, gate: None, ..GATED }),
    ("a gated input", GATED_INPUT),
    ("a wide gated input", Case { tokens: 9, heads: 1, parts: 32, width: 64, ..GATED_INPUT }),
    ("many rows of a gated input", Case { tokens: 3001, parts: 4, ..GATED_INPUT }),
    ("LayerNorm", LAYER_NORM),
    ("LayerNorm of a residual sum", Case { width: 768, residual: true, ..LAYER_NORM }),
    ("a mean far above the spread", Case { x: 30.0..34.0, ..LAYER_NORM }),
    ("a wide LayerNorm", Case { tokens: 5, width: 5001, ..LAYER_NORM }),
    ("LayerNorm of many rows", Case { tokens: 5003, ..LAYER_NORM }),
];

on_every_device!(CASES, matches_twin);

/// Returns y without the bias, dx without the bypass, dz and dweight.
fn twin(case: &Case, x: &Grid, weight: &[f64], z: &Data, dy: &Data) -> [Grid; 4] {
    let tokens = case.tokens;
    let width = case.parts * case.width;
    let cols = x[0].len();
    let gate = |z| case.gate.map_or(1.0, |gate| activate(gate, z));
    let factor = |c: usize| f64::from(case.factor) * (f64::from(case.weight_offset) + weight[c % weight.len()]);
    let head_means = |value: &dyn Fn(usize, usize) -> f64| {
        grid(tokens, case.heads, |i, h| (0..width).map(|c| value(i, h * width + c)).sum::<f64>() / width as f64)
    };
    let centred = |x: &Grid| {
        let means = head_means(&|i, c| if case.layer_norm { x[i][c] } else { 0.0 });
        grid(tokens, cols, |i, c| x[i][c] - means[i][c / width])
    };
    let x = centred(x);
    let squares = head_means(&|i, c| x[i][c] * x[i][c]);
    let rms = |i: usize, c: usize| (squares[i][c / width] + f64::from(EPS)).sqrt();
    let unit = grid(tokens, cols, |i, c| x[i][c] / rms(i, c));
    let dunit = grid(tokens, cols, |i, c| dy[i][c] * gate(z[i][c]) * factor(c));
    let along = head_means(&|i, c| dunit[i][c] * unit[i][c]);
    let by_weight = |i: usize, c: usize| f64::from(case.factor) * dy[i][c] * gate(z[i][c]) * unit[i][c];
    [
        grid(tokens, cols, |i, c| unit[i][c] * factor(c) * gate(z[i][c])),
        centred(&grid(tokens, cols, |i, c| (dunit[i][c] - unit[i][c] * along[i][c / width]) / rms(i, c))),
        grid(tokens, cols, |i, c| dy[i][c] * unit[i][c] * factor(c) * slope(gate, z[i][c])),
        column_sums(tokens, weight.len(), |i, c| (c..cols).step_by(weight.len()).map(|c| by_weight(i, c)).sum()),
    ]
}

/// As `twin`, for a norm whose gate multiplies x. That product is rounded to `dtype`.
fn twin_of_gated_input(case: &Case, dtype: DType, x: &Grid, weight: &[f64], z: &Data, dy: &Data) -> [Grid; 4] {
    let gate = |z| case.gate.map_or(1.0, |gate| activate(gate, z));
    let each = |value: &dyn Fn(usize, usize) -> f64| grid(case.tokens, x[0].len(), value);
    let gated = each(&|i, c| round(dtype, x[i][c] * gate(z[i][c])));
    let [y, dgated, _, dweight] = twin(&Case { gate: None, x: case.x.clone(), ..*case }, &gated, weight, z, dy);
    let dx = each(&|i, c| dgated[i][c] * gate(z[i][c]));
    let dz = each(&|i, c| dgated[i][c] * x[i][c] * slope(gate, z[i][c]));
    [y, dx, dz, dweight]
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let Case { tokens, parts, width, weight_offset, .. } = *case;
    let heads = Heads::padded(case.heads * parts, width);
    let one_head = Heads::padded(parts, width);
    let weights = if case.weight_per_head { heads } else { one_head };
    let cols = heads.used();
    let x = t.input(tokens, heads, case.x.clone())?;
    let addend = t.input(tokens, heads, -1.0..1.0)?;
    let z = t.input(tokens, heads, -4.0..4.0)?;
    let dy = t.input(tokens, heads, -1.0..1.0)?;
    let bypass = t.input(tokens, heads, if case.residual { -1.0..1.0 } else { 0.0..0.0 })?;
    let weight = t.parameter(1, weights, 0.5..1.5)?;
    let dweight = t.parameter(1, weights, -1.0..1.0)?;
    let bias = t.parameter(1, heads, if case.layer_norm { -1.0..1.0 } else { 0.0..0.0 })?;
    let dbias = t.parameter(1, heads, -1.0..1.0)?;
    let op = Norm {
        weight: &weight.tensor,
        weight_offset,
        factor: case.factor,
        width: one_head.used(),
        stored: one_head.stored(),
        eps: EPS,
        bias: case.layer_norm.then_some(&bias.tensor),
        gate: case.gate.map(|activation| Gate { z: &z.tensor, activation, before_norm: case.before_norm }),
    };

    t.poison_results(t.dtype, tokens, heads)?;
    let ((sum, y), want_sum) = if case.residual {
        let want_sum = grid(tokens, cols, |i, c| round(t.dtype, x[i][c] + addend[i][c]));
        (op.add_forward(&x.tensor, &addend.tensor)?, want_sum)
    } else {
        ((x.tensor.clone(), op.forward(&x.tensor)?), x.values)
    };
    let [want_y, want_dx, want_dz, want_dweight] = if case.before_norm {
        twin_of_gated_input(case, t.dtype, &want_sum, &weight[0], &z, &dy)
    } else {
        twin(case, &want_sum, &weight[0], &z, &dy)
    };
    t.check_within(Tolerance::relative(0.0), "sum", &sum, heads, &want_sum)?;
    t.check("y", &y, heads, &grid(tokens, cols, |i, c| want_y[i][c] + bias[0][c]))?;
    if case.gate.is_none() {
        let want = grid(tokens, cols, |i, c| addend[i][c] + want_y[i][c] + bias[0][c]);
        t.check("y on a residual", &op.forward_onto(&sum, &addend.tensor)?, heads, &want)?;
    }

    let [dx, dz] = t.outputs(tokens, [heads; 2])?;
    let dz_output = Output::of(&dz);
    let grads = NormGrads {
        dy: &dy.tensor,
        bypass: case.residual.then_some(&bypass.tensor),
        dx: &Output::of(&dx),
        dz: op.gate.map(|_| &dz_output),
        dweight: &dweight.tensor,
        dbias: op.bias.map(|_| &dbias.tensor),
    };
    op.backward(&sum, &grads)?;
    t.check("dx", &dx, heads, &grid(tokens, cols, |i, c| want_dx[i][c] + bypass[i][c]))?;
    grads.dz.map_or(Ok(()), |_| t.check("dz", &dz, heads, &want_dz))?;
    op.bias.map_or(Ok(()), |_| t.check_added("dbias", &dbias, &column_sums(tokens, cols, |i, c| dy[i][c])))?;
    t.check_added("dweight", &dweight, &want_dweight)
}
