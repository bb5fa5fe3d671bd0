//! Launches `fp8_shard.cu`.

use super::Fp8Shard;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::quantize::Element;
use crate::quantize::gpu::{FP8_HEADER, fp8_defines};
use crate::{DType, Device, Result, Tensor};

pub(crate) const FP8_SHARD_HEADER: Source = source!("fp8_shard.cuh");
const SOURCE: Source = source!("fp8_shard.cu", FP8_HEADER, FP8_SHARD_HEADER);
/// The most matrices that one launch serves.
const MATRICES: usize = 8;
/// The number of strips that a thread of `measure_strips` reads.
const STRIPS_PER_THREAD: usize = 8;

/// The program for unquantized weights of this `dtype`.
fn program(device: &Device, dtype: DType) -> Program {
    let own = [("BYTES", dtype.size()), ("MATRICES", MATRICES), ("SCALE_PITCH", Fp8Shard::SCALE_PITCH)];
    Program::new(&SOURCE, &[&own[..], &fp8_defines(Element::E4M3.on(device))].concat())
}

pub(super) fn write(shard: &Fp8Shard, values: &Tensor) -> Result<()> {
    let device = values.device();
    let arguments = [&arguments![values, values.len()][..], &shard.arguments()].concat();
    program(device, values.dtype()).launch(device, "write_strips", Grid::covering(values.len() / 4), &arguments)
}

pub(super) fn measure(shard: &Fp8Shard, edges: &[usize], scales: &Tensor) -> Result<()> {
    let device = scales.device();
    for_each_launch(edges, scales, |edges, scales| {
        let longest = edges.windows(2).map(|strips| strips[1] - strips[0]).max().unwrap_or(0);
        let parts = Grid::covering(longest.div_ceil(STRIPS_PER_THREAD));
        let grid = Grid::new(scales.len() / Fp8Shard::SCALE_PITCH * parts.blocks, parts.threads);
        let arguments = arguments![&shard.needed, edges, parts.blocks, scales];
        program(device, DType::F32).launch(device, "measure_strips", grid, arguments)
    })
}

pub(super) fn rescale(shard: &Fp8Shard, values: &Tensor, edges: &[usize], scales: &Tensor) -> Result<()> {
    let device = values.device();
    for_each_launch(edges, scales, |edges, scales| {
        let grid = Grid::covering(edges[MATRICES] - edges[0]);
        let arguments = arguments![values, edges, scales, &shard.elements, &shard.used];
        program(device, values.dtype()).launch(device, "rescale_strips", grid, arguments)
    })
}

/// Calls `launch` with the edges and the scales of up to [`MATRICES`] matrices at a time. Unused places are empty.
fn for_each_launch(
    edges: &[usize],
    scales: &Tensor,
    launch: impl Fn([usize; MATRICES + 1], &Tensor) -> Result<()>,
) -> Result<()> {
    let count = edges.len() - 1;
    (0..count).step_by(MATRICES).try_for_each(|first| {
        let end = count.min(first + MATRICES);
        let scales = scales.columns(first * Fp8Shard::SCALE_PITCH..end * Fp8Shard::SCALE_PITCH)?;
        launch(std::array::from_fn(|i| edges[end.min(first + i)]), &scales)
    })
}
