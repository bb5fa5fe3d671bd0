//! Launches `cross_entropy.cu`.

use super::CrossEntropy;
use crate::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("cross_entropy.cu");
const VECTOR_BYTES: usize = 16;
/// Shared memory left for the block's reductions.
const RESERVED_BYTES: usize = 1024;

pub(super) fn run(op: &CrossEntropy, logits: &Tensor, targets: &Tensor, total: &Tensor) -> Result<()> {
    let (device, vectors) = (logits.device(), logits.width() * logits.dtype().size() / VECTOR_BYTES);
    let threads = vectors.div_ceil(8).next_power_of_two().clamp(32, 1024);
    let room = (device.limits().shared_bytes - RESERVED_BYTES) / VECTOR_BYTES;
    let kept = if op.gradient_scale.is_some() { vectors.min(room) } else { 0 };
    let defines = [("VOCAB", op.vocab), ("VECTORS", vectors), ("KEPT", kept), ("THREADS", threads)];
    let grid = Grid { blocks: logits.height(), threads, shared_bytes: kept * VECTOR_BYTES };

    let losses = Tensor::empty(device, DType::F32, logits.height(), 1)?;
    let arguments = arguments![logits, targets, &losses, op.gradient_scale.unwrap_or(0.0)];
    Program::new(&SOURCE, &defines).launch(device, "cross_entropy", grid, arguments)?;
    add_column_sums(&losses, total)
}
