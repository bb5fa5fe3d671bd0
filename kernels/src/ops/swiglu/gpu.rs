//! Launches `swiglu.cu`.

use super::SwiGlu;
use crate::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("swiglu.cu");
const VECTOR: usize = 8;

pub(super) fn forward(op: &SwiGlu) -> Result<Tensor> {
    let y = op.gate.empty_like()?;
    launch("swiglu", &y, arguments![op.gate, op.up, &y, y.height(), y.width()])?;
    Ok(y)
}

pub(super) fn backward(op: &SwiGlu, dy: &Tensor, dgate: &Tensor, dup: &Tensor) -> Result<()> {
    launch("swiglu_backward", dy, arguments![op.gate, op.up, dy, dgate, dup, dy.height(), dy.width()])
}

fn launch(kernel: &'static str, y: &Tensor, arguments: &[Argument]) -> Result<()> {
    Program::new(&SOURCE, &[("VECTOR", VECTOR)]).launch(y.device(), kernel, Grid::covering(y.len() / VECTOR), arguments)
}
