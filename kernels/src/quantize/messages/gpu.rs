//! Launches `messages.cu`.

use super::Format;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::quantize::{FP8_HEADER, fp8_defines};
use crate::{Result, Tensor};

const SOURCE: Source = source!("messages.cu", FP8_HEADER);

fn program(format: Format) -> Program {
    Program::new(&SOURCE, &[&[("BLOCKS", format.by_blocks.into())][..], &fp8_defines(format.element)].concat())
}

pub(super) fn encode(
    format: Format,
    x: &Tensor,
    expected: Option<&Tensor>,
    seen: Option<&Tensor>,
    bytes: &Tensor,
) -> Result<()> {
    let grid = Grid::covering(x.height() * x.device().limits().arch.warp());
    let arguments = arguments![x, expected, seen, bytes, x.height(), x.width(), bytes.width()];
    program(format).launch(x.device(), "encode_rows", grid, arguments)
}

pub(super) fn decode(format: Format, bytes: &Tensor, x: &Tensor) -> Result<()> {
    let arguments = arguments![bytes, x, x.height(), x.width()];
    program(format).launch(x.device(), "decode_rows", Grid::covering(x.len() / 8), arguments)
}
