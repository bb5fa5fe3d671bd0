//! Weights and gradients as regions of whole tensors, which mean the same in every layout.

use std::collections::BTreeMap;

use super::{ShardedParams, Stored, no_such_unit, quantize_shards};
use crate::error::{Error, Result};
use crate::params::{Parameter, Region, State};

impl ShardedParams {
    /// Sets the weights to their random initial values, which are the same in every layout.
    pub fn initialize(&mut self, seed: u64) -> Result<()> {
        self.write(State::Weights, |parameter, region| Ok(parameter.init.values(seed, region)))
    }

    /// Sets the weights or the finished gradients, asking `values` for each region that this rank holds, unit by unit.
    pub fn load<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        self.write(state, |_, region| values(region))
    }

    /// Every region of the weights that this rank owns, in the order of [`read`](Self::read) over all units.
    pub fn regions(&self) -> Vec<Region> {
        let buffers = self.units.iter().flat_map(BTreeMap::values);
        buffers.flat_map(|buffer| buffer.ownership.owned(State::Weights)).map(|(_, region)| region).collect()
    }

    /// The weights or the finished gradients of one unit that this rank owns. It waits for the device.
    pub fn read(&self, unit: usize, state: State) -> Result<Vec<(Region, Vec<f32>)>> {
        let mut pieces = Vec::new();
        for stored in self.stored(unit, state)? {
            pieces.extend(stored.read()?);
        }
        Ok(pieces)
    }

    /// The tensors that [`read`](Self::read) would copy from the device.
    pub fn stored(&self, unit: usize, state: State) -> Result<Vec<Stored>> {
        let mut stored = Vec::new();
        for (key, buffer) in self.units.get(unit).ok_or_else(|| no_such_unit(unit))? {
            if state == State::Weights || !key.frozen {
                stored.extend(buffer.ownership.stored(state, buffer.shard(state)?));
            }
        }
        Ok(stored)
    }

    /// As [`stored`](Self::stored) for the weights, but without the frozen ones.
    pub fn trainable_weights(&self, unit: usize) -> Result<Vec<Stored>> {
        let mut stored = Vec::new();
        for buffer in self.units.get(unit).ok_or_else(|| no_such_unit(unit))?.values() {
            // The regions that train are those with a gradient.
            stored.extend(buffer.ownership.stored(State::Gradient, buffer.shard(State::Weights)?));
        }
        Ok(stored)
    }

    /// The weights of every region that this rank holds, owned or not.
    #[cfg(test)]
    pub(crate) fn held_weights(&self) -> Result<Vec<(Region, Vec<f32>)>> {
        let mut pieces = Vec::new();
        for buffer in self.units.iter().flat_map(BTreeMap::values) {
            let host = buffer.shard(State::Weights)?.to_f32()?;
            for (parameter, region) in buffer.ownership.held(State::Weights) {
                let values = parameter.unpack(&region, &host, buffer.ownership.range.start);
                pieces.push((region, values));
            }
        }
        Ok(pieces)
    }

    fn write<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Parameter, &Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        if self.device.is_meta() {
            return Ok(());
        }
        for (key, buffer) in self.units.iter_mut().flatten() {
            if state == State::Weights || !key.frozen {
                let shard = buffer.ownership.pack(state, &mut values)?;
                buffer.write(state, &shard)?;
            }
        }
        if state == State::Weights {
            quantize_shards(self.units.iter_mut().flat_map(BTreeMap::values_mut))?;
        }
        Ok(())
    }
}
