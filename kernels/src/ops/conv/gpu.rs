//! Launches `conv.cu`.

use super::CausalConv;
use crate::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("conv.cu");
/// A thread's channels and tokens. Long runs reread little history; short ones give more threads.
const VECTOR: usize = 4;
const RUN: usize = 64;

fn plan(conv: &CausalConv, x: &Tensor) -> (Program, Grid) {
    let defines =
        [("WIDTH", conv.width()), ("WEIGHTED", conv.weight.is_some().into()), ("VECTOR", VECTOR), ("RUN", RUN)];
    (Program::new(&SOURCE, &defines), Grid::covering(x.height().div_ceil(RUN) * x.width() / VECTOR))
}

pub(super) fn forward(conv: &CausalConv, x: &Tensor) -> Result<Tensor> {
    let ((program, grid), y) = (plan(conv, x), x.empty_like()?);
    let arguments = arguments![x, conv.weight, conv.sequences.positions(), &y, x.height(), x.width()];
    program.launch(x.device(), "conv", grid, arguments)?;
    Ok(y)
}

pub(super) fn backward(
    conv: &CausalConv,
    x: &Tensor,
    dy: &Tensor,
    dx: &Tensor,
    dweight: Option<&Tensor>,
) -> Result<()> {
    let (program, grid) = plan(conv, x);
    let partial = Tensor::empty(x.device(), DType::F32, x.height().div_ceil(RUN), dweight.map_or(0, Tensor::len))?;
    let arguments = arguments![x, conv.weight, conv.sequences.positions(), dy, dx, &partial, x.height(), x.width()];
    program.launch(x.device(), "conv_backward", grid, arguments)?;
    dweight.map_or(Ok(()), |dweight| add_column_sums(&partial, dweight))
}
