use std::ops::Range;

use super::{Decay, DecayGrads};
use crate::testing::{Heads, Trial, column_sums, grid, on_every_device, sigmoid, slope};
use crate::{DType, Result};

struct Case {
    tokens: usize,
    heads: usize,
    channels: usize,
    lower_bound: Option<f32>,
    a: Range<f64>,
}

const GDN: Case = Case { tokens: 37, heads: 3, channels: 1, lower_bound: None, a: -4.0..4.0 };
const KDA: Case = Case { channels: 48, ..GDN };

const CASES: [(&str, Case); 11] = [
    ("one head and token", Case { tokens: 1, heads: 1, ..GDN }),
    ("a gate per head", GDN),
    ("a gate per channel", KDA),
    ("bounded, per head", Case { lower_bound: Some(-5.0), ..GDN }),
    ("bounded, per channel", Case { lower_bound: Some(-5.0), ..KDA }),
    ("softplus far below one", Case { a: -24.0..-16.0, ..KDA }),
    ("exp(a) overflows", Case { a: -200.0..200.0, ..KDA }),
    ("bounded and saturated", Case { a: -100.0..100.0, lower_bound: Some(-5.0), ..KDA }),
    ("wide rows", Case { tokens: 5, heads: 33, channels: 256, ..KDA }),
    ("many rows, per head", Case { tokens: 20011, heads: 17, ..GDN }),
    ("many rows, per channel", Case { tokens: 5003, ..KDA }),
];

on_every_device!(CASES, matches_twin);

fn log_decay(lower_bound: Option<f32>, a_log: f64, x: f64) -> f64 {
    match lower_bound {
        Some(bound) => f64::from(bound) * sigmoid(a_log.exp() * x),
        None => -a_log.exp() * x.exp().ln_1p(),
    }
}

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let Case { tokens, heads, channels, lower_bound, .. } = *case;
    let gates = heads * channels;
    let padded = Heads::padded(1, gates);
    let per_gate = Heads::exact(gates);
    let per_head = Heads::exact(heads);
    let a = t.input(tokens, padded, case.a.clone())?;
    let dg = t.parameter(tokens, per_gate, -0.5..1.0)?;
    let a_log = t.parameter(1, per_head, -2.0..2.0)?;
    let dt_bias = t.parameter(1, per_gate, -2.0..2.0)?;
    let op = Decay { a_log: &a_log.tensor, dt_bias: &dt_bias.tensor, lower_bound };
    let g = |i: usize, c: usize, more_log: f64, more_a: f64| {
        log_decay(lower_bound, a_log[0][c / channels] + more_log, a[i][c] + dt_bias[0][c] + more_a)
    };

    t.poison_results(DType::F32, tokens, per_gate)?;
    t.check("g", &op.forward(&a.tensor)?, per_gate, &grid(tokens, gates, |i, c| g(i, c, 0.0, 0.0)))?;

    let [da] = t.outputs(tokens, [padded])?;
    let da_log = t.parameter(1, per_head, -1.0..1.0)?;
    let ddt_bias = t.parameter(1, per_gate, -1.0..1.0)?;
    op.backward(&a.tensor, &dg.tensor, &DecayGrads { da: &da, da_log: &da_log.tensor, ddt_bias: &ddt_bias.tensor })?;
    let want_da = grid(tokens, gates, |i, c| dg[i][c] * slope(|more| g(i, c, 0.0, more), 0.0));
    let by_log = |i: usize, c: usize| dg[i][c] * slope(|more| g(i, c, more, 0.0), 0.0);
    let want_da_log = column_sums(tokens, heads, |i, h| (0..channels).map(|c| by_log(i, h * channels + c)).sum());
    t.check("da", &da, padded, &want_da)?;
    t.check_added("ddt_bias", &ddt_bias, &column_sums(tokens, gates, |i, c| want_da[i][c]))?;
    t.check_added("da_log", &da_log, &want_da_log)
}
