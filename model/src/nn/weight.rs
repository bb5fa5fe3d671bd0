//! A linear layer's weight and its three GEMMs: the forward, the input gradient and the weight gradient.
//!
//! Under FP8 some of the weight's rows may stay unquantized. Each of the three is then one GEMM for each kind of row.

use primus_rt_kernels::ops::{self, Element, Operand, Quantizer, Scaling, Source};
use primus_rt_kernels::{DType, Tensor};

use crate::autograd::{Ctx, Tape};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::parallel::SequenceParallel;
use crate::params::{AmaxId, Declare, Dim, ParamId, Parts};
use crate::zero::WeightUse;

/// A weight matrix: its FP8 rows, followed by its rows in the run's own precision. At least one of the two is present.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    quantized: Option<Quantized>,
    plain: Option<ParamId>,
}

/// A matrix whose GEMMs run in FP8.
#[derive(Clone, Copy)]
pub(super) struct Quantized {
    matrix: ParamId,
    pub recipe: Fp8Recipe,
    /// The amax history of the input, under delayed scaling.
    pub input: Option<AmaxId>,
    /// The amax history of the output's gradient, under delayed scaling.
    pub gradient: Option<AmaxId>,
}

/// An input, a weight or an output's gradient, as the operand of the FP8 GEMM and of the unquantized GEMM.
#[derive(Clone)]
pub(super) struct Operands {
    quantized: Option<Operand>,
    plain: Option<Tensor>,
}

impl Weight {
    /// Declares the matrix of `outputs`, of which the last `gates` are never quantized.
    pub fn new(declare: &mut Declare, outputs: Parts, gates: usize, input: Dim) -> Self {
        let (first, rest) = outputs.split_at(if declare.fp8.is_some() { outputs.len() - gates } else { 0 });
        let quantized = declare.fp8.zip(first.first()).map(|(recipe, &(name, _))| {
            let matrix = declare.quantized_matrix(first, input);
            Quantized::new(declare, name, matrix, recipe)
        });
        Self { quantized, plain: (!rest.is_empty()).then(|| declare.matrix(rest, input)) }
    }

    /// Wraps a `matrix` that is declared already and is all-gathered unquantized, as the LM head's is.
    ///
    /// Its output's gradient has no amax history: quantize it with [`Self::quantize_bounded_gradient`].
    pub fn from_matrix(declare: &mut Declare, name: &str, matrix: ParamId) -> Self {
        let quantized = declare.fp8.map(|recipe| Quantized::without_gradient(declare, name, matrix, recipe));
        Self { quantized, plain: quantized.is_none().then_some(matrix) }
    }

    pub(super) fn recipe(self) -> Option<Fp8Recipe> {
        self.quantized.map(|quantized| quantized.recipe)
    }

    /// The width of the input, padding included.
    pub(super) fn input_width(self) -> usize {
        self.matrices().next().map_or(0, |matrix| matrix.shape()[1])
    }

    /// Whether every row is quantized, so that the input and the output's gradient are only ever read in FP8.
    pub(super) fn is_all_fp8(self) -> bool {
        self.plain.is_none()
    }

    /// Whether a norm in front can be fused into the input's quantization. An all-gather between them rules that out.
    pub(super) fn fuses_norm(self, sharding: &SequenceParallel) -> bool {
        self.is_all_fp8() && !sharding.is_sharded()
    }

    /// The whole matrix, if none of its rows is quantized.
    pub(super) fn unquantized(self) -> Option<ParamId> {
        self.plain.filter(|_| self.quantized.is_none())
    }

    /// Whether the backward of this tape computes a gradient for any of the weight's rows.
    pub(super) fn is_trained(self, t: &Tape) -> bool {
        self.matrices().any(|matrix| t.trains(matrix))
    }

    /// The weight as a GEMM operand.
    pub(super) fn matrix(self, ctx: Ctx, weight_use: WeightUse) -> Result<Operands> {
        let quantized = self.quantized.map(|part| ctx.params.operand(part.matrix, part.recipe, weight_use));
        Ok(Operands { quantized: quantized.transpose()?, plain: ctx.params.optional_weight(self.plain)? })
    }

    /// The input `x` as a GEMM operand.
    pub(super) fn input(self, ctx: Ctx, x: Tensor, records_amax: bool) -> Result<Operands> {
        Ok(Operands { plain: self.plain.map(|_| x.clone()), ..self.quantize_input(ctx, x.into(), records_amax)? })
    }

    /// The output's gradient `dy` as a GEMM operand.
    pub(super) fn output_gradient(self, ctx: Ctx, dy: Tensor) -> Result<Operands> {
        let [first, rest] = self.split(&dy)?;
        Ok(Operands { plain: self.plain.map(|_| rest), ..self.quantize_gradient(ctx, first.into())? })
    }

    /// The input as an operand of the FP8 GEMM alone.
    pub(super) fn quantize_input(self, ctx: Ctx, x: Source, records_amax: bool) -> Result<Operands> {
        let quantizer = self.quantized.map(|part| part.quantizer(ctx, part.input, records_amax)).transpose()?;
        Ok(Operands::quantized(x, quantizer))
    }

    /// The output's gradient as an operand of the FP8 GEMMs alone.
    pub(super) fn quantize_gradient(self, ctx: Ctx, dy: Source) -> Result<Operands> {
        let quantizer = self.quantized.map(|part| part.quantizer(ctx, part.gradient, true)).transpose()?;
        self.gradient_copies(ctx, Operands::quantized(dy, quantizer))
    }

    /// As [`Self::quantize_gradient`], for a gradient that never exceeds the f32 in `bound` and so needs no amax
    /// history.
    pub(super) fn quantize_bounded_gradient(self, ctx: Ctx, dy: Source, bound: &Tensor) -> Result<Operands> {
        let quantizer = self.recipe().map(|recipe| match recipe {
            Fp8Recipe::Delayed => {
                Quantizer { element: Element::E5M2, scaling: Scaling::Expected(bound.clone()), seen: None }
            }
            Fp8Recipe::Mx => recipe.quantizer(),
        });
        self.gradient_copies(ctx, Operands::quantized(dy, quantizer))
    }

    /// Returns `x matrixᵀ` in `dtype`.
    pub(super) fn forward(self, ctx: Ctx, x: &Operands, matrix: &Operands, dtype: DType) -> Result<Tensor> {
        let y = Tensor::empty(ctx.device, dtype, x.height(), matrix.heights().into_iter().sum())?;
        let [first, rest] = self.split(&y)?;
        if let (Some(x), Some(matrix)) = (&x.quantized, &matrix.quantized) {
            ops::quantized_linear(x, matrix, &first)?;
        }
        if let (Some(x), Some(matrix)) = (&x.plain, &matrix.plain) {
            ops::linear_into(x, matrix, &rest)?;
        }
        Ok(y)
    }

    /// Sets `dx = dy matrix`.
    pub(super) fn input_grad(self, dy: &Operands, matrix: &Operands, dx: &Tensor) -> Result<()> {
        if let (Some(dy), Some(matrix)) = (&dy.quantized, &matrix.quantized) {
            ops::quantized_input_grad(dy, matrix, dx)?;
        }
        let (Some(dy), Some(matrix)) = (&dy.plain, &matrix.plain) else { return Ok(()) };
        let gemm = if self.quantized.is_some() { ops::add_linear_input_grad } else { ops::linear_input_grad };
        Ok(gemm(dy, matrix, dx)?)
    }

    /// Adds `dyᵀ x` to the gradient of the rows that are not frozen.
    pub(super) fn weight_grad(self, ctx: Ctx, dy: &Operands, x: &Operands) -> Result<()> {
        if let (Some(part), Some(dy), Some(x)) = (self.quantized, &dy.quantized, &x.quantized)
            && let Some(dweight) = ctx.params.gradient(part.matrix)?
        {
            ops::quantized_weight_grad(dy, x, &dweight)?;
        }
        if let (Some(matrix), Some(dy), Some(x)) = (self.plain, &dy.plain, &x.plain)
            && let Some(dweight) = ctx.params.gradient(matrix)?
        {
            ops::linear_weight_grad(dy, x, &dweight)?;
        }
        Ok(())
    }

    fn matrices(self) -> impl Iterator<Item = ParamId> {
        self.quantized.map(|part| part.matrix).into_iter().chain(self.plain)
    }

    /// Quantizes `dy` for both backward GEMMs in one pass, unless the weight is frozen and needs no transposed copy.
    fn gradient_copies(self, ctx: Ctx, dy: Operands) -> Result<Operands> {
        if self.quantized.is_some_and(|part| ctx.params.is_frozen(part.matrix)) { Ok(dy) } else { dy.written_if_free() }
    }

    /// Splits an output's columns into those of the FP8 rows and those of the unquantized rows.
    fn split(self, y: &Tensor) -> Result<[Tensor; 2]> {
        let edge = self.quantized.map_or(0, |part| part.matrix.shape()[0]);
        Ok([y.columns(0..edge)?, y.columns(edge..y.width())?])
    }
}

impl Quantized {
    /// Declares the amax histories that `recipe` needs, under `name`.
    pub fn new(declare: &mut Declare, name: &str, matrix: ParamId, recipe: Fp8Recipe) -> Self {
        let tracked = Self::without_gradient(declare, name, matrix, recipe);
        let gradient = tracked.input.map(|_| declare.amax(&format!("{name}.output_gradient"), Element::E5M2));
        Self { gradient, ..tracked }
    }

    fn without_gradient(declare: &mut Declare, name: &str, matrix: ParamId, recipe: Fp8Recipe) -> Self {
        let input = (recipe == Fp8Recipe::Delayed).then(|| declare.amax(&format!("{name}.input"), Element::E4M3));
        Self { matrix, recipe, input, gradient: None }
    }

    /// The quantizer for an operand: scaled by its `amax` history if it has one, and otherwise by its own values.
    pub fn quantizer(self, ctx: Ctx, amax: Option<AmaxId>, records_amax: bool) -> Result<Quantizer> {
        amax.map_or_else(|| Ok(self.recipe.quantizer()), |amax| ctx.stats.quantizer(amax, records_amax))
    }
}

impl Operands {
    fn quantized(x: Source, quantizer: Option<Quantizer>) -> Self {
        Self { quantized: quantizer.map(|quantizer| Operand::new(x, quantizer)), plain: None }
    }

    /// Whether the operand takes one byte for each value of each copy, once it is [written](Self::written).
    pub fn is_compact(&self) -> bool {
        self.plain.is_none() && self.quantized.as_ref().is_some_and(Operand::is_compact)
    }

    /// Writes the row-wise and the transposed FP8 copy now, in one pass.
    pub fn written(self) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(Operand::written).transpose()?, ..self })
    }

    /// Writes both FP8 copies now if that takes no extra memory. Otherwise each GEMM makes the copy that it reads.
    pub fn written_if_free(self) -> Result<Self> {
        Ok(Self { quantized: self.quantized.map(Operand::written_if_free).transpose()?, ..self })
    }

    /// Drops the row-wise FP8 copy, which the weight gradient does not read.
    pub fn for_weight_grad(self) -> Self {
        Self { quantized: self.quantized.map(Operand::for_weight_grad), ..self }
    }

    /// The number of tokens in an input or an output's gradient.
    pub fn height(&self) -> usize {
        self.heights().into_iter().fold(0, usize::max)
    }

    fn heights(&self) -> [usize; 2] {
        [self.quantized.as_ref().map_or(0, |part| part.shape()[0]), self.plain.as_ref().map_or(0, Tensor::height)]
    }
}
