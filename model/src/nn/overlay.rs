//! A frozen matrix that something else changes: a LoRA adapter, or those of its rows that train.
//!
//! Each pass computes the changed matrix, uses it in the layer's usual GEMM and drops it. So every epilogue and FP8
//! recipe applies, and only the part that trains has a gradient, master weights and optimizer state.

use primus_rt_kernels::gemm::Gemm;
use primus_rt_kernels::ops::{self, LowRank, UpGrad};
use primus_rt_kernels::padded;
use primus_rt_kernels::quantize::{Element, QuantizedTensor, Quantizer};
use primus_rt_kernels::{DType, Tensor};

use super::operands::Operands;
use crate::autograd::Ctx;
use crate::contiguous::dense_copy;
use crate::error::{Error, Result};
use crate::options::Fp8Recipe;
use crate::params::{AdapterIds, Declare, Dim, ParamId, Parts};

/// A stack of projections whose storage is frozen, with what trains on top of it.
#[derive(Clone, Copy)]
pub(super) struct Overlay {
    /// The whole stack. The rows of projections that train are zeros.
    pub frozen: ParamId,
    trained: Trained,
}

#[derive(Clone, Copy)]
enum Trained {
    Adapter(AdapterIds),
    /// The projections that train, stacked without the others.
    Rows(ParamId),
}

/// All that an [`Overlay`]'s gradient needs besides activations. It holds the adapter's factors, since a postponed
/// weight gradient may read no parameter.
pub(super) enum OverlayGrad {
    Adapter { ids: AdapterIds, update: LowRank },
    Rows { frozen: ParamId, trained: ParamId },
}

impl Overlay {
    /// Declares the stack of `outputs`, if it has an adapter or only some of it trains. Otherwise it declares nothing.
    pub fn new(declare: &mut Declare, outputs: Parts, input: Dim) -> Option<Self> {
        if let Some(adapter) = declare.adapter(outputs, input) {
            return Some(Self::adapted(declare.matrix(outputs, input), adapter));
        }
        let [frozen, trained] = declare.partly_frozen_matrix(outputs, input)?;
        Some(Self { frozen, trained: Trained::Rows(trained) })
    }

    pub fn adapted(frozen: ParamId, adapter: AdapterIds) -> Self {
        Self { frozen, trained: Trained::Adapter(adapter) }
    }

    pub fn is_adapter(self) -> bool {
        matches!(self.trained, Trained::Adapter(_))
    }

    /// Computes the matrix that the layer's GEMMs read.
    pub fn matrix(self, ctx: Ctx) -> Result<Tensor> {
        let frozen = ctx.params.weight(self.frozen)?;
        match self.trained {
            Trained::Adapter(ids) => Ok(low_rank(ctx, ids)?.added_to(&frozen)?),
            Trained::Rows(trained) => {
                let matrix = dense_copy(&frozen)?;
                let rows = ctx.params.weight(trained)?;
                for_each_gap(ctx, self.frozen, [&matrix, &rows], |gap, rows| ops::copy(rows, gap)).map(|()| matrix)
            }
        }
    }

    pub fn gradient(self, ctx: Ctx) -> Result<OverlayGrad> {
        Ok(match self.trained {
            Trained::Adapter(ids) => OverlayGrad::Adapter { ids, update: low_rank(ctx, ids)? },
            Trained::Rows(trained) => OverlayGrad::Rows { frozen: self.frozen, trained },
        })
    }
}

impl OverlayGrad {
    /// Adds to the gradients of what trains, from the layer's input `x` and its output's gradient `dy`.
    pub fn add(&self, ctx: Ctx, dy: &Operands, x: &Operands, recipe: Option<Fp8Recipe>) -> Result<()> {
        match *self {
            Self::Adapter { ids, ref update } => adapter_grad(ctx, ids, update, [dy, x], recipe),
            Self::Rows { frozen, trained } => {
                let all = zeros_like(ctx, frozen)?;
                add_weight_grad(dy, x, &all)?;
                for_each_gap(ctx, frozen, [&all, &gradient(ctx, trained)?], ops::add)
            }
        }
    }
}

fn low_rank(ctx: Ctx, AdapterIds { up, down, scale }: AdapterIds) -> Result<LowRank> {
    Ok(LowRank { up: ctx.params.weight(up)?, down: ctx.params.weight(down)?, scale })
}

/// `dB += dyᵀ (x Aᵀ)` and `dA += (dy B)ᵀ x`, each times the scale. All four GEMMs have the rank as one side, so the
/// gradient of the whole matrix never exists.
fn adapter_grad(
    ctx: Ctx,
    ids: AdapterIds,
    update: &LowRank,
    [dy, x]: [&Operands; 2],
    recipe: Option<Fp8Recipe>,
) -> Result<()> {
    let blocks = ctx.params.blocks(ids.up)?;
    if let (None, Some(dy), Some(x)) = (recipe, &dy.plain, &x.plain)
        && UpGrad::is_available(ctx.device, padded(blocks[0][1].len()))
    {
        return fused_adapter_grad(ctx, ids, update, [dy, x]);
    }
    let [up, down] = update.scaled_factors()?;
    let thin = || Tensor::empty(ctx.device, up.dtype(), x.height(), up.width());
    let quantizer = recipe.map(Fp8Recipe::quantizer);
    let like = |wide: &Operands, thin: &Tensor, quantizer: &Option<Quantizer>| Operands {
        quantized: wide.quantized.as_ref().and(quantizer.clone()).map(|with| QuantizedTensor::new(thin.clone(), with)),
        plain: wide.plain.as_ref().map(|_| thin.clone()),
    };
    let x = &x.most_precise();

    let projected = thin()?;
    Gemm::forward(x.only()?, like(x, &down, &quantizer).only()?).store(&projected)?;
    let dup = gradient(ctx, ids.up)?;
    // B is block-diagonal where adapters share the GEMM, and its other blocks must get no gradient.
    let is_dense = blocks.iter().all(|[_, columns]| *columns == blocks[0][1]) && ctx.params.gaps(ids.up)?.is_empty();
    let all = if is_dense { dup.clone() } else { zeros_like(ctx, ids.up)? };
    add_weight_grad(dy, &like(dy, &projected, &quantizer), &all)?;
    for [rows, columns] in blocks.into_iter().filter(|_| !is_dense) {
        let block = |of: &Tensor| of.rows(rows.clone())?.columns(columns.clone());
        ops::add(&block(&all)?, &block(&dup)?)?;
    }

    let dprojected = thin()?;
    let up = Operands::of_rows(&up, dy.quantized_width(), quantizer.clone())?;
    for (index, (dy, up)) in dy.pairs(&up).enumerate() {
        let gemm = Gemm::input_grad(dy, up);
        if index == 0 { gemm.store(&dprojected) } else { gemm.add_to(&dprojected) }?;
    }
    // With one scale for the tensor, a gradient needs the range of E5M2.
    let element = if recipe == Some(Fp8Recipe::Delayed) { Element::E5M2 } else { Element::E4M3 };
    let dprojected = like(x, &dprojected, &quantizer.map(|quantizer| Quantizer { element, ..quantizer }));
    Ok(Gemm::weight_grad(dprojected.only()?, x.only()?).add_to(&gradient(ctx, ids.down)?)?)
}

/// As [`adapter_grad`], but with one kernel for both GEMMs that read `dy`.
fn fused_adapter_grad(ctx: Ctx, ids: AdapterIds, update: &LowRank, [dy, x]: [&Tensor; 2]) -> Result<()> {
    let projected = Gemm::forward(x, &update.down).compute(x.dtype())?;
    let dprojected = Tensor::zeros(ctx.device, x.dtype(), x.height(), projected.width())?;
    let dup = gradient(ctx, ids.up)?;
    for same_adapter in ctx.params.blocks(ids.up)?.chunk_by(|a, b| a[0].end == b[0].start && a[1] == b[1]) {
        let outputs = same_adapter[0][0].start..same_adapter[same_adapter.len() - 1][0].end;
        let terms = same_adapter[0][1].start..padded(same_adapter[0][1].end);
        let block = |of: &Tensor| of.rows(outputs.clone())?.columns(terms.clone());
        let dy = &dy.columns(outputs.clone())?;
        let projected = &projected.columns(terms.clone())?;
        UpGrad { dy, up: &block(&update.up)?, projected, scale: update.scale }
            .add_to(&dprojected.columns(terms.clone())?, &block(&dup)?)?;
    }
    Ok(Gemm::weight_grad(&dprojected, x).add_to(&gradient(ctx, ids.down)?)?)
}

/// Adds `dyᵀ x` to `sum`, whose first rows belong to the FP8 part of `dy`.
fn add_weight_grad(dy: &Operands, x: &Operands, sum: &Tensor) -> Result<()> {
    let edge = dy.quantized_width();
    for ((dy, x), rows) in dy.each().into_iter().zip(x.each()).zip([0..edge, edge..sum.height()]) {
        if let Some((dy, x)) = dy.zip(x) {
            Gemm::weight_grad(dy, x).add_to(&sum.rows(rows)?)?;
        }
    }
    Ok(())
}

/// Calls `work` with each run of rows of `whole` that the stack `frozen` leaves out, and the same rows of `trained`.
fn for_each_gap(
    ctx: Ctx,
    frozen: ParamId,
    [whole, trained]: [&Tensor; 2],
    work: impl Fn(&Tensor, &Tensor) -> primus_rt_kernels::Result<()>,
) -> Result<()> {
    let mut start = 0;
    for gap in ctx.params.gaps(frozen)? {
        let end = start + gap.len();
        work(&whole.rows(gap)?, &trained.rows(start..end)?)?;
        start = end;
    }
    Ok(())
}

fn zeros_like(ctx: Ctx, id: ParamId) -> Result<Tensor> {
    let [rows, columns] = id.shape();
    Ok(Tensor::zeros(ctx.device, DType::F32, rows, columns)?)
}

fn gradient(ctx: Ctx, id: ParamId) -> Result<Tensor> {
    ctx.params.gradient(id)?.ok_or_else(|| Error::Misuse(format!("{id:?} is an adapter's, and cannot be frozen")))
}
