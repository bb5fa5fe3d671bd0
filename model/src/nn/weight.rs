//! A linear layer's weight and its three GEMMs: the forward, the input gradient and the weight gradient.
//!
//! Under FP8 some of the weight's rows may stay unquantized. Each of the three is then one GEMM for each kind of row.

use primus_rt_kernels::gemm::Gemm;
use primus_rt_kernels::ops::{self, Groups};
use primus_rt_kernels::quantize::{Element, QuantizedTensor, Quantizer, Scaling, Source};
use primus_rt_kernels::{DType, Tensor};

use super::operands::Operands;
use super::overlay::Overlay;
use crate::autograd::{Ctx, Tape};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::parallel::SequenceParallel;
use crate::params::{AmaxId, Declare, Dim, ParamId, Parts};
use crate::zero::WeightUse;

/// The number of rows that share an MXFP8 scale. Such a block must not span two experts.
const MX_BLOCK: usize = 32;

/// A weight matrix: its FP8 rows, followed by its rows in the run's own precision. At least one of the two is present.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    quantized: Option<Quantized>,
    plain: Option<ParamId>,
    /// If the matrix stacks the weights of this rank's experts: the width of one expert's output.
    expert_outputs: Option<usize>,
    /// Hopper's FP8 weight gradient needs a transposed copy of one operand: the input, or else the output's gradient.
    transposes_input: bool,
    /// What changes the two matrices, if they are only the frozen part of the weight.
    overlay: Option<Overlay>,
}

/// A matrix whose GEMMs run in FP8.
#[derive(Clone, Copy)]
struct Quantized {
    matrix: ParamId,
    recipe: Fp8Recipe,
    /// The amax history of the input, under delayed scaling.
    input: Option<AmaxId>,
    /// The amax history of the output's gradient, under delayed scaling.
    gradient: Option<AmaxId>,
}

impl Weight {
    /// Declares the matrix of `outputs`, of which the last `gates` are never quantized.
    pub fn new(declare: &mut Declare, outputs: Parts, gates: usize, input: Dim) -> Self {
        let (first, rest) = outputs.split_at(if declare.fp8.is_some() { outputs.len() - gates } else { 0 });
        let overlay = Overlay::new(declare, outputs, input);
        let edge = first.iter().map(|(_, rows)| rows.stored()).sum();
        let quantized = declare.fp8.zip(first.first()).map(|(recipe, &(name, _))| {
            let matrix = match overlay {
                Some(Overlay { frozen, .. }) => frozen.rows(0..edge),
                None => declare.quantized_matrix(first, input),
            };
            Quantized::new(declare, name, matrix, recipe)
        });
        let plain = (!rest.is_empty()).then(|| match overlay {
            Some(Overlay { frozen, .. }) => frozen.rows(edge..frozen.shape()[0]),
            None => declare.matrix(rest, input),
        });
        Self { overlay, ..Self::of_parts(quantized, plain) }
    }

    /// Wraps a `matrix` that is declared already and is all-gathered unquantized, as the LM head's is.
    ///
    /// Its output's gradient has no amax history: quantize it with [`Self::quantize_bounded_gradient`]. With an
    /// adapter it stays out of FP8.
    pub fn from_matrix(declare: &mut Declare, name: &str, matrix: ParamId, [rows, columns]: [Dim; 2]) -> Self {
        if let Some(adapter) = declare.adapter(&[(name, rows)], columns) {
            return Self { overlay: Some(Overlay::adapted(matrix, adapter)), ..Self::of_parts(None, Some(matrix)) };
        }
        let quantized = declare.fp8.map(|recipe| Quantized::without_gradient(declare, name, matrix, recipe));
        Self::of_parts(quantized, quantized.is_none().then_some(matrix))
    }

    /// Declares the `modules` of this rank's share of the `experts`, stacked expert after expert. A grouped GEMM
    /// computes their outputs side by side.
    pub fn of_experts(declare: &mut Declare, experts: usize, modules: &[&str], [rows, columns]: [Dim; 2]) -> Self {
        let outputs = modules.len() * rows.stored();
        let padding = if declare.fp8 == Some(Fp8Recipe::Mx) { outputs.next_multiple_of(MX_BLOCK) - outputs } else { 0 };
        let part = |expert, (index, module)| {
            let padding = if index + 1 == modules.len() { padding } else { 0 };
            (format!("experts.{expert}.{module}"), rows.followed_by(padding))
        };
        let of_expert = |expert| modules.iter().enumerate().map(move |module| part(expert, module));
        let parts: Vec<_> = declare.ep.range(experts).flat_map(of_expert).collect();
        let matrix = declare.experts(&Vec::from_iter(parts.iter().map(|(name, rows)| (&**name, *rows))), columns);
        let name = format!("experts.{}", modules[0]);
        let quantized = declare.fp8.map(|recipe| Quantized::new(declare, &name, matrix, recipe));
        Self { expert_outputs: Some(outputs), ..Self::of_parts(quantized, quantized.is_none().then_some(matrix)) }
    }

    /// Joins a weight's FP8 and unquantized rows. The narrower of the weight gradient's operands gets the transposed
    /// copy.
    fn of_parts(quantized: Option<Quantized>, plain: Option<ParamId>) -> Self {
        let transposes_input = quantized.is_none_or(|part| part.matrix.shape()[1] <= part.matrix.shape()[0]);
        Self { quantized, plain, expert_outputs: None, transposes_input, overlay: None }
    }

    pub(super) fn transposing_input(self, transposes_input: bool) -> Self {
        Self { transposes_input, ..self }
    }

    pub(super) fn recipe(self) -> Option<Fp8Recipe> {
        self.quantized.map(|quantized| quantized.recipe)
    }

    /// The width of the input, padding included.
    pub(super) fn input_width(self) -> usize {
        self.matrices().next().map_or(0, |matrix| matrix.shape()[1])
    }

    /// Whether an op in front can be fused into the input's quantization: every row is quantized, and no all-gather
    /// comes between.
    pub(super) fn fuses_input(self, sharding: &SequenceParallel) -> bool {
        self.is_all_fp8() && !sharding.is_sharded()
    }

    /// The number of rows that are quantized. They come first.
    pub(super) fn fp8_rows(self) -> usize {
        self.quantized.map_or(0, |part| part.matrix.shape()[0])
    }

    pub(super) fn is_all_fp8(self) -> bool {
        self.plain.is_none()
    }

    /// Whether the backward of this tape computes a gradient for any of the weight's rows.
    pub(super) fn is_trained(self, t: &Tape) -> bool {
        self.matrices().any(|matrix| t.trains(matrix)) || (self.overlay.is_some() && t.is_recording())
    }

    pub(super) fn has_adapter(self) -> bool {
        self.overlay.is_some_and(Overlay::is_adapter)
    }

    fn matrices(self) -> impl Iterator<Item = ParamId> {
        self.quantized.map(|part| part.matrix).into_iter().chain(self.plain)
    }

    fn output_width(self) -> usize {
        self.expert_outputs.unwrap_or_else(|| self.matrices().map(|matrix| matrix.shape()[0]).sum())
    }

    /// Splits an output's columns into those of the FP8 rows and those of the unquantized rows.
    fn split(self, y: &Tensor) -> Result<[Tensor; 2]> {
        let edge = y.width() - self.plain.map_or(0, |matrix| self.expert_outputs.unwrap_or(matrix.shape()[0]));
        Ok([y.columns(0..edge)?, y.columns(edge..y.width())?])
    }
}

/// Making operands.
impl Weight {
    /// The weight as a GEMM operand.
    pub(super) fn matrix(self, ctx: Ctx, weight_use: WeightUse) -> Result<Operands> {
        if let Some(overlay) = self.overlay {
            return Operands::of_rows(&overlay.matrix(ctx)?, self.fp8_rows(), self.recipe().map(Fp8Recipe::quantizer));
        }
        let quantized = self.quantized.map(|part| ctx.params.operand(part.matrix, part.recipe, weight_use));
        Ok(Operands { quantized: quantized.transpose()?, plain: ctx.params.optional_weight(self.plain)? })
    }

    /// The input `x` as a GEMM operand.
    pub(super) fn input(self, ctx: Ctx, x: Tensor, records_amax: bool) -> Result<Operands> {
        self.input_of(ctx, x.into(), records_amax)
    }

    /// As [`Self::input`], for an input that is yet to be computed. If every row is quantized, the quantize kernel
    /// computes it.
    pub(super) fn input_of(self, ctx: Ctx, x: Source, records_amax: bool) -> Result<Operands> {
        let plain = self.plain.map(|_| x.stored()).transpose()?;
        let quantizer = self.input_quantizer(ctx, records_amax)?;
        Ok(Operands { plain, ..self.quantize(x, quantizer, self.transposes_input) })
    }

    /// The output's gradient `dy` as a GEMM operand.
    pub(super) fn output_gradient(self, ctx: Ctx, dy: Tensor) -> Result<Operands> {
        let [first, rest] = self.split(&dy)?;
        let quantized = self.quantize(first.into(), self.gradient_quantizer(ctx)?, !self.transposes_input);
        Ok(Operands { plain: self.plain.map(|_| rest), ..self.gradient_copies(ctx, quantized)? })
    }

    /// As [`Self::output_gradient`], for a gradient that is yet to be computed. If every row is quantized, the quantize
    /// kernel computes it.
    pub(super) fn output_gradient_of(self, ctx: Ctx, dy: Source) -> Result<Operands> {
        if self.plain.is_some() {
            return self.output_gradient(ctx, dy.stored()?);
        }
        self.gradient_copies(ctx, self.quantize(dy, self.gradient_quantizer(ctx)?, !self.transposes_input))
    }

    /// The FP8 operand for a gradient that never exceeds the f32 in `bound`, and so needs no amax history.
    pub(super) fn quantize_bounded_gradient(self, ctx: Ctx, dy: Source, bound: &Tensor) -> Result<Operands> {
        let quantizer = self.recipe().map(|recipe| match recipe {
            Fp8Recipe::Delayed => {
                Quantizer { element: Element::E5M2, scaling: Scaling::Delayed(bound.clone()), seen: None }
            }
            Fp8Recipe::Mx => recipe.quantizer(),
        });
        self.gradient_copies(ctx, self.quantize(dy, quantizer, !self.transposes_input))
    }

    /// An activation or a gradient that is quantized already, as this weight's operand.
    pub(super) fn quantized_operand(self, x: QuantizedTensor) -> Operands {
        Operands { quantized: Some(if self.expert_outputs.is_some() { x.grouped() } else { x }), plain: None }
    }

    /// Quantizes `dy` for both backward GEMMs in one pass, unless the weight is frozen and only one of them runs.
    pub(super) fn gradient_copies(self, ctx: Ctx, dy: Operands) -> Result<Operands> {
        let is_frozen = self.overlay.is_none() && self.quantized.is_some_and(|part| ctx.params.is_frozen(part.matrix));
        if is_frozen { Ok(dy) } else { dy.written_if_free() }
    }

    /// An input or an output's gradient, without the FP8 copy that [`Self::weight_grad`] does not read.
    pub(super) fn for_weight_grad(self, operand: Operands) -> Operands {
        if self.has_adapter() { operand } else { operand.for_weight_grad() }
    }

    pub(super) fn input_quantizer(self, ctx: Ctx, records_amax: bool) -> Result<Option<Quantizer>> {
        self.quantized.map(|part| part.quantizer(ctx, part.input, records_amax)).transpose()
    }

    pub(super) fn gradient_quantizer(self, ctx: Ctx) -> Result<Option<Quantizer>> {
        self.quantized.map(|part| part.quantizer(ctx, part.gradient, true)).transpose()
    }

    fn quantize(self, x: Source, quantizer: Option<Quantizer>, is_transposed: bool) -> Operands {
        let Some(quantizer) = quantizer else { return Operands { quantized: None, plain: None } };
        self.with_transpose_if(QuantizedTensor::new(x, quantizer), is_transposed)
    }

    /// An input, or else an output's gradient, that was all-gathered or written in FP8, as this weight's operand.
    pub(super) fn fp8_operand(self, x: QuantizedTensor, is_input: bool) -> Operands {
        self.with_transpose_if(x, is_input == self.transposes_input)
    }

    fn with_transpose_if(self, x: QuantizedTensor, is_transposed: bool) -> Operands {
        // In an adapter's gradients it is the thin operands that have the transposed copies.
        self.quantized_operand(if is_transposed && !self.has_adapter() { x } else { x.without_transpose() })
    }
}

/// The GEMMs. `groups` are the experts' rows, if the weight is theirs.
impl Weight {
    /// The forward GEMM `x matrixᵀ`, for the caller to run with an epilogue. The rows must be all FP8 or all
    /// unquantized.
    pub(super) fn forward_gemm<'a>(
        self,
        x: &'a Operands,
        matrix: &'a Operands,
        groups: Option<&'a Groups>,
    ) -> Result<Gemm<'a>> {
        Ok(Gemm::forward(x.only()?, matrix.only()?).grouped(groups, self.output_width()))
    }

    /// The input-gradient GEMM `dy matrix`, under the same conditions as [`Self::forward_gemm`].
    pub(super) fn input_grad_gemm<'a>(
        self,
        dy: &'a Operands,
        matrix: &'a Operands,
        groups: Option<&'a Groups>,
    ) -> Result<Gemm<'a>> {
        Ok(Gemm::input_grad(dy.only()?, matrix.only()?).grouped(groups, self.output_width()))
    }

    /// Returns `x matrixᵀ` in `dtype`, with a `bias` added to its last columns.
    pub(super) fn forward(
        self,
        ctx: Ctx,
        x: &Operands,
        matrix: &Operands,
        bias: Option<&Tensor>,
        groups: Option<&Groups>,
        dtype: DType,
    ) -> Result<Tensor> {
        let y = Tensor::empty(ctx.device, dtype, x.height(), self.output_width())?;
        if self.matrices().count() == 1 && bias.is_none_or(|bias| bias.len() == y.width()) {
            self.forward_gemm(x, matrix, groups)?.store_with_bias(bias, &y)?;
            return Ok(y);
        }
        for ((x, matrix), part) in x.each().into_iter().zip(matrix.each()).zip(self.split(&y)?) {
            x.zip(matrix).map(|(x, matrix)| Gemm::forward(x, matrix).store(&part)).transpose()?;
        }
        if let Some(bias) = bias {
            ops::add_bias(bias, &y.columns(y.width() - bias.len()..y.width())?)?;
        }
        Ok(y)
    }

    /// Sets `dx = dy matrix`.
    pub(super) fn input_grad(
        self,
        dy: &Operands,
        matrix: &Operands,
        groups: Option<&Groups>,
        dx: &Tensor,
    ) -> Result<()> {
        for (index, (dy, matrix)) in dy.pairs(matrix).enumerate() {
            let gemm = Gemm::input_grad(dy, matrix).grouped(groups, self.output_width());
            if index == 0 { gemm.store(dx) } else { gemm.add_to(dx) }?;
        }
        Ok(())
    }

    /// Adds `dyᵀ x` to the gradient of the rows that are not frozen, or backpropagates it to the adapter.
    pub(super) fn weight_grad(self, ctx: Ctx, dy: &Operands, x: &Operands, groups: Option<&Groups>) -> Result<()> {
        self.postponed_weight_grad(ctx)?(ctx, dy, x, groups)
    }

    /// [`Self::weight_grad`] as a function that may run after FSDP has freed the weights.
    pub(super) fn postponed_weight_grad(
        self,
        ctx: Ctx,
    ) -> Result<impl Fn(Ctx, &Operands, &Operands, Option<&Groups>) -> Result<()> + use<>> {
        let overlay = self.overlay.map(|overlay| overlay.gradient(ctx)).transpose()?;
        Ok(move |ctx: Ctx, dy: &Operands, x: &Operands, groups: Option<&Groups>| match &overlay {
            Some(overlay) => overlay.add(ctx, dy, x, self.recipe()),
            None => self.matrix_grad(ctx, dy, x, groups),
        })
    }

    fn matrix_grad(self, ctx: Ctx, dy: &Operands, x: &Operands, groups: Option<&Groups>) -> Result<()> {
        let matrices = [self.quantized.map(|part| part.matrix), self.plain];
        for ((matrix, dy), x) in matrices.into_iter().zip(dy.each()).zip(x.each()) {
            if let (Some(matrix), Some(dy), Some(x)) = (matrix, dy, x) {
                ctx.params.add_to_gradient(matrix, Gemm::weight_grad(dy, x).grouped(groups, self.output_width()))?;
            }
        }
        Ok(())
    }
}

impl Quantized {
    /// Declares the amax histories that `recipe` needs, under `name`.
    fn new(declare: &mut Declare, name: &str, matrix: ParamId, recipe: Fp8Recipe) -> Self {
        let tracked = Self::without_gradient(declare, name, matrix, recipe);
        let gradient = tracked.input.map(|_| declare.amax(&format!("{name}.output_gradient"), Element::E5M2));
        Self { gradient, ..tracked }
    }

    fn without_gradient(declare: &mut Declare, name: &str, matrix: ParamId, recipe: Fp8Recipe) -> Self {
        let input = (recipe == Fp8Recipe::Delayed).then(|| declare.amax(&format!("{name}.input"), Element::E4M3));
        Self { matrix, recipe, input, gradient: None }
    }

    /// The quantizer for an operand: scaled by its `amax` history if it has one, and otherwise by its own values.
    fn quantizer(self, ctx: Ctx, amax: Option<AmaxId>, records_amax: bool) -> Result<Quantizer> {
        amax.map_or_else(|| Ok(self.recipe.quantizer()), |amax| ctx.stats.quantizer(amax, records_amax))
    }
}
