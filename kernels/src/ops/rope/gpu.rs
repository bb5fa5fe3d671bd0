//! Launches `rope.cu`.

use super::Rope;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::{Result, Tensor};

const SOURCE: Source = source!("rope.cu");

pub(super) fn rotate(rope: &Rope, sign: f32, source: &Tensor, target: &Tensor) -> Result<()> {
    let warp = source.device().limits().arch.warp();
    let threads = (source.width() / 8).next_multiple_of(warp).clamp(warp, 256);
    let defines = [
        ("STORED", rope.stored),
        ("FIRST_ROTATED", rope.first),
        ("PAIRS", rope.frequencies.len()),
        ("INTERLEAVED", rope.interleaved.into()),
        ("THREADS", threads),
    ];
    let positions = rope.sequences.positions();
    let arguments = arguments![source, rope.frequencies, positions, target, source.width(), sign, rope.scale];
    Program::new(&SOURCE, &defines).launch(source.device(), "rope", Grid::new(source.height(), threads), arguments)
}
