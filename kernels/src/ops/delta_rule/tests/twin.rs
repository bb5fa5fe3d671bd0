//! The delta rule token by token in f64, and its gradients by the reverse recurrence.

use crate::ops::{DeltaRule, Recurrence};
use crate::testing::{Grid, Random, add_multiple, assert_gradients, dot, grid, positions, zeros_like};

/// q, k, v, g and β, or their gradients.
pub(super) type Inputs = [Grid; 5];

/// Returns o, and the gradients of `Σ o∘d_o`.
pub(super) fn run(rule: &DeltaRule, inputs: &Inputs, positions: &[i32], d_o: &Grid) -> (Grid, Inputs) {
    let mut o = zeros_like(d_o);
    let mut grads = inputs.each_ref().map(zeros_like);
    for head in 0..rule.value_heads {
        let values = head * rule.value_dim..(head + 1) * rule.value_dim;
        let empty = grid(rule.key_dim, rule.value_dim, |_, _| 0.0);
        let mut steps: Vec<Step> = Vec::new();
        for (token, &position) in positions.iter().enumerate() {
            let before = if position == 0 { &empty } else { &steps[token - 1].state };
            let step = Step::new(rule, inputs, token, head, before);
            o[token][values.clone()].copy_from_slice(&read(&step.state, &step.q.unit, step.scale));
            steps.push(step);
        }
        let mut dstate = empty.clone();
        for (token, step) in steps.iter().enumerate().rev() {
            step.backward(&d_o[token][values.clone()], &mut dstate, grads.each_mut().map(|grad| &mut grad[token]));
            if positions[token] == 0 {
                dstate = empty.clone();
            }
        }
    }
    (o, grads)
}

/// One token of one value head.
struct Step {
    head: usize,
    first_key_column: usize,
    gate_columns: Vec<usize>,
    scale: f64,
    /// The factor on the erasing term: 1, or 0 for Mamba2.
    erasure: f64,
    q: Unit,
    k: Unit,
    decay: Vec<f64>,
    beta: f64,
    decayed: Grid,
    /// The prediction error, `v − erasure · decayedᵀ k`.
    surprise: Vec<f64>,
    state: Grid,
}

impl Step {
    fn new(rule: &DeltaRule, [q, k, v, g, beta]: &Inputs, token: usize, head: usize, before: &Grid) -> Self {
        let DeltaRule { key_heads, value_heads, key_dim, value_dim, .. } = *rule;
        let first_key_column = head / (value_heads / key_heads) * key_dim;
        let delta = rule.recurrence != Recurrence::Mamba2;
        let (erasure, scale) = if delta { (1.0, (key_dim as f64).powf(-0.5)) } else { (0.0, 1.0) };
        let [q, k] = [q, k].map(|x| Unit::new(&x[token][first_key_column..][..key_dim], delta));
        let per_channel = g[token].len() > value_heads;
        let gate_columns: Vec<_> = (0..key_dim).map(|c| if per_channel { head * key_dim + c } else { head }).collect();
        let decay: Vec<f64> = gate_columns.iter().map(|&column| g[token][column].exp()).collect();
        let v = &v[token][head * value_dim..];
        let beta = beta[token][head];

        let decayed = grid(key_dim, value_dim, |c, d| decay[c] * before[c][d]);
        let surprise: Vec<f64> = read(&decayed, &k.unit, erasure).iter().zip(v).map(|(old, v)| v - old).collect();
        let state = grid(key_dim, value_dim, |c, d| decayed[c][d] + beta * k.unit[c] * surprise[d]);
        Self { head, first_key_column, gate_columns, scale, erasure, q, k, decay, beta, decayed, surprise, state }
    }

    fn backward(&self, d_o: &[f64], dstate: &mut Grid, [dq, dk, dv, dg, dbeta]: [&mut Vec<f64>; 5]) {
        for (row, q) in dstate.iter_mut().zip(&self.q.unit) {
            add_multiple(row, self.scale * q, d_o);
        }
        let dwritten = read(dstate, &self.k.unit, 1.0);
        dbeta[self.head] = dot(&dwritten, &self.surprise);
        add_multiple(&mut dv[self.head * d_o.len()..], self.beta, &dwritten);
        let mut dq_unit = Vec::new();
        let mut dk_unit = Vec::new();
        for (c, row) in dstate.iter_mut().enumerate() {
            dq_unit.push(self.scale * dot(&self.state[c], d_o));
            dk_unit.push(self.beta * (dot(row, &self.surprise) - self.erasure * dot(&self.decayed[c], &dwritten)));
            add_multiple(row, -self.erasure * self.beta * self.k.unit[c], &dwritten);
            dg[self.gate_columns[c]] += dot(row, &self.decayed[c]);
            row.iter_mut().for_each(|value| *value *= self.decay[c]);
        }
        self.q.add_gradient(&dq_unit, &mut dq[self.first_key_column..]);
        self.k.add_gradient(&dk_unit, &mut dk[self.first_key_column..]);
    }
}

/// A vector divided by its length, or left as it is.
struct Unit {
    unit: Vec<f64>,
    length: Option<f64>,
}

impl Unit {
    fn new(x: &[f64], normalize: bool) -> Self {
        let length = normalize.then(|| (dot(x, x) + 1e-6).sqrt());
        Self { unit: x.iter().map(|x| x / length.unwrap_or(1.0)).collect(), length }
    }

    fn add_gradient(&self, dunit: &[f64], dx: &mut [f64]) {
        let Some(length) = self.length else { return add_multiple(dx, 1.0, dunit) };
        add_multiple(dx, 1.0 / length, dunit);
        add_multiple(dx, -dot(dunit, &self.unit) / length, &self.unit);
    }
}

/// Returns `scale · stateᵀ key`.
fn read(state: &Grid, key: &[f64], scale: f64) -> Vec<f64> {
    let mut sum = vec![0.0; state[0].len()];
    state.iter().zip(key).for_each(|(row, key)| add_multiple(&mut sum, scale * key, row));
    sum
}

#[test]
fn gradients_match_finite_differences() {
    let positions = positions(&[4, 1, 3]);
    let mut random = Random::default();
    for (recurrence, gates) in [(Recurrence::DeltaUpToTwo, 4), (Recurrence::DeltaUpToTwo, 12), (Recurrence::Mamba2, 4)]
    {
        let rule = DeltaRule { key_heads: 2, value_heads: 4, key_dim: 3, value_dim: 2, recurrence };
        let layout = [(6, -1.0..1.0), (6, -1.0..1.0), (8, -1.0..1.0), (gates, -1.0..0.0), (4, 0.0..2.0)];
        let inputs = layout.map(|(cols, range)| random.grid(8, cols, range));
        let d_o = random.grid(8, 8, -1.0..1.0);
        let run = |inputs: &Inputs| run(&rule, inputs, &positions, &d_o);
        assert_gradients(&inputs, &run(&inputs).1, |inputs| dot(&run(inputs).0.concat(), &d_o.concat()));
    }
}
