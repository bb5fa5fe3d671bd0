//! Launches `round_columns.cu`.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::{GROUPS_HEADER, Groups};
use crate::quantize::gpu::{FP8_HEADER, fp8_defines};
use crate::quantize::{BLOCK, Element};
use crate::{Result, Tensor};

const SOURCE: Source = source!("round_columns.cu", FP8_HEADER, GROUPS_HEADER);
const VECTOR: usize = 4;

pub(super) fn round_columns(element: Element, x: &Tensor, groups: Option<&Groups>, y: &Tensor) -> Result<()> {
    let offsets = groups.map(|groups| &groups.offsets);
    let experts = groups.map_or(0, Groups::experts);
    let tiles = groups.map_or(x.height().div_ceil(BLOCK), |groups| groups.tiles(BLOCK));
    let program = Program::new(&SOURCE, &[&fp8_defines(element)[..], &[("VECTOR", VECTOR)]].concat());
    let arguments = arguments![offsets, experts, x, y, x.height(), x.width(), tiles];
    program.launch(x.device(), "round_columns", Grid::covering(tiles * x.width() / VECTOR), arguments)
}
