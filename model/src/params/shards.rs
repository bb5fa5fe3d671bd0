//! One rank's parameters, gradients and optimizer state.

use std::collections::BTreeMap;

use primus_rt_collectives::{Group, Mesh, Reduce};
use primus_rt_kernels::ops::AdamW;
use primus_rt_kernels::{DType, Device, Tensor};

use super::{Buffer, Kind, ParamId, Parameter, Region};
use crate::error::{Error, Result};
use crate::model::Model;

/// What [`Shards`] are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Weights, gradients and the optimizer's state.
    Train,
    /// Weights alone.
    Evaluate,
}

/// A value that is kept for each element of each parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// The f32 master weights.
    Weights,
    /// AdamW's running mean of the gradient.
    FirstMoment,
    /// AdamW's running mean of its square.
    SecondMoment,
}

/// One rank's share of a model's state under ZeRO 1: whole weights and gradients, and a shard of the rest.
///
/// State is kept by block: the embedding is block 0, then come the layers, and the last is the final norm with the
/// head. Unless it says otherwise, a method that takes `&mut self` is collective: all ranks call it, in one order.
///
/// A step is any number of passes, [`finish_gradients`](Self::finish_gradients) and [`update`](Self::update).
/// None of those waits for the device.
pub struct Shards {
    device: Device,
    group: Group,
    blocks: Vec<BTreeMap<Kind, Buffer>>,
}

impl Shards {
    /// Allocates this rank's share, with matrices in `precision`.
    ///
    /// The moments start at zero. The weights are unspecified until [`initialize`](Self::initialize) or
    /// [`load`](Self::load).
    pub fn new(model: &Model, device: &Device, mesh: &Mesh, precision: DType, purpose: Purpose) -> Result<Self> {
        let mut shards = Self { device: device.clone(), group: mesh.shard().clone(), blocks: Vec::new() };
        for block in &model.layout.blocks {
            let buffers = block.iter().map(|(&kind, layout)| {
                let dtype = if kind == Kind::Matrix { precision } else { DType::F32 };
                Ok((kind, Buffer::new(layout, device, &shards.group, dtype, purpose)?))
            });
            shards.blocks.push(buffers.collect::<Result<_>>()?);
        }
        Ok(shards)
    }

    /// How many blocks there are.
    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    /// Sets the weights to their random starting values, which are the same in every layout.
    pub fn initialize(&mut self, seed: u64) -> Result<()> {
        self.write(State::Weights, |parameter, region| Ok(parameter.init.values(seed, region)))
    }

    /// Sets `state`, asking `values` for each region that this rank holds, a block at a time.
    pub fn load<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        self.write(state, |_, region| values(region))
    }

    /// Every region that this rank holds, in the order of [`read`](Self::read) over all blocks.
    pub fn regions(&self) -> Vec<Region> {
        self.blocks.iter().flat_map(BTreeMap::values).flat_map(Buffer::regions).collect()
    }

    /// This rank's regions of one block, with their `state`. Each element is held by one rank. Not collective.
    pub fn read(&mut self, block: usize, state: State) -> Result<Vec<(Region, Vec<f32>)>> {
        self.collect(block, |buffer| buffer.read(state))
    }

    /// One block's gradients, summed over the ranks and unclipped, as one region per tensor. Call it before the update.
    pub fn whole_gradients(&mut self, block: usize) -> Result<Vec<(Region, Vec<f32>)>> {
        self.collect(block, Buffer::gather_gradients)
    }

    /// Completes the sum of the gradients over the ranks. Returns their squared norm, one f32 on the device.
    pub fn finish_gradients(&mut self) -> Result<Tensor> {
        // Backward passes reduce in this order, so a rank that ran none issues the same collectives as the others.
        (0..self.blocks()).rev().try_for_each(|block| self.reduce(block))?;
        let norm_squared = Tensor::zeros(&self.device, DType::F32, 1, 1)?;
        self.buffers().rev().try_for_each(|buffer| buffer.add_squared_norm(&norm_squared))?;
        Ok(self.group.all_reduce(norm_squared, Reduce::Sum)?.wait()?)
    }

    /// Clips, takes a step and clears the gradients. `norm_squared` comes from [`Self::finish_gradients`]; if it is not
    /// finite, weights and moments stay as they are. The new weights travel while the next pass starts.
    pub fn update(&mut self, adamw: &AdamW, norm_squared: &Tensor) -> Result<()> {
        self.buffers().try_for_each(|buffer| buffer.update(adamw, norm_squared))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Makes a block's weights ready for use.
    pub(crate) fn acquire(&mut self, block: usize) -> Result<()> {
        self.block(block)?.try_for_each(Buffer::settle)
    }

    /// Starts the reduction of a block whose gradients are complete on this rank.
    pub(crate) fn reduce(&mut self, block: usize) -> Result<()> {
        self.block(block)?.try_for_each(Buffer::reduce)
    }

    pub(crate) fn weight(&self, id: ParamId) -> Result<Tensor> {
        id.view(&self.buffer(id)?.weights)
    }

    pub(crate) fn gradient(&self, id: ParamId) -> Result<Tensor> {
        id.view(self.buffer(id)?.open_gradients()?)
    }

    pub(crate) fn optional_weight(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.weight(id)).transpose()
    }

    pub(crate) fn optional_gradient(&self, id: Option<ParamId>) -> Result<Option<Tensor>> {
        id.map(|id| self.gradient(id)).transpose()
    }

    fn write<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Parameter, &Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        if self.device.is_meta() {
            return Ok(());
        }
        self.buffers().try_for_each(|buffer| buffer.write(state, &mut values))
    }

    fn collect<T>(&mut self, block: usize, pieces: impl FnMut(&mut Buffer) -> Result<Vec<T>>) -> Result<Vec<T>> {
        Ok(self.block(block)?.map(pieces).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    fn buffer(&self, id: ParamId) -> Result<&Buffer> {
        self.blocks.get(id.block).and_then(|block| block.get(&id.kind)).ok_or_else(|| no_such_block(id.block))
    }

    fn block(&mut self, block: usize) -> Result<impl Iterator<Item = &mut Buffer>> {
        self.blocks.get_mut(block).map(BTreeMap::values_mut).ok_or_else(|| no_such_block(block))
    }

    fn buffers(&mut self) -> impl DoubleEndedIterator<Item = &mut Buffer> {
        self.blocks.iter_mut().flat_map(BTreeMap::values_mut)
    }
}

fn no_such_block(block: usize) -> Error {
    Error::Misuse(format!("these shards have no block {block}"))
}
