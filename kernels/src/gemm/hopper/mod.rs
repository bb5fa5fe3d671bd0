//! Hopper's own GEMM: when it is used, and its epilogues. `hopper_gemm.cuh` describes the kernel.

mod launch;
pub(super) mod softmax;
mod tiling;

use self::launch::{Epilogue, launch};
use super::Pass;
use super::inputs::{Input, Inputs};
use crate::device::gpu::{Arch, Argument, Source, TILE, arguments, source};
use crate::ops::{GROUPS_HEADER, MlpActivation, add_column_sums, cross_entropy};
use crate::quantize::{Element, FP8_HEADER, fp8_defines};
use crate::{DType, Result, Tensor};

macro_rules! gemm_source {
    ($name:literal $(, $header:expr)*) => {
        source!(
            $name,
            source!("hopper_epilogue.cuh"),
            source!("hopper_gemm.cuh"),
            source!("hopper_gemm_wgmma.cuh"),
            source!("hopper_mainloop.cuh"),
            source!("hopper_tile_scheduler.cuh"),
            GROUPS_HEADER,
            FP8_HEADER $(, $header)*
        )
    };
}
const LINEAR: Source = gemm_source!("hopper_epilogue_linear.cu");
const ACCUMULATE: Source = gemm_source!("hopper_epilogue_accumulate.cu");
const SPAN_HEADER: Source = source!("hopper_softmax_span.cuh");
const SOFTMAX: Source = gemm_source!("hopper_epilogue_softmax.cu", SPAN_HEADER, cross_entropy::HEADER);

/// The largest K for which an FP8 GEMM accumulates in the tensor cores alone, with about 14 bits. On random data its
/// error then equals that of rounding the result to bf16.
const FAST_ACCUMULATION_TERMS: usize = 8192;
/// The largest K for which a fused bias beats the library's faster main loop followed by a separate bias kernel.
const FUSED_BIAS_TERMS: usize = 4096;
/// From this many bytes of K on, a tile's main loop hides the loads of an activation's gradient.
const LONG_K_BYTES: usize = 3072;
/// The same for SwiGLU in bf16, with no bias and no weights, which has less to compute.
const SWIGLU_LONG_K_BYTES: usize = 2048;
/// As in `hopper_epilogue_linear.cu`: the columns that make one partial sum of the gradient of a row's weight.
const SUMMED_COLUMNS: usize = 128;

/// Whether the kernel can multiply these inputs.
pub(super) fn takes(inputs: &Inputs) -> bool {
    let is_hopper = !inputs.device().is_cpu() && inputs.device().limits().arch == Arch::Sm90;
    is_hopper && !inputs.is_empty() && inputs.a.encoding.as_ref().is_none_or(|encoding| !encoding.is_by_blocks())
}

/// Whether an FP8 GEMM's sums must be promoted to f32 as they go.
pub(super) fn promotes(inputs: &Inputs) -> bool {
    inputs.is_fp8() && (inputs.pass == Pass::WeightGrad || inputs.k > FAST_ACCUMULATION_TERMS)
}

/// Whether the kernel with an activation or a softmax is faster than the library and a separate op.
pub(super) fn fuses_epilogue(inputs: &Inputs) -> bool {
    takes(inputs) && (inputs.groups.is_some() || !promotes(inputs))
}

/// Whether the kernel with only a bias as its epilogue is faster than the library and a separate op.
pub(super) fn fuses_bias(inputs: &Inputs) -> bool {
    takes(inputs) && inputs.k <= FUSED_BIAS_TERMS
}

/// Where an activation's epilogue writes: `Result` in `hopper_epilogue_linear.cu`.
#[derive(Clone, Copy)]
pub(super) enum Output<'a> {
    Bf16(&'a Tensor),
    Fp8 {
        element: Element,
        /// The FP8 output. Absent if only the amax is wanted.
        bytes: Option<&'a Tensor>,
        /// The amax that the scale is chosen for.
        expected: &'a Tensor,
        scale: Option<&'a Tensor>,
        seen: Option<&'a Tensor>,
    },
}

/// The weights of an activation's rows, and the partial sums of their gradient that the backward epilogue writes.
pub(super) struct RowWeights<'a> {
    values: &'a Tensor,
    /// f32 `[spans, rows]`, where a span is `SUMMED_COLUMNS` of a row. A tile is one span or two.
    partial_sums: Tensor,
}

impl<'a> RowWeights<'a> {
    pub fn new(inputs: &Inputs, values: &'a Tensor) -> Result<Self> {
        let partial_sums = Tensor::empty(inputs.device(), DType::F32, inputs.n.div_ceil(SUMMED_COLUMNS), inputs.m)?;
        Ok(Self { values, partial_sums })
    }

    /// The weights' gradient, once the GEMM has been launched.
    pub fn gradient(self) -> Result<Tensor> {
        let gradient = Tensor::zeros(self.values.device(), DType::F32, self.values.height(), 1)?;
        add_column_sums(&self.partial_sums, &gradient).map(|()| gradient)
    }
}

/// The unwritten sums of the columns of the gradient of `z`, over each `TILE` rows of a dense GEMM.
pub(super) fn bias_partial_sums(z: &Tensor) -> Result<Tensor> {
    Tensor::empty(z.device(), DType::F32, z.height().div_ceil(TILE), z.width())
}

/// Sets `out` to the GEMM's result plus any bias, and then plus any residual.
pub(super) fn store(inputs: &Inputs, bias: Option<&Tensor>, residual: Option<&Tensor>, out: &Tensor) -> Result<()> {
    let defines = &linear_defines(bias.is_some(), residual.is_some(), None, false, false, Output::Bf16(out));
    let arguments = arguments![bias, residual, out];
    launch_linear(inputs, "gemm_store", defines, arguments, 1, tensor_bytes(arguments))
}

/// Sets `z` to the GEMM's result plus any bias, and `output` to `activation(z)` times any `weights` of its rows.
pub(super) fn activate(
    inputs: &Inputs,
    bias: Option<&Tensor>,
    activation: MlpActivation,
    weights: Option<&Tensor>,
    z: &Tensor,
    output: Output,
) -> Result<()> {
    let defines = &linear_defines(bias.is_some(), false, Some(activation), weights.is_some(), false, output);
    let arguments = &[&arguments![bias, weights, z][..], &output.arguments()].concat();
    launch_linear(inputs, "gemm_activation", defines, arguments, activation.parts(), tensor_bytes(arguments))
}

/// Sets `output` to the gradient of `z`, where the GEMM's result is the gradient of `activation(z)`. Any `dbias`
/// gets the [partial sums](bias_partial_sums) of its columns.
pub(super) fn activation_grad(
    inputs: &Inputs,
    activation: MlpActivation,
    weights: Option<&RowWeights>,
    dbias: Option<&Tensor>,
    z: &Tensor,
    output: Output,
) -> Result<()> {
    let mut defines = linear_defines(dbias.is_some(), false, Some(activation), weights.is_some(), true, output);
    let is_plain = activation == MlpActivation::SWIGLU && !inputs.is_fp8() && weights.is_none() && dbias.is_none();
    let k_bytes = inputs.k * inputs.a.values.dtype().size();
    defines.push(("LONG_K", (k_bytes >= if is_plain { SWIGLU_LONG_K_BYTES } else { LONG_K_BYTES }).into()));
    let (weights, partial_sums) = weights.map(|weights| (weights.values, &weights.partial_sums)).unzip();
    let arguments = &[&arguments![z, weights, partial_sums, dbias][..], &output.arguments()].concat();
    launch_linear(inputs, "gemm_activation_grad", &defines, arguments, 1, tensor_bytes(arguments))
}

/// Sets `out` to a weight's gradient, or `adds` that to it. The rows between two experts' parts are not touched.
pub(super) fn weight_grad(inputs: &Inputs, out: &Tensor, adds: bool) -> Result<()> {
    // The kernel can transpose only A, so for an FP8 B that needs it, it computes outᵀ = Bᵀ Aᵀ.
    let transposes_out = inputs.is_fp8() && !inputs.b.transposed;
    let flipped = |input: &Input| Input { transposed: !input.transposed, ..input.clone() };
    let swapped = Inputs { a: flipped(&inputs.b), b: flipped(&inputs.a), m: inputs.n, n: inputs.m, ..*inputs };
    let epilogue = Epilogue {
        source: &ACCUMULATE,
        kernel: "gemm_accumulate",
        defines: &[("TRANSPOSES_OUT", transposes_out.into())],
        arguments: arguments![out, out.height() / inputs.experts()],
        b_parts: 1,
        needs_wide_tiles: false,
        adds,
        bytes: (1 + usize::from(adds)) * out.bytes(),
    };
    launch(if transposes_out { &swapped } else { inputs }, &epilogue)
}

fn launch_linear(
    inputs: &Inputs,
    kernel: &'static str,
    defines: &[(&'static str, usize)],
    arguments: &[Argument],
    b_parts: usize,
    bytes: usize,
) -> Result<()> {
    let epilogue =
        Epilogue { source: &LINEAR, kernel, defines, arguments, b_parts, needs_wide_tiles: false, adds: false, bytes };
    launch(inputs, &epilogue)
}

/// The constants by which `hopper_epilogue_linear.cu` composes its epilogue.
fn linear_defines(
    has_bias: bool,
    has_residual: bool,
    activation: Option<MlpActivation>,
    is_weighted: bool,
    is_backward: bool,
    output: Output,
) -> Vec<(&'static str, usize)> {
    let element = if let Output::Fp8 { element, .. } = output { Some(element) } else { None };
    let defines = [
        ("BIASED", has_bias.into()),
        ("RESIDUAL", has_residual.into()),
        ("ACTIVATION", activation.map_or(0, |activation| activation.function.gpu_code())),
        ("GATED", activation.is_some_and(|activation| activation.gated).into()),
        ("WEIGHTED", is_weighted.into()),
        ("BACKWARD", is_backward.into()),
        ("QUANTIZES", element.is_some().into()),
    ];
    [&defines[..], &fp8_defines(element.unwrap_or(Element::E4M3))].concat()
}

fn tensor_bytes(arguments: &[Argument]) -> usize {
    arguments.iter().map(Argument::tensor_bytes).sum()
}

impl Output<'_> {
    /// The kernel's arguments for `RESULT_PARAMETERS`.
    fn arguments(self) -> [Argument; 4] {
        let none = None::<&Tensor>;
        match self {
            Self::Bf16(out) => *arguments![out, none, none, none],
            Self::Fp8 { bytes, expected, scale, seen, .. } => *arguments![bytes, expected, scale, seen],
        }
    }
}
