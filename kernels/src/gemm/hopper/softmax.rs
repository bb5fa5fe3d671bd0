//! The LM head's GEMM with the softmax epilogue, and the kernels that finish each row.

use super::launch::{Epilogue, launch};
use super::tiling::WIDEST_BLOCK_N;
use super::{SOFTMAX, SPAN_HEADER};
use crate::device::gpu::{Argument, Grid, Program, Source, arguments, records, source};
use crate::device::meta::Cost;
use crate::gemm::inputs::Inputs;
use crate::ops::{CrossEntropy, add_column_sums, cross_entropy};
use crate::quantize::{Element, FP8_HEADER, Fp8Matrix, fp8_defines};
use crate::{DType, Result, Tensor};

const ROWS: Source = source!("hopper_softmax_rows.cu", SPAN_HEADER, cross_entropy::HEADER, FP8_HEADER);
/// The size of a `Span` in `hopper_softmax_span.cuh`.
const SPAN_BYTES: usize = 8;
/// The format of exponentials in FP8, which is that of gradients.
pub(in crate::gemm) const FP8_EXPONENTIALS: Element = Element::E5M2;

/// What the GEMM leaves of each row's softmax: a partial sum of exponentials (a span) for each tile.
pub(in crate::gemm) struct Spans<'a> {
    spans: Tensor,
    rows: usize,
    /// The columns hold `vocab` classes, from `first_class` on if the vocabulary is sharded.
    vocab: usize,
    first_class: Option<usize>,
    /// The target ids and their logits, if the GEMM stored exponentials.
    targets: Option<&'a Tensor>,
    target_logits: Option<Tensor>,
}

impl<'a> Spans<'a> {
    /// Runs the GEMM. `out` gets the logits, or with `targets` their exponentials, in bf16 or as FP8 bytes.
    pub fn compute(
        inputs: &Inputs,
        vocab: usize,
        first_class: Option<usize>,
        targets: Option<&'a Tensor>,
        out: &Tensor,
    ) -> Result<Self> {
        let rows = inputs.m;
        let spans = records(inputs.device(), inputs.n.div_ceil(WIDEST_BLOCK_N), rows * SPAN_BYTES)?;
        let target_logits = targets.map(|_| Tensor::empty(inputs.device(), DType::F32, rows, 1)).transpose()?;
        let stores = targets.map_or(0, |_| 1 + usize::from(out.dtype() == DType::U8));
        let epilogue = Epilogue {
            source: &SOFTMAX,
            kernel: "gemm_softmax",
            defines: &[&[("STORES", stores)][..], &fp8_defines(FP8_EXPONENTIALS)].concat(),
            arguments: arguments![vocab, first_class.unwrap_or(0), targets, out, &spans, target_logits.as_ref()],
            b_parts: 1,
            needs_wide_tiles: true,
            adds: false,
            bytes: out.bytes(),
        };
        launch(inputs, &epilogue)?;
        Ok(Self { spans, rows, vocab, first_class, targets, target_logits })
    }

    /// Each row's log-sum-exp, as f32 `[1, rows]`. The GEMM must have stored logits, or exponentials in FP8.
    pub fn lse(&self) -> Result<Tensor> {
        let lse = Tensor::empty(self.spans.device(), DType::F32, 1, self.rows)?;
        let first = self.first_class.unwrap_or(0);
        let arguments = arguments![self.vocab, first, self.targets, self.target_logits.as_ref(), &lse];
        self.finish_rows("lse_of_spans", 0, arguments).map(|()| lse)
    }

    /// Adds the `loss` to `total`, and returns a factor for each row. The logits' gradient is then each row of the bf16
    /// `exponentials` times its factor.
    pub fn bf16_gradient(&self, exponentials: &Tensor, loss: CrossEntropy, total: &Tensor) -> Result<Tensor> {
        let [losses, factors] = self.losses_and_factors(loss)?;
        let arguments = [
            &arguments![exponentials, exponentials.width(), self.vocab, self.targets, self.target_logits.as_ref()][..],
            arguments![loss.gradient_scale.unwrap_or(0.0), loss.weight, loss.z_loss, &losses, &factors],
        ];
        self.finish_rows("loss_of_spans", 0, &arguments.concat())?;
        add_column_sums(&losses, total).map(|()| factors)
    }

    /// As [`Self::bf16_gradient`], from every shard's [`Self::lse`]. The gradient's entries at the targets go to
    /// `at_targets`, and the others, which do not exceed `bound`, stay in FP8.
    pub fn fp8_gradient(
        &self,
        exponentials: &Fp8Matrix,
        all_lse: &Tensor,
        loss: CrossEntropy,
        total: &Tensor,
        [at_targets, bound]: [&Tensor; 2],
    ) -> Result<Tensor> {
        let [losses, factors] = self.losses_and_factors(loss)?;
        let bytes = &exponentials.values;
        let scale = exponentials.encoding.as_ref().map(|encoding| &encoding.scales);
        let classes = if self.first_class.is_some() { i32::MAX as usize } else { self.vocab };
        let arguments = [
            &arguments![bytes, bytes.width(), self.vocab, self.first_class.unwrap_or(0), classes][..],
            arguments![self.targets, self.target_logits.as_ref(), all_lse, all_lse.height()],
            arguments![loss.gradient_scale.unwrap_or(0.0), loss.weight, loss.z_loss],
            arguments![bound, scale, &losses, &factors, at_targets],
        ];
        self.finish_rows("gradient_of_spans", 2 * bytes.bytes(), &arguments.concat())?;
        add_column_sums(&losses, total).map(|()| factors)
    }

    fn losses_and_factors(&self, loss: CrossEntropy) -> Result<[Tensor; 2]> {
        let for_rows = |width| Tensor::empty(self.spans.device(), DType::F32, self.rows, width);
        Ok([for_rows(loss.terms())?, for_rows(1)?])
    }

    /// Launches a kernel of `hopper_softmax_rows.cu`, which moves `bytes` beside the spans.
    fn finish_rows(&self, kernel: &'static str, bytes: usize, arguments: &[Argument]) -> Result<()> {
        let device = self.spans.device();
        let program =
            Program::new(&ROWS, &[&[("BLOCK_N", WIDEST_BLOCK_N)][..], &fp8_defines(FP8_EXPONENTIALS)].concat());
        let _cost = device.costs(|| Cost::Bytes(self.spans.bytes() + bytes));
        let spans = arguments![&self.spans, self.rows, self.spans.height()];
        program.launch(device, kernel, Grid::new(self.rows, 256), &[spans, arguments].concat())
    }
}
