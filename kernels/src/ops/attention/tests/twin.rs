//! Attention's reference: a query at a time, in f64.

use crate::ops::Attention;
use crate::testing::{Grid, Random, add_multiple, assert_gradients, dot, grid, positions, zeros_like};

pub(super) struct Results {
    pub o: Grid,
    pub lse: Grid,
    /// The gradients of q, k and v, for the loss `Σ o∘d_o`.
    pub grads: [Grid; 3],
}

pub(super) fn run(
    op: &Attention,
    inputs: &[Grid; 3],
    d_o: &Grid,
    positions: &[i32],
    sequences: usize,
    offset: usize,
) -> Results {
    let Attention { heads, key_dim, value_dim, .. } = *op;
    let [q, k, v] = inputs;
    let queries = q.len() / sequences;
    let keys = k.len() / sequences;
    let scale = f64::from(op.scale);
    let mut o = zeros_like(d_o);
    let mut lse = grid(q.len(), heads, |_, _| 0.0);
    let [mut dq, mut dk, mut dv] = inputs.each_ref().map(zeros_like);
    for (i, h) in (0..q.len()).flat_map(|i| (0..heads).map(move |h| (i, h))) {
        let near = |distance| distance <= positions[i] as usize && op.window.is_none_or(|window| distance < window);
        let sees =
            |&j: &usize| j / keys == i / queries && (offset + i % queries).checked_sub(j % keys).is_some_and(near);
        let seen: Vec<usize> = (0..k.len()).filter(sees).collect();
        let query = &q[i][h * key_dim..][..key_dim];
        let d_out = &d_o[i][h * value_dim..][..value_dim];
        let [key, value] = [key_dim, value_dim].map(|width| h / (heads / op.kv_heads) * width);

        let weights: Vec<f64> = seen.iter().map(|&j| (scale * dot(query, &k[j][key..])).exp()).collect();
        let sum = weights.iter().sum::<f64>();
        let out = &mut o[i][h * value_dim..][..value_dim];
        lse[i][h] = sum.ln();
        seen.iter().zip(&weights).for_each(|(&j, weight)| add_multiple(out, weight / sum, &v[j][value..]));
        for (&j, weight) in seen.iter().zip(&weights) {
            let dscore = scale * weight / sum * (dot(d_out, &v[j][value..]) - dot(d_out, out));
            add_multiple(&mut dq[i][h * key_dim..][..key_dim], dscore, &k[j][key..]);
            add_multiple(&mut dk[j][key..], dscore, query);
            add_multiple(&mut dv[j][value..], weight / sum, d_out);
        }
    }
    Results { o, lse, grads: [dq, dk, dv] }
}

#[test]
fn gradients_match_finite_differences() {
    let op = Attention { heads: 4, kv_heads: 2, key_dim: 3, value_dim: 2, scale: 0.7, window: Some(3) };
    let positions = positions(&[4, 1, 3]);
    let mut random = Random::default();
    let inputs = [12, 6, 4].map(|cols| random.grid(8, cols, -1.0..1.0));
    let d_o = random.grid(8, 8, -1.0..1.0);
    let run = |inputs: &[Grid; 3]| run(&op, inputs, &d_o, &positions, 2, 0);
    assert_gradients(&inputs, &run(&inputs).grads, |inputs| dot(&run(inputs).o.concat(), &d_o.concat()));
}
