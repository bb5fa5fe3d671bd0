//! Launches `join_heads.cu`.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("join_heads.cu");
const VECTOR: usize = 8;

pub(super) fn forward(heads: usize, own: &Tensor, shared: &Tensor, y: &Tensor) -> Result<()> {
    let grid = Grid::covering(y.len() / VECTOR);
    program(heads, own, shared).launch(y.device(), "join_heads", grid, arguments![own, shared, y, y.height()])
}

pub(super) fn backward(heads: usize, dy: &Tensor, down: &Tensor, dshared: &Tensor) -> Result<()> {
    let grid = Grid::covering((down.len() + dshared.len()) / VECTOR);
    let arguments = arguments![dy, down, dshared, dy.height()];
    program(heads, down, dshared).launch(dy.device(), "join_heads_backward", grid, arguments)
}

fn program(heads: usize, own: &Tensor, shared: &Tensor) -> Program {
    Program::new(
        &SOURCE,
        &[("HEADS", heads), ("OWN", own.width() / heads), ("SHARED", shared.width()), ("VECTOR", VECTOR)],
    )
}
