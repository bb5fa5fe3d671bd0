//! Launches `packing.cu`.

use super::{BLOCK, MatrixShard, Packing, Sharing};
use crate::device::gpu::{Argument, Grid, Program, Source, arguments, source};
use crate::quantize::gpu::{FP8_HEADER, fp8_defines};
use crate::{Result, Tensor};

const SOURCE: Source = source!("packing.cu", FP8_HEADER);

/// Launches a `kernel` of `packing.cu`, compiled for the dtype of `values`.
fn launch(
    packing: Packing,
    values: &Tensor,
    kernel: &'static str,
    threads: usize,
    arguments: &[Argument],
) -> Result<()> {
    let device = values.device();
    let own = [
        ("WHOLE", (packing.sharing == Sharing::Whole).into()),
        ("BY_ROWS", (packing.sharing == Sharing::RowBlocks).into()),
        ("BYTES", values.dtype().size()),
    ];
    let program = Program::new(&SOURCE, &[&own[..], &fp8_defines(packing.element(device))].concat());
    program.launch(device, kernel, Grid::covering(threads), arguments)
}

pub(super) fn measure(packing: Packing, own: MatrixShard, scales: &Tensor) -> Result<()> {
    let range = own.range();
    // The scales of every block of 32 rows that the shard overlaps.
    let cols = packing.shape[1];
    let edges = [range.start / (BLOCK * cols), range.end.div_ceil(BLOCK * cols)];
    let [from, to] = edges.map(|edge| packing.scale_index(edge * BLOCK * cols).min(packing.scales()));
    let arguments = arguments![own.values, range.start, range.end, cols, scales, from, to];
    launch(packing, own.values, "measure_blocks", to - from, arguments)
}

pub(super) fn encode(packing: Packing, own: MatrixShard, scales: &Tensor, elements: &Tensor) -> Result<()> {
    let arguments = arguments![own.values, own.first, elements.len(), packing.shape[1], scales, elements];
    launch(packing, own.values, "encode_weights", elements.len() / 8, arguments)
}

pub(super) fn decode(packing: Packing, elements: &Tensor, scales: &Tensor, values: &Tensor) -> Result<()> {
    let arguments = arguments![elements, elements.len(), packing.shape[1], scales, values];
    launch(packing, values, "decode_weights", elements.len() / 8, arguments)
}
