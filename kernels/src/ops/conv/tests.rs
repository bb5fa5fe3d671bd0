use std::ops::Range;

use super::{CausalConv, ConvGrads};
use crate::Result;
use crate::ops::Sequences;
use crate::quantize::Output;
use crate::testing::{Grid, Heads, Trial, grid, on_every_device, positions, silu, slope};

struct Case {
    width: Option<usize>,
    bias: bool,
    gated: bool,
    channels: usize,
    length: usize,
    documents: &'static [usize],
    /// The first tokens of each sequence, which the op sees only as a history.
    earlier: Option<usize>,
}

const PACKED: Case = Case {
    width: Some(4),
    bias: false,
    gated: false,
    channels: 40,
    length: 128,
    documents: &[37, 51, 40, 1, 2, 64, 61],
    earlier: None,
};
const LATER: Case = Case { earlier: Some(38), ..PACKED };
const GATED: Case = Case { width: Some(3), gated: true, ..PACKED };

const CASES: [(&str, Case); 26] = [
    ("packed documents", PACKED),
    ("no weight", Case { width: None, ..PACKED }),
    ("a bias", Case { bias: true, ..PACKED }),
    ("only a bias", Case { width: None, bias: true, ..PACKED }),
    ("a bias and many rows", Case { bias: true, length: 5003, documents: &[5003], ..PACKED }),
    ("width 1", Case { width: Some(1), ..PACKED }),
    ("width 2", Case { width: Some(2), ..PACKED }),
    ("width 5", Case { width: Some(5), ..PACKED }),
    ("width 16", Case { width: Some(16), ..PACKED }),
    ("one token", Case { length: 1, documents: &[1], ..PACKED }),
    ("sequences shorter than the filter", Case { length: 3, documents: &[3, 3, 1, 2, 3], ..PACKED }),
    ("sequences of an odd length", Case { length: 67, documents: &[67; 3], ..PACKED }),
    ("wide rows", Case { channels: 8200, length: 19, documents: &[7, 12], ..PACKED }),
    ("many rows", Case { length: 5003, documents: &[5003, 4000, 1003], ..PACKED }),
    ("a history, partly of another document", LATER),
    ("a history and a bias", Case { bias: true, earlier: Some(20), ..PACKED }),
    ("a history that reaches the start", Case { earlier: Some(3), ..PACKED }),
    ("a history of width 16", Case { width: Some(16), earlier: Some(45), ..PACKED }),
    ("a history of no rows", Case { width: Some(1), ..LATER }),
    ("a history and one token", Case { earlier: Some(127), ..PACKED }),
    ("a history longer than the sequence", Case { width: Some(5), earlier: Some(126), ..PACKED }),
    ("a gate", GATED),
    ("a gate and width 1", Case { width: Some(1), ..GATED }),
    ("a gate, a bias and many rows", Case { bias: true, length: 1003, documents: &[1003], ..GATED }),
    ("a gate and a history, partly of another document", Case { earlier: Some(38), ..GATED }),
    ("a gate and a history longer than the sequence", Case { width: Some(5), earlier: Some(126), ..GATED }),
];

on_every_device!(CASES, matches_twin);

fn matches_twin(t: &mut Trial, case: &Case) -> Result<()> {
    let positions = positions(case.documents);
    let tokens = positions.len();
    let channels = case.channels;
    let width = case.width.unwrap_or(1);
    let heads = Heads::padded(1, channels);
    let taps = Heads::exact(width);
    let x_heads = Heads::padded(1 + usize::from(case.gated), channels);
    let x = t.input(tokens, x_heads, -2.0..2.0)?;
    let gate = t.input(tokens, heads, -2.0..2.0)?;
    let second_half = |i: usize, c: usize| if case.gated { x[i][channels + c] } else { 1.0 };
    let filter_input = |i: usize, c: usize| x[i][c] * second_half(i, c);
    let dy = t.input(tokens, heads, -1.0..1.0)?;
    let weight = t.parameter(heads.stored(), taps, if case.width.is_some() { -1.0..1.0 } else { 1.0..1.0 })?;
    let dweight = t.parameter(heads.stored(), taps, -1.0..1.0)?;

    let bias = t.parameter(1, heads, if case.bias { -1.0..1.0 } else { 0.0..0.0 })?;
    let dbias = t.parameter(1, heads, -1.0..1.0)?;
    let mut want_dbias = vec![vec![0.0; channels]];

    let zeros = grid(tokens, channels, |_, _| 0.0);
    let mut want_y = zeros.clone();
    let mut want_dgate = zeros;
    let mut want_dx = grid(tokens, x_heads.used(), |_, _| 0.0);
    let mut want_dweight = grid(heads.stored(), width, |_, _| 0.0);
    let own = case.earlier.unwrap_or(0)..case.length;
    for (i, &position) in positions.iter().enumerate().filter(|(i, _)| own.contains(&(i % case.length))) {
        let reads = (0..width.min(position as usize + 1)).map(|lag| (i - lag, width - 1 - lag));
        for c in 0..channels {
            let sum =
                bias[0][c] + reads.clone().map(|(source, tap)| weight[c][tap] * filter_input(source, c)).sum::<f64>();
            want_y[i][c] = if case.gated { gate[i][c] * sum } else { silu(sum) };
            want_dgate[i][c] = dy[i][c] * sum;
            let dsum = dy[i][c] * if case.gated { gate[i][c] } else { slope(silu, sum) };
            want_dbias[0][c] += dsum;
            for (source, tap) in reads.clone() {
                want_dx[source][c] += dsum * weight[c][tap] * second_half(source, c);
                if case.gated {
                    want_dx[source][channels + c] += dsum * weight[c][tap] * x[source][c];
                }
                want_dweight[c][tap] += dsum * filter_input(source, c);
            }
        }
    }

    let rows = tokens / case.length * own.len();
    let before = own.start.saturating_sub(width - 1)..own.start;
    let part = |all: &Grid, part| each_sequence(all, case.length, part);
    let kept = tokens / case.length * before.len();
    let history = case.earlier.map(|_| t.activation(&part(&x.values, &before), x_heads)).transpose()?;
    let x = t.activation(&part(&x.values, &own), x_heads)?;
    let gate = t.activation(&part(&gate.values, &own), heads)?;
    let dy = t.activation(&part(&dy.values, &own), heads)?;
    let sequences = Sequences::continuing(&t.device, own.len(), &each_sequence(&positions, case.length, &own))?;
    let op = CausalConv {
        weight: case.width.map(|_| &weight.tensor),
        bias: case.bias.then_some(&bias.tensor),
        sequences: &sequences,
        history: history.as_ref().map(|history| &history.tensor),
        gate: case.gated.then_some(&gate.tensor),
    };
    t.poison_results(t.dtype, rows, heads)?;
    t.check("y", &op.forward(&x.tensor)?, heads, &part(&want_y, &own))?;
    let [dx, dgate] = t.outputs(rows, [x_heads, heads])?;
    let [dhistory] = t.outputs(kept, [x_heads])?;
    let dgate_output = Output::of(&dgate);
    let grads = ConvGrads {
        dx: &Output::of(&dx),
        dhistory: op.history.map(|_| &dhistory),
        dweight: op.weight.map(|_| &dweight.tensor),
        dbias: op.bias.map(|_| &dbias.tensor),
        dgate: op.gate.map(|_| &dgate_output),
    };
    op.backward(&x.tensor, &dy.tensor, &grads)?;
    t.check("dx", &dx, x_heads, &part(&want_dx, &own))?;
    grads.dgate.map_or(Ok(()), |_| t.check("dgate", &dgate, heads, &part(&want_dgate, &own)))?;
    if kept > 0 {
        t.check("dhistory", &dhistory, x_heads, &part(&want_dx, &before))?;
    }
    op.bias.map_or(Ok(()), |_| t.check_added("dbias", &dbias, &want_dbias))?;
    op.weight.map_or(Ok(()), |_| t.check_added("dweight", &dweight, &want_dweight))
}

fn each_sequence<T: Clone>(tokens: &[T], length: usize, part: &Range<usize>) -> Vec<T> {
    tokens.chunks(length).flat_map(|sequence| &sequence[part.clone()]).cloned().collect()
}
