//! Launches `sort.cu`, `permute.cu` and `destinations.cu`.

use super::{Destinations, Permutation};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SORT: Source = source!("sort.cu");
const PERMUTE: Source = source!("permute.cu");
const DESTINATIONS: Source = source!("destinations.cu");
/// The threads of a block of `count_choices`.
const COUNTING_THREADS: usize = 1024;

/// `offsets` has a place for each value of the `keys`, and one more.
pub(super) fn sort(keys: &Tensor, offsets: &Tensor, sorted: &Permutation) -> Result<()> {
    let Permutation { slots, tokens, groups } = sorted;
    let device = keys.device();
    let program = Program::new(&SORT, &[]);
    let len = keys.len();
    let values = offsets.len() - 1;
    let chunks = Grid::covering(len);
    let table = &Tensor::zeros(device, DType::I32, values, chunks.blocks)?;
    program.launch(device, "rank_choices", chunks, arguments![keys, len, values, slots, table])?;
    let scan = |counts: &Tensor, totals: &Tensor| {
        let grid = Grid::new(counts.height(), chunks.threads);
        program.launch(device, "scan_rows", grid, arguments![counts, counts.width(), totals])
    };
    let starts = offsets.rows(0..values)?;
    scan(table, &starts)?;
    scan(&starts.reshape(1, values)?, &offsets.rows(values..values + 1)?)?;
    let arguments = arguments![keys, len, values, groups.experts(), table, offsets, slots, keys.width(), tokens];
    program.launch(device, "place_choices", chunks, arguments)
}

/// The program that moves the rows of `tokens`, and a grid with a thread for each of their vectors.
fn moving(slots: &Tensor, tokens: &Tensor, rows: &Tensor) -> (Program, Grid) {
    let bytes = tokens.dtype().size();
    let is_aligned = |tensor: &Tensor| (tensor.byte_offset() | (tensor.width() * bytes)).is_multiple_of(16);
    let vector = if is_aligned(tokens) && is_aligned(rows) { 16 / bytes } else { 1 };
    let program = Program::new(&PERMUTE, &[("TOP_K", slots.width()), ("BYTES", bytes), ("VECTOR", vector)]);
    (program, Grid::covering(tokens.len() / vector))
}

pub(super) fn permute(slots: &Tensor, x: &Tensor, rows: &Tensor) -> Result<()> {
    let (program, grid) = moving(slots, x, rows);
    program.launch(x.device(), "permute", grid, arguments![slots, x, rows, x.height(), x.width()])
}

pub(super) fn unpermute(slots: &Tensor, rows: &Tensor, addend: Option<&Tensor>, y: &Tensor) -> Result<()> {
    let (program, grid) = moving(slots, y, rows);
    program.launch(y.device(), "unpermute", grid, arguments![slots, rows, addend, y, y.height(), y.width()])
}

fn destinations_program(choices: &Tensor) -> Program {
    Program::new(&DESTINATIONS, &[("TOP_K", choices.width()), ("COUNTING_THREADS", COUNTING_THREADS)])
}

pub(super) fn find_keys(Destinations { table, count }: &Destinations, choices: &Tensor, keys: &Tensor) -> Result<()> {
    let arguments = arguments![choices, choices.len(), table, table.len(), *count, keys];
    destinations_program(keys).launch(keys.device(), "find_keys", Grid::covering(keys.len()), arguments)
}

pub(super) fn make_up_keys(destinations: usize, rows: usize, keys: &Tensor) -> Result<()> {
    let arguments = arguments![keys.len(), rows, destinations, keys];
    destinations_program(keys).launch(keys.device(), "make_up_keys", Grid::covering(keys.len()), arguments)
}

pub(super) fn count(
    Destinations { table, count }: &Destinations,
    choices: &Tensor,
    tokens: &Tensor,
    totals: Option<&Tensor>,
) -> Result<()> {
    let arguments = arguments![choices, choices.height(), table, table.len(), tokens, totals];
    let grid = Grid::new(*count, COUNTING_THREADS);
    destinations_program(choices).launch(choices.device(), "count_choices", grid, arguments)
}
