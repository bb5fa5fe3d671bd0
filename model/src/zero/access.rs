//! What an op asks of the sharded parameters: the gathered weights, and the gradients to add to.

use std::ops::Range;

use primus_rt_kernels::gemm::Gemm;
use primus_rt_kernels::quantize::QuantizedTensor;
use primus_rt_kernels::{Device, Tensor};

use super::unsharded_gradients::UnshardedGradients;
use super::{FlatBuffer, ShardedParams, WeightUse, no_such_unit};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::params::{Kind, ParamId};

impl ShardedParams {
    /// The device that holds the shards.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The gathered weights of `id`: matrices in the run's precision, and small parameters in f32.
    pub(crate) fn weight(&self, id: ParamId) -> Result<Tensor> {
        id.view(self.buffer(id)?.weights.whole()?)
    }

    /// Whether the [weights](Self::weight) of `id` have been gathered.
    pub(crate) fn is_gathered(&self, id: ParamId) -> Result<bool> {
        Ok(self.buffer(id)?.weights.is_gathered())
    }

    pub(crate) fn optional_weight(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.weight(id)).transpose()
    }

    /// The matrix `id` as an operand of FP8 GEMMs.
    pub(crate) fn operand(&self, id: ParamId, recipe: Fp8Recipe, weight_use: WeightUse) -> Result<QuantizedTensor> {
        let buffer = self.buffer(id)?;
        match (&buffer.fp8, buffer.kept_operand.get()) {
            (Some(fp8), _) => fp8.operand(id, weight_use),
            (None, Some((kept, operand))) if kept.span() == id.span() => Ok(operand.clone()),
            (None, _) => Ok(QuantizedTensor::new(self.weight(id)?, recipe.quantizer())),
        }
    }

    /// Keeps the written `operand` of the matrix `id` until the weights change, so that later micro-batches need not
    /// quantize it. Under ZeRO 3, where gathered weights are freed, it does nothing.
    pub(crate) fn keep_operand(&self, id: ParamId, operand: &QuantizedTensor) -> Result<()> {
        let buffer = self.buffer(id)?;
        if buffer.weights.is_persistent() {
            buffer.kept_operand.get_or_init(|| (id, operand.clone()));
        }
        Ok(())
    }

    /// The f32 gradient of `id`, for a backward pass to add to. A frozen tensor has none.
    pub(crate) fn gradient(&self, id: ParamId) -> Result<Option<Tensor>> {
        let Some(whole) = self.unsharded_gradients(id)? else { return Ok(None) };
        // One launch zeroes all of a unit's small parameters.
        whole.zero_unwritten(if id.buffer.kind == Kind::Small { 0..whole.row().len() } else { id.span() })?;
        id.view(whole.row()).map(Some)
    }

    pub(crate) fn optional_gradient(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map_or(Ok(None), |id| self.gradient(id))
    }

    /// Allocates the gradient of `id` now, unless that is frozen. Nothing is written to it yet.
    pub(crate) fn allocate_gradient(&self, id: ParamId) -> Result<()> {
        self.unsharded_gradients(id).map(drop)
    }

    /// Adds the result of `gemm` to the gradient of the matrix `id`, unless that is frozen. The first GEMM since the last
    /// reduction overwrites it, which saves zeroing it and reading it back.
    pub(crate) fn add_to_gradient(&self, id: ParamId, gemm: Gemm) -> Result<()> {
        let Some(whole) = self.unsharded_gradients(id)? else { return Ok(()) };
        if whole.claim(id.span()) {
            return Ok(gemm.store(&id.view(whole.row())?)?);
        }
        whole.zero_unwritten(id.span())?;
        Ok(gemm.add_to(&id.view(whole.row())?)?)
    }

    /// Whether all the parameters in the stored tensor `id` are frozen.
    pub(crate) fn is_frozen(&self, id: ParamId) -> bool {
        id.buffer.frozen
    }

    /// The rows and columns that each parameter takes in the stored tensor `id`.
    pub(crate) fn blocks(&self, id: ParamId) -> Result<Vec<[Range<usize>; 2]>> {
        Ok(self.buffer(id)?.ownership.layout.blocks(id))
    }

    /// The runs of rows of the stored tensor `id` that no parameter takes.
    pub(crate) fn gaps(&self, id: ParamId) -> Result<Vec<Range<usize>>> {
        Ok(self.buffer(id)?.ownership.layout.gaps(id))
    }

    /// The gradients of the buffer that holds `id`, which are allocated on first use. A frozen buffer has none.
    fn unsharded_gradients(&self, id: ParamId) -> Result<Option<&UnshardedGradients>> {
        (!self.is_frozen(id)).then(|| self.buffer(id)?.gradients()?.unsharded()).transpose()
    }

    fn buffer(&self, id: ParamId) -> Result<&FlatBuffer> {
        self.units.get(id.unit).and_then(|unit| unit.get(&id.buffer)).ok_or_else(|| no_such_unit(id.unit))
    }
}
