//! Launches `transpose_bytes.cu`.

use super::len;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("transpose_bytes.cu");
/// The most matrices that one launch serves.
const MATRICES: usize = 8;
/// The side of the square of bytes that a block transposes.
const SQUARE: usize = 128;
/// A thread takes 16 × 16 bytes.
const THREADS: usize = (SQUARE / 16).pow(2);

pub(super) fn transpose(shapes: &[[usize; 2]], from: &Tensor, to: &Tensor) -> Result<()> {
    let program = Program::new(&SOURCE, &[("MATRICES", MATRICES), ("SQUARE", SQUARE), ("THREADS", THREADS)]);
    let mut start = 0;
    for shapes in shapes.chunks(MATRICES) {
        let range = start..start + len(shapes);
        start = range.end;
        let side = |axis: usize| std::array::from_fn::<_, MATRICES, _>(|i| shapes.get(i).map_or(0, |it| it[axis]));
        let squares: usize = shapes.iter().map(|[rows, cols]| rows.div_ceil(SQUARE) * cols.div_ceil(SQUARE)).sum();
        let arguments = arguments![&from.columns(range.clone())?, &to.columns(range)?, side(0), side(1)];
        program.launch(from.device(), "transpose_bytes", Grid::new(squares, THREADS), arguments)?;
    }
    Ok(())
}
