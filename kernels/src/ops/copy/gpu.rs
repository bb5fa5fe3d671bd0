//! Launches `copy.cu`.

use super::Mode;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("copy.cu");

/// Launches the copy or the sum. A sum's other term is `addend`, which has the dtype of `target` and may be `target`.
pub(super) fn apply(mode: Mode, source: &Tensor, addend: &Tensor, target: &Tensor) -> Result<()> {
    let vector = if [source, addend, target].iter().all(|tensor| tensor.is_vectorized()) { 8 } else { 1 };
    let defines = [
        ("SOURCE_BYTES", source.dtype().size()),
        ("TARGET_BYTES", target.dtype().size()),
        ("VECTOR", vector),
        ("ADD", (mode != Mode::Overwrite).into()),
        ("ONE_ROW", (mode == Mode::AddRow).into()),
    ];
    let arguments =
        arguments![source, (mode != Mode::Overwrite).then_some(addend), target, target.height(), target.width()];
    Program::new(&SOURCE, &defines).launch(target.device(), "copy", Grid::covering(target.len() / vector), arguments)
}
