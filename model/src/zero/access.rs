//! What an op asks of the sharded parameters: the gathered weights, and the gradients to add to.

use primus_rt_collectives::{Axis, Group};
use primus_rt_kernels::ops::{Operand, Quantizer};
use primus_rt_kernels::{DType, Device, Tensor};

use super::{FlatBuffer, ShardedParams, WeightUse, no_such_unit};
use crate::error::Result;
use crate::options::Fp8Recipe;
use crate::params::{AmaxId, ParamId};
use crate::statistics::ExpertLoads;

impl ShardedParams {
    /// The device that holds the shards.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn group(&self, axis: Axis) -> &Group {
        self.mesh.group(axis)
    }

    pub(crate) fn world(&self) -> &Group {
        self.mesh.world()
    }

    pub(crate) fn loads(&self) -> Option<&ExpertLoads> {
        self.running_stats.expert_loads()
    }

    pub(crate) fn quantizer(&self, id: AmaxId, training: bool) -> Result<Quantizer> {
        self.running_stats.quantizer(id, training)
    }

    /// The gathered weights of `id`: matrices in the run's precision, and small parameters in f32.
    pub(crate) fn weight(&self, id: ParamId) -> Result<Tensor> {
        id.view(self.buffer(id)?.weights.whole()?)
    }

    pub(crate) fn optional_weight(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.weight(id)).transpose()
    }

    /// The matrix `id` as an operand of FP8 GEMMs.
    pub(crate) fn operand(&self, id: ParamId, recipe: Fp8Recipe, weight_use: WeightUse) -> Result<Operand> {
        match &self.buffer(id)?.fp8 {
            Some(fp8) => fp8.operand(id, weight_use),
            None => Ok(Operand::new(self.weight(id)?, recipe.quantizer())),
        }
    }

    /// The matrix `id` quantized to FP8 and dequantized to bf16, in its own layout: the values that FP8 GEMMs read.
    pub(crate) fn rounded(&self, id: ParamId, recipe: Fp8Recipe, weight_use: WeightUse) -> Result<Tensor> {
        match &self.buffer(id)?.fp8 {
            Some(fp8) => fp8.dequantized(id, weight_use),
            None if weight_use == WeightUse::Backward => {
                Ok(recipe.quantizer().rounded_down(&self.weight(id)?, None)?)
            }
            None => Ok(recipe.quantizer().rounded(&self.weight(id)?)?),
        }
    }

    /// The f32 gradient of `id`, for a backward pass to add to. A frozen tensor has none.
    pub(crate) fn trainable_gradient(&self, id: ParamId) -> Result<Option<Tensor>> {
        if self.is_frozen(id) {
            return Ok(None);
        }
        id.view(self.buffer(id)?.gradients()?.unsharded()?).map(Some)
    }

    /// Whether all the parameters in the stored tensor `id` are frozen.
    pub(crate) fn is_frozen(&self, id: ParamId) -> bool {
        id.buffer.frozen
    }

    /// The gradient of `id`, or a throwaway one if it is frozen.
    pub(crate) fn gradient(&self, id: ParamId) -> Result<Tensor> {
        let [rows, columns] = id.shape();
        self.trainable_gradient(id)?.map_or_else(|| Ok(Tensor::zeros(&self.device, DType::F32, rows, columns)?), Ok)
    }

    pub(crate) fn optional_gradient(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.gradient(id)).transpose()
    }

    fn buffer(&self, id: ParamId) -> Result<&FlatBuffer> {
        self.units.get(id.unit).and_then(|unit| unit.get(&id.buffer)).ok_or_else(|| no_such_unit(id.unit))
    }
}
