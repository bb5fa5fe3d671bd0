//! Launches `conv.cu`.

use super::{CausalConv, ConvGrads};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("conv.cu");
/// The numbers of channels and tokens for each thread. Long runs reread little history; short ones give more threads.
const VECTOR: usize = 4;
const RUN: usize = 64;

fn plan(conv: &CausalConv, x: &Tensor) -> (Program, Grid) {
    let defines = [
        ("WIDTH", conv.width()),
        ("WEIGHTED", conv.weight.is_some().into()),
        ("BIASED", conv.bias.is_some().into()),
        ("GATED", conv.gate.is_some().into()),
        ("VECTOR", VECTOR),
        ("RUN", RUN),
    ];
    (Program::new(&SOURCE, &defines), Grid::covering(runs(conv) * conv.channels(x) / VECTOR))
}

fn runs(conv: &CausalConv) -> usize {
    conv.sequences.count() * conv.sequences.length().div_ceil(RUN)
}

/// The fields of `Sizes` in `conv.cu`.
fn sizes(conv: &CausalConv, x: &Tensor) -> [usize; 4] {
    [conv.sequences.count(), conv.sequences.length(), conv.sequences.length().div_ceil(RUN), conv.channels(x)]
}

pub(super) fn forward(conv: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let (program, grid) = plan(conv, x);
    let y = conv.gate.unwrap_or(x).empty_like()?;
    let CausalConv { weight, bias, history, gate, sequences } = *conv;
    let arguments = arguments![sizes(conv, x), x, history, gate, weight, bias, sequences.positions(), &y];
    program.launch(x.device(), "conv", grid, arguments)?;
    Ok(y)
}

pub(super) fn backward(conv: &CausalConv, x: &Tensor, dy: &Tensor, grads: &ConvGrads) -> Result<()> {
    let (program, grid) = plan(conv, x);
    let sizes = sizes(conv, x);
    let positions = conv.sequences.positions();
    let parts = |sums: Option<&Tensor>| Tensor::empty(x.device(), DType::F32, runs(conv), sums.map_or(0, Tensor::len));
    let dweight = parts(grads.dweight)?;
    let dbias = parts(grads.dbias)?;
    let CausalConv { weight, bias, history, gate, .. } = *conv;
    let ConvGrads { dx, dhistory, dgate, .. } = *grads;
    let arguments =
        arguments![sizes, x, history, gate, weight, bias, positions, dy, dx, dhistory, dgate, &dweight, &dbias];
    program.launch(x.device(), "conv_backward", grid, arguments)?;
    grads.dweight.map_or(Ok(()), |sums| add_column_sums(&dweight, sums))?;
    grads.dbias.map_or(Ok(()), |sums| add_column_sums(&dbias, sums))
}
