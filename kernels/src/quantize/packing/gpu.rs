//! Launches `packing.cu`.

use super::{BLOCK, Packing, Sharing, Stretch};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::quantize::gpu::{FP8_HEADER, fp8_defines};
use crate::{Device, Result, Tensor};

const SOURCE: Source = source!("packing.cu", FP8_HEADER);

fn program(packing: Packing, device: &Device) -> Program {
    let sharing = [("WHOLE", Sharing::Whole), ("BY_ROWS", Sharing::RowBlocks)];
    let sharing = sharing.map(|(name, sharing)| (name, usize::from(sharing == packing.sharing)));
    Program::new(&SOURCE, &[&sharing[..], &fp8_defines(packing.element(device))].concat())
}

pub(super) fn measure(packing: Packing, own: Stretch, scales: &Tensor) -> Result<()> {
    let (cols, range) = (packing.shape[1], own.range());
    // The scales of every band of 32 rows that the stretch touches.
    let edges = [range.start / (BLOCK * cols), range.end.div_ceil(BLOCK * cols)];
    let [from, to] = edges.map(|band| packing.scale_index(band * BLOCK * cols).min(packing.scales()));
    let arguments = arguments![own.values, range.start, range.end, cols, scales, from, to];
    program(packing, scales.device()).launch(scales.device(), "measure_blocks", Grid::covering(to - from), arguments)
}

pub(super) fn encode(packing: Packing, own: Stretch, scales: &Tensor, elements: &Tensor) -> Result<()> {
    let arguments = arguments![own.values, own.first, elements.len(), packing.shape[1], scales, elements];
    program(packing, scales.device()).launch(
        scales.device(),
        "encode_weights",
        Grid::covering(elements.len() / 8),
        arguments,
    )
}

pub(super) fn decode(packing: Packing, elements: &Tensor, scales: &Tensor, values: &Tensor) -> Result<()> {
    let arguments = arguments![elements, elements.len(), packing.shape[1], scales, values];
    program(packing, scales.device()).launch(
        scales.device(),
        "decode_weights",
        Grid::covering(elements.len() / 8),
        arguments,
    )
}
