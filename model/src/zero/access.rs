//! What a pass asks of the shards: weights when it needs them, and a place for gradients.

use std::collections::BTreeMap;

use primus_rt_collectives::{Axis, Group};
use primus_rt_kernels::ops::{Operand, Quantizer};
use primus_rt_kernels::{Device, Tensor};

use super::{FlatBuffer, ShardedParams, WeightUse, no_such_unit};
use crate::error::{Error, Result};
use crate::options::Fp8Recipe;
use crate::params::{AmaxId, ParamId};
use crate::statistics::ExpertLoads;

impl ShardedParams {
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Present if it trains experts.
    pub(crate) fn loads(&self) -> Option<&ExpertLoads> {
        self.loads.as_ref()
    }

    pub(crate) fn group(&self, axis: Axis) -> &Group {
        self.mesh.group(axis)
    }

    /// Says that a backward through `unit` is done, and whether it was the step's `last`.
    ///
    /// Its reduction runs behind the next unit's backward, after which it is waited for if need be.
    pub(crate) fn reduce(&mut self, unit: usize, last: bool) -> Result<()> {
        if let Some(earlier) = self.reducing.replace(unit) {
            self.unit(earlier)?.try_for_each(|buffer| buffer.gradients_mut()?.advance())?;
        }
        let tied_copy = (self.tie.is_some() && unit + 1 == self.units() && !self.units[unit].is_empty()).then_some(0);
        for unit in [unit].into_iter().chain(tied_copy) {
            self.unit(unit)?.try_for_each(|buffer| buffer.gradients_mut()?.reduce(last))?;
        }
        Ok(())
    }

    pub(crate) fn weight(&self, id: ParamId) -> Result<Tensor> {
        id.view(self.buffer(id)?.weights.whole()?)
    }

    /// A matrix, for quantized products.
    pub(crate) fn operand(&self, id: ParamId, mode: Fp8Recipe, reading: WeightUse) -> Result<Operand> {
        match &self.buffer(id)?.packed {
            Some(packed) => packed.operand(id, reading),
            None => Ok(Operand::new(self.weight(id)?, mode.quantizer())),
        }
    }

    /// The values that those products read, in bf16 and in the matrix's own layout.
    pub(crate) fn rounded(&self, id: ParamId, mode: Fp8Recipe, reading: WeightUse) -> Result<Tensor> {
        match &self.buffer(id)?.packed {
            Some(packed) => packed.decoded(id, reading),
            None if reading == WeightUse::Backward => Ok(mode.quantizer().rounded_down(&self.weight(id)?, None)?),
            None => Ok(mode.quantizer().rounded(&self.weight(id)?)?),
        }
    }

    pub(crate) fn quantizer(&self, id: AmaxId, training: bool) -> Result<Quantizer> {
        self.amax.as_ref().ok_or_else(|| Error::Misuse(format!("{id:?} was not declared")))?.quantizer(id, training)
    }

    pub(crate) fn gradient(&self, id: ParamId) -> Result<Tensor> {
        id.view(self.buffer(id)?.gradients()?.open()?)
    }

    pub(crate) fn optional_weight(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.weight(id)).transpose()
    }

    pub(crate) fn optional_gradient(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.gradient(id)).transpose()
    }

    fn buffer(&self, id: ParamId) -> Result<&FlatBuffer> {
        self.units.get(id.unit).and_then(|unit| unit.get(&id.kind)).ok_or_else(|| no_such_unit(id.unit))
    }

    pub(super) fn unit(&mut self, unit: usize) -> Result<impl Iterator<Item = &mut FlatBuffer>> {
        self.units.get_mut(unit).map(BTreeMap::values_mut).ok_or_else(|| no_such_unit(unit))
    }
}
