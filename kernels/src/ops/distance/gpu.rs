//! Launches `distance.cu`.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("distance.cu");

pub(super) fn run([y, wanted, targets]: [&Tensor; 3], scale: f32, total: &Tensor, dy: &Tensor) -> Result<()> {
    let distances = Tensor::empty(y.device(), DType::F32, y.height(), 1)?;
    let grid = Grid::covering(y.height() * y.device().limits().arch.warp());
    let arguments = arguments![y, wanted, targets, scale, &distances, dy, y.height(), y.width()];
    Program::new(&SOURCE, &[]).launch(y.device(), "distance", grid, arguments)?;
    add_column_sums(&distances, total)
}
