//! Launches `reduce.cu`. Long sums go through partial sums, whose number depends on the shape alone.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("reduce.cu");
/// The rows that a block of `column_sums` reads at a time.
const ROW_LANES: usize = 16;
/// The most rows that one block adds up.
const ROWS_PER_PART: usize = 512;
const MAX_SQUARE_PARTS: usize = 2048;

/// The program for summing x, and the threads across a block with the columns that each takes.
fn program(x: &Tensor) -> (Program, [usize; 2]) {
    let [lanes, vector] = if x.dtype() == DType::Bf16 && x.is_vectorized() { [16, 8] } else { [32, 1] };
    let defines = [("BYTES", x.dtype().size()), ("COLUMN_LANES", lanes), ("VECTOR", vector), ("ROW_LANES", ROW_LANES)];
    (Program::new(&SOURCE, &defines), [lanes, vector])
}

pub(super) fn add_column_sums(x: &Tensor, sums: &Tensor) -> Result<()> {
    let [rows, cols] = x.shape();
    let parts = x.height().div_ceil(ROWS_PER_PART);
    let (program, [lanes, vector]) = program(x);
    let launch = |out: &Tensor, add: bool| {
        let grid = Grid::new(parts * cols.div_ceil(lanes * vector), lanes * ROW_LANES);
        let arguments = arguments![x, rows, cols, ROWS_PER_PART, out, usize::from(add)];
        program.launch(x.device(), "column_sums", grid, arguments)
    };
    if parts <= 1 {
        return launch(sums, true);
    }
    let partial = Tensor::empty(x.device(), DType::F32, parts, cols)?;
    launch(&partial, false)?;
    add_column_sums(&partial, sums)
}

pub(super) fn add_sum_of_squares(x: &Tensor, total: &Tensor) -> Result<()> {
    let mut grid = Grid::covering(x.len().div_ceil(16));
    grid.blocks = grid.blocks.min(MAX_SQUARE_PARTS);
    let partial = Tensor::empty(x.device(), DType::F32, grid.blocks, 1)?;
    let (program, _) = program(x);
    program.launch(x.device(), "sum_of_squares", grid, arguments![x, x.len(), &partial])?;
    add_column_sums(&partial, total)
}
