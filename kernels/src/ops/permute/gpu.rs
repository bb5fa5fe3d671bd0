//! Launches `sort.cu` and `permute.cu`.

use super::Permutation;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{DType, Result, Tensor};

const SORT: Source = source!("sort.cu");
const PERMUTE: Source = source!("permute.cu");
const VECTOR: usize = 8;

pub(super) fn sort(choices: &Tensor, sorted: &Permutation) -> Result<()> {
    let Permutation { slots, tokens, counts, groups } = sorted;
    let top_k = choices.width();
    let device = choices.device();
    let program = Program::new(&SORT, &[]);
    let len = choices.len();
    let experts = counts.len();
    let chunks = Grid::covering(len);
    let offsets = &groups.offsets;
    if experts == 1 {
        return program.launch(
            device,
            "keep_order",
            Grid::covering(len.max(1)),
            arguments![len, offsets, slots, counts, top_k, tokens],
        );
    }
    let table = &Tensor::zeros(device, DType::I32, experts, chunks.blocks)?;
    program.launch(device, "rank_choices", chunks, arguments![choices, len, experts, slots, table])?;
    let scan = |values: &Tensor, totals: &Tensor| {
        let grid = Grid::new(values.height(), chunks.threads);
        program.launch(device, "scan_rows", grid, arguments![values, values.width(), totals])
    };
    let starts = offsets.rows(0..experts)?;
    let end = offsets.rows(experts..experts + 1)?;
    scan(table, &starts)?;
    scan(&starts.reshape(1, experts)?, &end)?;
    let arguments = arguments![choices, len, experts, table, offsets, slots, counts, top_k, tokens];
    program.launch(device, "place_choices", Grid::covering(len.max(experts)), arguments)
}

fn program(slots: &Tensor) -> Program {
    Program::new(&PERMUTE, &[("TOP_K", slots.width()), ("VECTOR", VECTOR)])
}

pub(super) fn permute(slots: &Tensor, x: &Tensor, rows: &Tensor) -> Result<()> {
    let arguments = arguments![slots, x, rows, x.height(), x.width()];
    program(slots).launch(x.device(), "permute", Grid::covering(x.len() / VECTOR), arguments)
}

pub(super) fn combine(slots: &Tensor, rows: &Tensor, weights: Option<&Tensor>, y: &Tensor) -> Result<()> {
    let arguments = arguments![slots, rows, weights, y, y.height(), y.width()];
    program(slots).launch(y.device(), "combine", Grid::covering(y.len() / VECTOR), arguments)
}

pub(super) fn combine_backward(
    slots: &Tensor,
    rows: &Tensor,
    weights: &Tensor,
    dy: &Tensor,
    [drows, dweights]: [&Tensor; 2],
) -> Result<()> {
    let arguments = arguments![slots, rows, weights, dy, drows, dweights, slots.len(), dy.width()];
    program(slots).launch(
        dy.device(),
        "combine_backward",
        Grid::covering(slots.len() * dy.device().limits().arch.warp()),
        arguments,
    )
}
