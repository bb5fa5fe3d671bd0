//! One linear layer of all of a rank's experts, run as grouped GEMMs.
//!
//! FP8 is simulated here: each operand is rounded to FP8 values just before its GEMM, which runs in bf16.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Groups;

use super::weight::Quantized;
use crate::autograd::{Ctx, Tape, Var};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::params::{AmaxId, Declare, Dim, ParamId};
use crate::zero::WeightUse;

/// The rows that share an MXFP8 scale. Such a block must not span two experts.
const MX_BLOCK: usize = 32;

/// The weight matrices of one projection of this rank's experts, stacked expert after expert.
#[derive(Clone, Copy)]
pub(crate) struct GroupedLinear {
    matrices: ParamId,
    /// The width of the output, padding included.
    output_width: usize,
    quantized: Option<Quantized>,
}

/// Selects the amax history that scales an operand under delayed scaling.
type History = fn(Quantized) -> Option<AmaxId>;
const INPUT: History = |part| part.input;
const GRADIENT: History = |part| part.gradient;

impl GroupedLinear {
    /// Declares the `modules` of this rank's share of the `experts`. One GEMM computes their outputs side by side.
    pub fn new(declare: &mut Declare, experts: usize, modules: &[&str], [rows, columns]: [Dim; 2]) -> Self {
        let output_width = modules.len() * rows.stored();
        let is_mx = declare.fp8 == Some(Fp8Recipe::Mx);
        let padding = if is_mx { output_width.next_multiple_of(MX_BLOCK) - output_width } else { 0 };
        let part = |expert, (index, module)| {
            let padding = if index + 1 == modules.len() { padding } else { 0 };
            (format!("experts.{expert}.{module}"), rows.followed_by(padding))
        };
        let of_expert = |expert| modules.iter().enumerate().map(move |module| part(expert, module));
        let parts: Vec<_> = declare.ep.range(experts).flat_map(of_expert).collect();
        let matrices = declare.experts(&Vec::from_iter(parts.iter().map(|(name, rows)| (&**name, *rows))), columns);
        let quantized =
            declare.fp8.map(|recipe| Quantized::new(declare, &format!("experts.{}", modules[0]), matrices, recipe));
        Self { matrices, output_width, quantized }
    }

    /// The width of the input, padding included.
    pub(super) fn input_width(self) -> usize {
        self.matrices.shape()[1]
    }

    fn weights(self, ctx: Ctx, weight_use: WeightUse) -> Result<Tensor> {
        match self.quantized {
            Some(part) => ctx.params.rounded(self.matrices, part.recipe, weight_use),
            None => ctx.params.weight(self.matrices),
        }
    }

    /// Rounds `x` to FP8 with scales along its rows, for the forward or the input gradient.
    fn round_rowwise(self, ctx: Ctx, history: History, x: Tensor, records_amax: bool) -> Result<Tensor> {
        let Some(part) = self.quantized else { return Ok(x) };
        Ok(part.quantizer(ctx, history(part), records_amax)?.rounded(&x)?)
    }

    /// Rounds `x` to FP8 with scales down its columns, for the weight gradient, which sums over each expert's tokens.
    fn round_columnwise(self, ctx: Ctx, history: History, x: Tensor, groups: &Groups) -> Result<Tensor> {
        let Some(part) = self.quantized else { return Ok(x) };
        Ok(part.quantizer(ctx, history(part), false)?.rounded_down(&x, Some(groups))?)
    }
}

impl Tape<'_> {
    /// Multiplies each of the `groups` of rows of `x` by its expert's matrix.
    pub(super) fn grouped_linear(&mut self, x: Var, linear: GroupedLinear, groups: &Groups) -> Result<Var> {
        let rows = linear.round_rowwise(self.ctx, INPUT, x.value.clone(), self.is_recording())?;
        let y = groups.linear(&rows, &linear.weights(self.ctx, WeightUse::Forward)?, linear.output_width)?;
        let (x, dx) = x.save();
        let x = self.trains(linear.matrices).then_some(x);
        let groups = groups.clone();
        Ok(self.record(y, move |backward, dy| {
            // The weight gradient comes first, so that each rounded copy can reuse the memory of a freed tensor.
            if let Some(x) = x {
                let groups = groups.clone();
                let dy = dy.clone();
                backward.for_weights(move |ctx| {
                    let x = linear.round_columnwise(ctx, INPUT, x.take(ctx)?, &groups)?;
                    let dy = linear.round_columnwise(ctx, GRADIENT, dy, &groups)?;
                    let Some(dweights) = ctx.params.gradient(linear.matrices)? else { return Ok(()) };
                    Ok(groups.weight_grad(&dy, &x, &dweights)?)
                })?;
            }
            let dy = linear.round_rowwise(backward.ctx, GRADIENT, dy, true)?;
            Ok(groups.input_grad(&dy, &linear.weights(backward.ctx, WeightUse::Backward)?, &dx.open()?)?)
        }))
    }
}
