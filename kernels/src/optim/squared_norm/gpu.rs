//! Launches `squared_norm.cu`.

use crate::device::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor, ops};

const SOURCE: Source = source!("squared_norm.cu");
/// The number of tensors that one launch reads.
const TENSORS: usize = 16;
/// The number of loads that each thread has in flight.
const LOADS: usize = 16;
/// The most blocks of a launch. They all run at once on an H100, and their number does not depend on the card.
const MAX_BLOCKS: usize = 512;

pub(super) fn add_squares(tensors: &[Tensor], total: &Tensor) -> Result<()> {
    let Some(longest) = tensors.iter().map(Tensor::len).max() else { return Ok(()) };
    let mut grid = Grid::covering(longest.div_ceil(LOADS));
    grid.blocks = grid.blocks.clamp(1, MAX_BLOCKS);
    let partial = Tensor::empty(total.device(), DType::F32, tensors.len().div_ceil(TENSORS) * grid.blocks, 1)?;
    let program = Program::new(&SOURCE, &[("TENSORS", TENSORS), ("LOADS", LOADS)]);
    for (index, batch) in tensors.chunks(TENSORS).enumerate() {
        let of_each = |field: fn(&Tensor) -> u64| {
            Argument::of_struct::<u64, TENSORS>(std::array::from_fn(|i| batch.get(i).map_or(0, field)))
        };
        let sums = partial.rows(index * grid.blocks..(index + 1) * grid.blocks)?;
        let arguments = arguments![of_each(Tensor::address), of_each(|x| x.len() as u64), &sums];
        program.launch(total.device(), "sum_of_squares", grid, arguments)?;
    }
    ops::add_column_sums(&partial, total)
}
