//! A transfer's writes on the CPU.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Move;
use crate::Result;

pub(super) fn run(Move { source, target }: &Move) -> Result<()> {
    let Some(target) = target else { return Ok(()) };
    let bytes: Vec<u8> = match source {
        Some(run) => cast_slice(&run.first.storage.read()?)[run.first.byte_offset()..][..run.bytes].to_vec(),
        None => (0..target.bytes.div_ceil(4) as u32).flat_map(|index| noise(index).to_le_bytes()).collect(),
    };
    let words = &mut *target.first.storage.write()?;
    for piece in cast_slice_mut::<_, u8>(words)[target.first.byte_offset()..][..target.bytes].chunks_mut(bytes.len()) {
        piece.copy_from_slice(&bytes[..piece.len()]);
    }
    Ok(())
}

/// The same as `noise` in `transfer.cu`.
fn noise(index: u32) -> u32 {
    let mixed = index.wrapping_mul(0x9e37_79b9);
    (mixed ^ (mixed >> 15)).wrapping_mul(0x85eb_ca6b) & 0x80ff_80ff | 0x3c00_3c00
}
