//! Launches `reduce.cu`. Long sums go through partial sums, whose number depends on the shape alone.

use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("reduce.cu");
/// The numbers of columns and rows of threads in a block of `column_sums`.
const COLUMNS: usize = 32;
const ROW_LANES: usize = 16;
/// The most rows that one block adds up.
const ROWS_PER_PART: usize = 512;
const MOST_SQUARE_PARTS: usize = 2048;

fn program(dtype: DType) -> Program {
    Program::new(&SOURCE, &[("BYTES", dtype.size()), ("COLUMNS", COLUMNS), ("ROW_LANES", ROW_LANES)])
}

pub(super) fn add_column_sums(x: &Tensor, sums: &Tensor) -> Result<()> {
    let [rows, cols] = x.shape();
    let parts = x.height().div_ceil(ROWS_PER_PART);
    let launch = |out: &Tensor, add: bool| {
        let grid = Grid::new(parts * cols.div_ceil(COLUMNS), COLUMNS * ROW_LANES);
        let arguments = arguments![x, rows, cols, ROWS_PER_PART, out, usize::from(add)];
        program(x.dtype()).launch(x.device(), "column_sums", grid, arguments)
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
    grid.blocks = grid.blocks.min(MOST_SQUARE_PARTS);
    let partial = Tensor::empty(x.device(), DType::F32, grid.blocks, 1)?;
    program(DType::F32).launch(x.device(), "sum_of_squares", grid, arguments![x, x.len(), &partial])?;
    add_column_sums(&partial, total)
}
