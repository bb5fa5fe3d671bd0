use super::Activate;
use super::Activation::{self, Gelu, GeluTanh, Relu, ReluSquared, Sigmoid, Silu};
use crate::Result;
use crate::testing::{Heads, Trial, activate, grid, on_every_device, slope};

struct Case {
    activation: Activation,
    factor: bool,
    tokens: usize,
    width: usize,
    /// The largest z.
    reach: f64,
}

const SWIGLU: Case = Case { activation: Silu, factor: true, tokens: 37, width: 171, reach: 4.0 };
const GELU: Case = Case { activation: GeluTanh, factor: false, ..SWIGLU };

const CASES: [(&str, Case); 16] = [
    ("SwiGLU", SWIGLU),
    ("one token", Case { tokens: 1, width: 16, ..SWIGLU }),
    ("saturated SiLU", Case { reach: 200.0, ..SWIGLU }),
    ("SiLU alone", Case { factor: false, ..SWIGLU }),
    ("a sigmoid gate", Case { activation: Sigmoid, ..SWIGLU }),
    ("sigmoid alone", Case { activation: Sigmoid, factor: false, width: 48, ..SWIGLU }),
    ("GELU", GELU),
    ("saturated GELU", Case { reach: 200.0, ..GELU }),
    ("a GELU gate", Case { factor: true, ..GELU }),
    ("the exact GELU", Case { activation: Gelu, ..GELU }),
    ("a saturated exact GELU as a gate", Case { activation: Gelu, reach: 200.0, ..SWIGLU }),
    ("a ReLU gate", Case { activation: Relu, ..SWIGLU }),
    ("squared ReLU", Case { activation: ReluSquared, ..GELU }),
    ("a squared ReLU gate", Case { activation: ReluSquared, ..SWIGLU }),
    ("wide rows", Case { tokens: 3, width: 14336, ..SWIGLU }),
    ("many rows", Case { tokens: 9001, width: 250, ..SWIGLU }),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let Case { activation, tokens, width, reach, .. } = *case;
    let heads = Heads::padded(1, width);
    let function = |z| activate(activation, z);
    let z = t.input(tokens, heads, -reach..reach)?;
    let dy = t.input(tokens, heads, -1.0..1.0)?;
    let factor = t.input(tokens, heads, if case.factor { -2.0..2.0 } else { 1.0..1.0 })?;
    let op = Activate { activation, z: &z.tensor, factor: case.factor.then_some(&factor.tensor) };

    t.poison_results(t.dtype, tokens, heads)?;
    t.check("y", &op.forward()?, heads, &grid(tokens, width, |i, c| function(z[i][c]) * factor[i][c]))?;

    let [dz, dfactor] = t.outputs(tokens, [heads; 2])?;
    op.backward(&dy.tensor, &dz, case.factor.then_some(&dfactor))?;
    if case.factor {
        t.check("dfactor", &dfactor, heads, &grid(tokens, width, |i, c| dy[i][c] * function(z[i][c])))?;
    }
    t.check("dz", &dz, heads, &grid(tokens, width, |i, c| dy[i][c] * factor[i][c] * slope(function, z[i][c])))?;

    let weights = t.parameter(tokens, Heads::exact(1), 0.0..2.0)?;
    let y = op.weighted_forward(Some(&weights.tensor))?;
    t.check("weighted y", &y, heads, &grid(tokens, width, |i, c| function(z[i][c]) * factor[i][c] * weights[i][0]))?;
    op.weighted_backward(Some(&weights.tensor), &dy.tensor, &dz, case.factor.then_some(&dfactor))?;
    let weighted = |i: usize, c: usize| dy[i][c] * weights[i][0];
    if case.factor {
        t.check("weighted dfactor", &dfactor, heads, &grid(tokens, width, |i, c| weighted(i, c) * function(z[i][c])))?;
    }
    let want = grid(tokens, width, |i, c| weighted(i, c) * factor[i][c] * slope(function, z[i][c]));
    t.check("weighted dz", &dz, heads, &want)?;
    let want = grid(tokens, 1, |i, _| (0..width).map(|c| dy[i][c] * function(z[i][c]) * factor[i][c]).sum());
    t.check("dweights", &op.weights_grad(&dy.tensor)?, Heads::exact(1), &want)
}
