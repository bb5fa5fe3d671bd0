//! Launches `kl_divergence.cu`.

use super::{KlDivergence, KlInputs};
use crate::device::gpu::{Grid, Program, Source, arguments, source};
use crate::ops::add_column_sums;
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("kl_divergence.cu");

pub(super) fn run(op: &KlDivergence, inputs: &KlInputs, total: &Tensor) -> Result<()> {
    let &KlInputs { logits, teacher_logits, lse, targets, classes: [first, vocab], softmax, at_targets } = inputs;
    let losses = Tensor::empty(logits.device(), DType::F32, logits.height(), 1)?;
    let arguments = [
        &arguments![logits, teacher_logits, lse[0], lse[1], lse[0].height(), targets, softmax, at_targets][..],
        arguments![first, vocab, op.shared, logits.width(), op.temperature, op.gradient_scale, &losses],
    ];
    let grid = Grid::new(logits.height(), 256);
    Program::new(&SOURCE, &[]).launch(logits.device(), "kl_divergence", grid, &arguments.concat())?;
    add_column_sums(&losses, total)
}
