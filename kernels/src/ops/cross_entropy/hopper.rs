//! Launches `hopper_head.cu`.

use super::Head;
use crate::device::gpu::{Grid, Source, arguments, records, source};
use crate::device::meta::Cost;
use crate::ops::add_column_sums;
use crate::ops::linear::{FUSED, Fused, JOB_COLS};
use crate::{DType, Result, Tensor};

const SOURCE: Source = source!("hopper_head.cu", FUSED);
/// The size of a `Span`.
const SPAN_BYTES: usize = 8;

/// Adds the loss to `total`. The logits' gradient is then `powers`, each row times the factor that this returns for it.
pub(super) fn run(
    head: &Head,
    vocab: usize,
    scale: f32,
    targets: &Tensor,
    total: &Tensor,
    powers: &Tensor,
) -> Result<Tensor> {
    let (&Head { x, weight, .. }, device, [rows, cols]) = (head, powers.device(), powers.shape());
    let for_rows = || Tensor::empty(device, DType::F32, rows, 1);
    let (target_logits, losses, factors) = (for_rows()?, for_rows()?, for_rows()?);
    let spans = records(device, rows, cols.div_ceil(JOB_COLS) * SPAN_BYTES)?;
    let (kernel, moved) = ("head_powers", powers.bytes());
    let product = Fused { source: &SOURCE, kernel, a: x, b: weight, transpose_b: true, parts: 1, moved };
    product.launch(arguments![vocab, targets, powers, &spans, &target_logits])?;

    let _cost = device.costs(|| Cost::Bytes(spans.bytes()));
    let arguments = arguments![powers, cols, vocab, &spans, targets, &target_logits, scale, &losses, &factors];
    product.program().launch(device, "head_losses", Grid::new(rows, 256), arguments)?;
    add_column_sums(&losses, total).map(|()| factors)
}
