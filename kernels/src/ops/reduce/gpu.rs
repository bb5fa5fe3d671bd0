//! Launches `reduce.cu`. Long sums go through partial sums, whose number depends on the shape alone.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("reduce.cu");
/// The most rows that one thread of `column_sums` adds up.
const ROWS_PER_THREAD: usize = 32;

/// The program for summing x. With it come the numbers of a block's threads across and down, and of each one's columns.
fn program(x: &Tensor) -> (Program, [usize; 3]) {
    let tiling = match x.dtype() {
        DType::Bf16 if x.is_vectorized() => [16, 16, 8],
        // Other kernels' partial sums are f32. Tall blocks add those up in one launch.
        DType::F32 if x.is_vectorized() => [8, 64, 4],
        _ => [16, 32, 1],
    };
    let [across, down, vector] = tiling;
    let defines = [("BYTES", x.dtype().size()), ("COLUMN_LANES", across), ("VECTOR", vector), ("ROW_LANES", down)];
    (Program::new(&SOURCE, &defines), tiling)
}

pub(super) fn add_column_sums(x: &Tensor, sums: [Option<&Tensor>; 2]) -> Result<()> {
    let [rows, cols] = x.shape();
    let (program, [across, down, vector]) = program(x);
    let rows_per_part = down * ROWS_PER_THREAD;
    let parts = rows.div_ceil(rows_per_part);
    let launch = |[first, second]: [Option<&Tensor>; 2], add: bool| {
        let grid = Grid::new(parts * cols.div_ceil(across * vector), across * down);
        let arguments =
            arguments![x, rows, cols, rows_per_part, first, second, second.map_or(0, Tensor::len), usize::from(add)];
        program.launch(x.device(), "column_sums", grid, arguments)
    };
    if parts <= 1 {
        return launch(sums, true);
    }
    let partial = Tensor::empty(x.device(), DType::F32, parts, cols)?;
    launch([Some(&partial), None], false)?;
    add_column_sums(&partial, sums)
}
