//! Launches `cross_entropy.cu`.

use super::{CrossEntropy, Part};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

pub(crate) const HEADER: Source = source!("cross_entropy.cuh");
const SOURCE: Source = source!("cross_entropy.cu", HEADER);
const VECTOR_BYTES: usize = 16;
/// The bytes of shared memory that are left for the block's reductions.
const RESERVED_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Gradient {
    None,
    InPlace,
    Deferred,
}

/// The program and its grid. `parts` is the number of the vocabulary's shards, or 0 if it is whole.
fn plan(op: &CrossEntropy, logits: &Tensor, gradient: Gradient, parts: usize) -> (Program, Grid) {
    let vectors = logits.width() * logits.dtype().size() / VECTOR_BYTES;
    // With the log-sum-exps given and no gradient to write, a block reads only its row's target.
    let vectors_read = if parts > 0 && gradient != Gradient::InPlace { 1 } else { vectors };
    let threads = vectors_read.div_ceil(8).next_power_of_two().clamp(logits.device().limits().arch.warp(), 1024);
    let room = (logits.device().limits().shared_bytes - RESERVED_BYTES) / VECTOR_BYTES;
    let kept = if gradient == Gradient::InPlace && parts == 0 { vectors.min(room) } else { 0 };
    let defines = [
        ("VOCAB", op.vocab),
        ("TERMS", op.terms()),
        ("VECTORS", vectors),
        ("KEPT", kept),
        ("THREADS", threads),
        ("GRADIENT", (gradient == Gradient::InPlace).into()),
        ("DEFERRED", (gradient == Gradient::Deferred).into()),
        ("PARTS", parts),
    ];
    (Program::new(&SOURCE, &defines), Grid { blocks: logits.height(), threads, shared_bytes: kept * VECTOR_BYTES })
}

pub(super) fn lse(op: &CrossEntropy, logits: &Tensor, factor: f32, lse: &Tensor) -> Result<()> {
    let (program, grid) = plan(op, logits, Gradient::None, 0);
    program.launch(logits.device(), "row_lse", grid, arguments![logits, factor, lse])
}

pub(super) fn run(
    op: &CrossEntropy,
    logits: &Tensor,
    part: Option<Part>,
    targets: &Tensor,
    total: &Tensor,
    deferred: Option<[&Tensor; 2]>,
) -> Result<()> {
    let first = part.map_or(0, |part| part.first);
    let lse = part.map(|part| part.lse);
    let gradient =
        deferred.map_or(op.gradient_scale.map_or(Gradient::None, |_| Gradient::InPlace), |_| Gradient::Deferred);
    let (program, grid) = plan(op, logits, gradient, lse.map_or(0, Tensor::height));
    let losses = Tensor::empty(logits.device(), DType::F32, logits.height(), op.terms())?;
    let scale = op.gradient_scale.unwrap_or(0.0);
    let (softmax, at_targets) = deferred.map(<(_, _)>::from).unzip();
    let arguments = arguments![logits, targets, &losses, scale, op.weight, op.z_loss, first, lse, softmax, at_targets];
    program.launch(logits.device(), "cross_entropy", grid, arguments)?;
    add_column_sums(&losses, total)
}
