//! Launches `skip.cu`.

use super::Skip;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("skip.cu");
const VECTOR: usize = 8;
/// Tokens per thread in the backward.
const RUN: usize = 16;

fn program(op: &Skip) -> Program {
    let heads = op.weight.len();
    Program::new(&SOURCE, &[("HEADS", heads), ("STORED", op.x.width() / heads), ("VECTOR", VECTOR), ("RUN", RUN)])
}

pub(super) fn forward(op: &Skip, o: &Tensor) -> Result<Tensor> {
    let y = o.empty_like()?;
    program(op).launch(
        y.device(),
        "skip",
        Grid::covering(y.len() / VECTOR),
        arguments![o, op.x, op.weight, &y, y.height()],
    )?;
    Ok(y)
}

pub(super) fn backward(op: &Skip, dy: &Tensor, dx: &Tensor, dweight: &Tensor) -> Result<()> {
    let threads = dy.height().div_ceil(RUN) * dy.width() / VECTOR;
    let partial = Tensor::empty(dy.device(), DType::F32, threads / dweight.len(), dweight.len())?;
    let arguments = arguments![op.x, op.weight, dy, dx, &partial, dy.height()];
    program(op).launch(dy.device(), "skip_backward", Grid::covering(threads), arguments)?;
    add_column_sums(&partial, dweight)
}
