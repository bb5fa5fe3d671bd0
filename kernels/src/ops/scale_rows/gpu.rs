//! Launches `scale_rows.cu`.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("scale_rows.cu");
const VECTOR: usize = 8;

pub(super) fn run(x: &Tensor, factors: &Tensor, y: &Tensor) -> Result<()> {
    let grid = Grid::covering(x.len() / VECTOR);
    let arguments = arguments![x, factors, y, x.height(), x.width()];
    Program::new(&SOURCE, &[("VECTOR", VECTOR)]).launch(x.device(), "scale_rows", grid, arguments)
}

pub(super) fn backward(x: &Tensor, factors: &Tensor, dy: &Tensor, [dx, dfactors]: [&Tensor; 2]) -> Result<()> {
    let grid = Grid::covering(x.height() * x.device().limits().arch.warp());
    let arguments = arguments![x, factors, dy, dx, dfactors, x.height(), x.width()];
    Program::new(&SOURCE, &[("VECTOR", VECTOR)]).launch(x.device(), "scale_rows_backward", grid, arguments)
}
