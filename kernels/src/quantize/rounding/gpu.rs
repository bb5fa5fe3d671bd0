//! Launches `round_columns.cu`.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::Groups;
use crate::ops::grouped::JOBS;
use crate::quantize::gpu::{FP8, defines};
use crate::quantize::{BLOCK, Element, Rule};
use crate::{Result, Tensor};

const SOURCE: Source = source!("round_columns.cu", FP8, JOBS);
const VECTOR: usize = 4;

pub(super) fn round_columns(
    element: Element,
    rule: Rule,
    x: &Tensor,
    groups: Option<&Groups>,
    y: &Tensor,
) -> Result<()> {
    let (offsets, experts) = (groups.map(|groups| &groups.offsets), groups.map_or(0, Groups::experts));
    let bands = groups.map_or(x.height().div_ceil(BLOCK), |groups| groups.bands(BLOCK));
    let program = Program::new(&SOURCE, &[&defines(element, rule)[..], &[("VECTOR", VECTOR)]].concat());
    let arguments = arguments![offsets, experts, x, y, x.height(), x.width(), bands];
    program.launch(x.device(), "round_columns", Grid::covering(bands * x.width() / VECTOR), arguments)
}
