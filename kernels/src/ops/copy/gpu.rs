//! Launches `copy.cu`.

use super::Mode;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("copy.cu");

pub(super) fn apply(mode: Mode, source: &Tensor, target: &Tensor) -> Result<()> {
    let vector = if source.is_vectorised() && target.is_vectorised() { 8 } else { 1 };
    let defines = [
        ("SOURCE_BYTES", source.dtype().size()),
        ("TARGET_BYTES", target.dtype().size()),
        ("VECTOR", vector),
        ("ADD", (mode != Mode::Overwrite).into()),
        ("ONE_ROW", (mode == Mode::AddRow).into()),
    ];
    let arguments = arguments![source, target, target.height(), target.width()];
    Program::new(&SOURCE, &defines).launch(target.device(), "copy", Grid::covering(target.len() / vector), arguments)
}
