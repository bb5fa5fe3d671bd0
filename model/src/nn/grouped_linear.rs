//! One matrix of each of a rank's experts, and its three products.
//!
//! In eight bits, each factor is rounded to the values that its bytes would stand for, just before its product.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::Groups;

use super::weight::Quantized;
use crate::autograd::{Tape, Var};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::params::{AmaxId, Declare, Dim, ParamId};
use crate::zero::{ShardedParams, WeightUse};

/// The rows of an MXFP8 block, which must not span two experts.
const BLOCK: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct GroupedLinear {
    matrices: ParamId,
    /// The stored width of a result.
    outputs: usize,
    quantized: Option<Quantized>,
}

/// Which of a product's histories a factor has.
type History = fn(Quantized) -> Option<AmaxId>;
const INPUT: History = |part| part.input;
const GRADIENT: History = |part| part.gradient;

impl GroupedLinear {
    /// The `modules` of each of this rank's share of the `experts`. One product makes their results side by side.
    pub fn new(declare: &mut Declare, experts: usize, modules: &[&str], [rows, columns]: [Dim; 2]) -> Self {
        let outputs = modules.len() * rows.stored();
        let padding = if declare.fp8 == Some(Fp8Recipe::Mx) { outputs.next_multiple_of(BLOCK) - outputs } else { 0 };
        let part = |expert, (index, module)| {
            (
                format!("experts.{expert}.{module}"),
                rows.followed_by(if index + 1 == modules.len() { padding } else { 0 }),
            )
        };
        let of_expert = |expert| modules.iter().enumerate().map(move |module| part(expert, module));
        let parts: Vec<_> = declare.ep.range(experts).flat_map(of_expert).collect();
        let matrices = declare.experts(&Vec::from_iter(parts.iter().map(|(name, rows)| (&**name, *rows))), columns);
        let quantized =
            declare.fp8.map(|mode| Quantized::new(declare, &format!("experts.{}", modules[0]), matrices, mode));
        Self { matrices, outputs, quantized }
    }

    /// The stored width of an input.
    pub(crate) fn inputs(self) -> usize {
        self.matrices.shape()[1]
    }

    fn weights(self, shards: &ShardedParams, reading: WeightUse) -> Result<Tensor> {
        match self.quantized {
            Some(part) => shards.rounded(self.matrices, part.mode, reading),
            None => shards.weight(self.matrices),
        }
    }

    /// For the forward or the input's gradient. Only a pass in `training` notes its magnitude.
    fn along(self, shards: &ShardedParams, history: History, x: Tensor, training: bool) -> Result<Tensor> {
        let Some(part) = self.quantized else { return Ok(x) };
        Ok(part.quantizer(shards, history(part), training)?.rounded(&x)?)
    }

    /// For the weights' gradient, which sums over each expert's tokens.
    fn down(self, shards: &ShardedParams, history: History, x: Tensor, groups: &Groups) -> Result<Tensor> {
        let Some(part) = self.quantized else { return Ok(x) };
        Ok(part.quantizer(shards, history(part), false)?.rounded_down(&x, Some(groups))?)
    }
}

impl Tape<'_> {
    /// Each of the `groups` of rows times its expert's matrix.
    pub(crate) fn grouped_linear(&mut self, x: Var, stack: GroupedLinear, groups: &Groups) -> Result<Var> {
        let rows = stack.along(self.shards, INPUT, x.value.clone(), self.recompute.is_some())?;
        let y = groups.linear(&rows, &stack.weights(self.shards, WeightUse::Forward)?, stack.outputs)?;
        let (groups, (saved, dx)) = (groups.clone(), x.save());
        Ok(self.record(y, move |backward, dy| {
            // In this order, each rounded copy takes the place of a tensor that is done with.
            let (own, whole) = (groups.clone(), dy.clone());
            backward.for_weights(move |shards| {
                let x = saved(shards)?;
                drop(saved);
                let x = stack.down(shards, INPUT, x, &own)?;
                Ok(own.weight_grad(
                    &stack.down(shards, GRADIENT, whole, &own)?,
                    &x,
                    &shards.gradient(stack.matrices)?,
                )?)
            })?;
            let dy = stack.along(backward.shards, GRADIENT, dy, true)?;
            Ok(groups.input_grad(&dy, &stack.weights(backward.shards, WeightUse::Backward)?, &dx.open()?)?)
        }))
    }
}
