//! What a pass asks of the shards: weights when it needs them, and a place for gradients.

use std::collections::BTreeMap;

use primus_rt_collectives::{Axis, Group};
use primus_rt_kernels::ops::{Operand, Quantizer};
use primus_rt_kernels::{Device, Tensor};

use super::{ShardedParams, no_such_block};
use crate::error::{Error, Result};
use crate::options::Fp8Recipe;
use crate::params::loads::Loads;
use crate::params::weights::Weights;
use crate::params::{AmaxId, Buffer, ParamId, Reading};

impl ShardedParams {
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Present if it trains experts.
    pub(crate) fn loads(&self) -> Option<&Loads> {
        self.loads.as_ref()
    }

    pub(crate) fn group(&self, axis: Axis) -> &Group {
        self.mesh.group(axis)
    }

    /// Makes the weights of the blocks `now` ready, and fetches those of `next` behind their use. ZeRO 3 frees the rest.
    pub(crate) fn focus(&mut self, now: (&[usize], Reading), next: (&[usize], Reading)) -> Result<()> {
        let others =
            self.blocks.iter_mut().enumerate().filter(|(block, _)| !now.0.contains(block) && !next.0.contains(block));
        let others = others.flat_map(|(_, buffers)| buffers.values_mut());
        others.flat_map(|buffer| buffer.gathered(Reading::Both)).for_each(Weights::release);
        self.gather(now, Weights::acquire)?;
        self.gather(next, Weights::prefetch)
    }

    /// Frees what ZeRO 3 has gathered, as a pass through other blocks would.
    pub fn release(&mut self) -> Result<()> {
        self.focus((&[], Reading::Both), (&[], Reading::Both))
    }

    /// Says that a backward through `block` is done, and whether it was the step's `last`.
    ///
    /// Its reduction runs behind the next block's backward, after which it is waited for if need be.
    pub(crate) fn reduce(&mut self, block: usize, last: bool) -> Result<()> {
        if let Some(earlier) = self.reducing.replace(block) {
            self.block(earlier)?.try_for_each(|buffer| buffer.gradients_mut()?.advance())?;
        }
        let tied_copy =
            (self.tie.is_some() && block + 1 == self.blocks() && !self.blocks[block].is_empty()).then_some(0);
        for block in [block].into_iter().chain(tied_copy) {
            self.block(block)?.try_for_each(|buffer| buffer.gradients_mut()?.reduce(last))?;
        }
        Ok(())
    }

    pub(crate) fn weight(&self, id: ParamId) -> Result<Tensor> {
        id.view(self.buffer(id)?.weights.whole()?)
    }

    /// A matrix, for quantized products.
    pub(crate) fn operand(&self, id: ParamId, mode: Fp8Recipe, reading: Reading) -> Result<Operand> {
        match &self.buffer(id)?.packed {
            Some(packed) => packed.operand(id, reading),
            None => Ok(Operand::new(self.weight(id)?, mode.quantizer())),
        }
    }

    /// The values that those products read, in bf16 and in the matrix's own layout.
    pub(crate) fn rounded(&self, id: ParamId, mode: Fp8Recipe, reading: Reading) -> Result<Tensor> {
        match &self.buffer(id)?.packed {
            Some(packed) => packed.decoded(id, reading),
            None if reading == Reading::Backward => Ok(mode.quantizer().rounded_down(&self.weight(id)?, None)?),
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

    fn gather(&mut self, (blocks, reading): (&[usize], Reading), how: fn(&mut Weights) -> Result<()>) -> Result<()> {
        blocks
            .iter()
            .try_for_each(|&block| self.block(block)?.flat_map(|buffer| buffer.gathered(reading)).try_for_each(how))
    }

    fn buffer(&self, id: ParamId) -> Result<&Buffer> {
        self.blocks.get(id.block).and_then(|block| block.get(&id.kind)).ok_or_else(|| no_such_block(id.block))
    }

    fn block(&mut self, block: usize) -> Result<impl Iterator<Item = &mut Buffer>> {
        self.blocks.get_mut(block).map(BTreeMap::values_mut).ok_or_else(|| no_such_block(block))
    }
}
