//! Launches `conv.cu`.

use super::{CausalConv, ConvGrads};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums_to_each;
use crate::quantize::{FP8_HEADER, OUTPUT_HEADER, Output};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("conv.cu", OUTPUT_HEADER, FP8_HEADER);
/// The number of channels for each thread.
const VECTOR: usize = 4;
/// The shortest run of tokens that a thread takes, and the number of tokens that starting one costs.
const SHORTEST_RUN: usize = 16;
const RUN_OVERHEAD: usize = 12;
const MOST_WAVES: usize = 8;

struct Plan {
    program: Program,
    grid: Grid,
    /// The fields of `Sizes` in `conv.cu`.
    sizes: [usize; 5],
    /// The runs of all sequences.
    runs: usize,
}

/// Cuts the sequences into runs whose threads fill whole waves of the GPU. Only the backward has `grads`.
fn plan(conv: &CausalConv, x: &Tensor, grads: Option<&ConvGrads>) -> Result<Plan> {
    // The blocks that an SM holds of the forward, and of the backward.
    let resident = match (conv.width(), conv.gate) {
        (..=4, None) => [3, 2],
        (..=4, _) => [2, 2],
        _ => [1, 1],
    };
    let defines = [
        ("WIDTH", conv.width()),
        ("WEIGHTED", conv.weight.is_some().into()),
        ("BIASED", conv.bias.is_some().into()),
        ("GATED", conv.gate.is_some().into()),
        ("VECTOR", VECTOR),
        ("FORWARD_RESIDENT", resident[0]),
        ("BACKWARD_RESIDENT", resident[1]),
    ];
    let sequences = conv.sequences.count();
    let length = conv.sequences.length();
    let across = (sequences * conv.channels(x) / VECTOR).max(1);
    let wave = x.device().limits().sms * resident[usize::from(grads.is_some())] * 256;
    let shortest = SHORTEST_RUN.max(conv.width());
    let candidates = (1..=MOST_WAVES).map(|waves| length.div_ceil((waves * wave / across).max(1)).max(shortest));
    let time = |&run: &usize| (length.div_ceil(run) * across).div_ceil(wave) * (run + RUN_OVERHEAD);
    let run = candidates.min_by_key(time).unwrap_or(length);
    let per_sequence = length.div_ceil(run);
    let outputs = grads.map_or([None; 2], |grads| [Some(grads.dx), grads.dgate]);
    Ok(Plan {
        program: Program::new(&SOURCE, &[&defines[..], &Output::defines(outputs)?].concat()),
        grid: Grid::covering(per_sequence * across),
        sizes: [sequences, length, per_sequence, run, conv.channels(x)],
        runs: sequences * per_sequence,
    })
}

pub(super) fn forward(conv: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let Plan { program, grid, sizes, .. } = plan(conv, x, None)?;
    let y = conv.gate.unwrap_or(x).empty_like()?;
    let CausalConv { weight, bias, history, gate, sequences } = *conv;
    let arguments = arguments![sizes, x, history, gate, weight, bias, sequences.positions(), &y];
    program.launch(x.device(), "conv", grid, arguments)?;
    Ok(y)
}

pub(super) fn backward(conv: &CausalConv, x: &Tensor, dy: &Tensor, grads: &ConvGrads) -> Result<()> {
    let Plan { program, grid, sizes, runs } = plan(conv, x, Some(grads))?;
    let positions = conv.sequences.positions();
    let sums = [grads.dweight, grads.dbias];
    let partial = Tensor::empty(x.device(), DType::F32, runs, sums.into_iter().flatten().map(Tensor::len).sum())?;
    let CausalConv { weight, bias, history, gate, .. } = *conv;
    let ConvGrads { dx, dhistory, dgate, .. } = *grads;
    let own = arguments![sizes, x, history, gate, weight, bias, positions, dy, dhistory, &partial];
    let arguments = &[&own[..], &Output::arguments(Some(dx)), &Output::arguments(dgate)].concat();
    program.launch(x.device(), "conv_backward", grid, arguments)?;
    add_column_sums_to_each(&partial, sums)
}
