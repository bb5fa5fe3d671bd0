//! Launches `rope.cu`.

use super::Rope;
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::quantize::{FP8_HEADER, OUTPUT_HEADER, Output};
use crate::{Result, Tensor};

pub(crate) const ROPE_HEADER: Source = source!("rope.cuh");
const SOURCE: Source = source!("rope.cu", ROPE_HEADER, OUTPUT_HEADER, FP8_HEADER);

impl Rope<'_> {
    /// The constants that `rope.cuh` needs.
    pub(crate) fn defines(&self) -> [(&'static str, usize); 3] {
        [("FIRST_ROTATED", self.first), ("PAIRS", self.frequencies.len()), ("INTERLEAVED", self.interleaved.into())]
    }

    /// `PARTNERS_IN_VECTORS` in `rope.cuh`.
    pub(crate) fn has_partners_in_vectors(&self) -> bool {
        (self.first | self.frequencies.len() << usize::from(self.interleaved)).is_multiple_of(8)
    }
}

pub(super) fn rotate(rope: &Rope, sign: f32, source: &Tensor, target: &Output) -> Result<()> {
    let sizes = [("STORED", rope.stored), ("HEADS", source.width() / rope.stored)];
    let defines = [&sizes[..], &rope.defines(), &Output::defines([Some(target), None])?].concat();
    let positions = rope.sequences.positions();
    let own = arguments![source, rope.frequencies, positions, source.height(), sign, rope.scale];
    let arguments = &[&own[..], &Output::arguments(Some(target))].concat();
    Program::new(&SOURCE, &defines).launch(source.device(), "rope", Grid::covering(source.len() / 8), arguments)
}
