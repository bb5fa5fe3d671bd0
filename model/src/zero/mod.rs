//! Data parallelism with sharded state: ZeRO 1 to 3 (FSDP), optionally replicated (HSDP).
//!
//! Each unit's parameters lie in a few flat buffers, which are split evenly over the ranks of the shard group. Weights
//! are all-gathered before a pass reads them, and gradients are reduce-scattered after a backward pass has added to
//! them.

mod access;
mod all_gather;
mod block_scaled;
mod flat_buffer;
mod fp8_all_gather;
mod fsdp_prefetch;
mod gradient_sync;
mod load_and_save;
mod noise;
mod ownership;
mod reduce_scatter;
mod replicated;
mod tensor_scaled;
mod unsharded_gradients;

use std::collections::BTreeMap;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::{DType, Device, Tensor};

use self::flat_buffer::FlatBuffer;
pub(crate) use self::flat_buffer::ShardUpdate;
pub(crate) use self::fp8_all_gather::WeightUse;
pub(crate) use self::ownership::Ownership;
pub use self::ownership::Stored;
use crate::error::{Error, Result};
use crate::options::StageOptions;
use crate::params::{BufferKey, Kind, ParamId, ParamLayout};

/// One rank's shard of a model's weights and gradients, by unit: the embedding, each layer, and the final norm with the
/// head.
///
/// A method that takes `&mut self` is collective: all ranks call it, in one order.
pub struct ShardedParams {
    device: Device,
    mesh: Mesh,
    precision: DType,
    /// The flat buffers of each unit of the model. The units of other pipeline stages have none.
    units: Vec<Unit>,
    /// The pipeline ranks of the embedding and of the head that is tied to it, if they differ and this is one of them.
    /// Both hold unit 0.
    tied_stages: Option<[usize; 2]>,
    /// The unit whose gradient reduction started last.
    reducing: Option<usize>,
}

type Unit = BTreeMap<BufferKey, FlatBuffer>;

/// Identifies a flat buffer within the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BufferId {
    pub unit: usize,
    pub key: BufferKey,
}

impl ShardedParams {
    /// Allocates this rank's shards. The weights are unspecified until they are initialized or loaded.
    pub(crate) fn new(
        layout: &ParamLayout,
        tied: bool,
        device: &Device,
        mesh: &Mesh,
        options: &StageOptions,
    ) -> Result<Self> {
        let stage = mesh.group(Axis::Pp).rank();
        let replicas = mesh.group(Axis::Replicas);
        let ends = [0, layout.units.len() - 1].map(|unit| options.holder(unit));
        let tied_stages = (tied && ends[0] != ends[1] && ends.contains(&stage)).then_some(ends);
        let expert_shard = (!layout.routers.is_empty()).then(|| mesh.expert_shard()).transpose()?;
        let group = |kind| expert_shard.as_ref().filter(|_| kind == Kind::Experts).unwrap_or(mesh.shard());
        let units = layout.units.iter().enumerate().map(|(unit, buffers)| {
            let runs_here = options.holder(unit) == stage;
            // Replicas own the units in turn, so that each has a part of a checkpoint to write.
            let owns = runs_here && unit % replicas.size() == replicas.rank();
            let held = buffers.iter().filter(|_| runs_here || (unit == 0 && tied_stages.is_some()));
            held.map(|(&key, layout)| {
                Ok((key, FlatBuffer::new((key, layout), group(key.kind), owns, device, mesh, options)?))
            })
            .collect()
        });
        Ok(Self {
            units: units.collect::<Result<_>>()?,
            device: device.clone(),
            mesh: mesh.clone(),
            precision: options.precision,
            tied_stages,
            reducing: None,
        })
    }

    /// The number of units in the whole model.
    pub fn units(&self) -> usize {
        self.units.len()
    }

    /// The ranks that share the model.
    pub(crate) fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The dtype of matrices and activations.
    pub(crate) fn precision(&self) -> DType {
        self.precision
    }

    /// The flat buffers that need optimizer state, each with this rank's shard of it.
    pub(crate) fn trainable_buffers(&self) -> impl Iterator<Item = (BufferId, &Ownership)> {
        self.units.iter().enumerate().flat_map(|(unit, buffers)| {
            trainable(buffers).map(move |(key, buffer)| (BufferId { unit, key }, &buffer.ownership))
        })
    }

    /// This rank's shard of one trainable buffer, for an update across buffers. [`Self::update_weights`] must follow.
    pub(crate) fn open_for_update(&mut self, id: BufferId) -> Result<ShardUpdate> {
        self.unit_mut(id.unit)?.get_mut(&id.key).ok_or_else(|| no_such_unit(id.unit))?.open_for_update()
    }

    /// Calls `update` on this rank's shard of each trainable buffer, and clears the gradients.
    ///
    /// The all-gather of the first unit's new weights overlaps the update of the other units. Each other unit is
    /// prefetched in the next forward pass.
    pub(crate) fn update_weights(&mut self, mut update: impl FnMut(BufferId, ShardUpdate) -> Result<()>) -> Result<()> {
        let first_held = self.units.iter().position(|buffers| !buffers.is_empty());
        for (unit, buffers) in self.units.iter_mut().enumerate() {
            for (key, buffer) in trainable_mut(buffers) {
                update(BufferId { unit, key }, buffer.open_for_update()?)?;
                buffer.gradients_mut()?.clear();
            }
            if Some(unit) == first_held {
                let mut plain = buffers.values_mut().filter(|buffer| buffer.fp8.is_none());
                plain.try_for_each(|buffer| buffer.weights.prefetch())?;
            }
        }
        quantize_shards(self.units.iter_mut().flat_map(trainable_mut).map(|(_, buffer)| buffer))
    }

    /// Adds `delta` to the f32 vector `id`, outside the optimizer, unless it is frozen or on another pipeline stage.
    pub(crate) fn add_to_vector(&mut self, id: ParamId, delta: &Tensor) -> Result<()> {
        let buffer = self.units[id.unit].get_mut(&id.buffer).filter(|_| !id.buffer.frozen);
        buffer.map_or(Ok(()), |buffer| buffer.add_to_vector(id, delta))
    }

    fn unit_mut(&mut self, unit: usize) -> Result<&mut Unit> {
        self.units.get_mut(unit).ok_or_else(|| no_such_unit(unit))
    }
}

/// The buffers of a unit that are not frozen.
fn trainable(unit: &Unit) -> impl Iterator<Item = (BufferKey, &FlatBuffer)> {
    unit.iter().filter(|(key, _)| !key.frozen).map(|(&key, buffer)| (key, buffer))
}

fn trainable_mut(unit: &mut Unit) -> impl DoubleEndedIterator<Item = (BufferKey, &mut FlatBuffer)> {
    unit.iter_mut().filter(|(key, _)| !key.frozen).map(|(&key, buffer)| (key, buffer))
}

/// Brings the FP8 copies of `buffers` up to date with their weights.
///
/// It takes two rounds, so that the all-reduce of each buffer's scales overlaps the work on the others.
fn quantize_shards<'a>(buffers: impl Iterator<Item = &'a mut FlatBuffer>) -> Result<()> {
    let mut copies: Vec<_> = buffers.filter_map(|buffer| buffer.fp8.as_mut()).collect();
    copies.iter_mut().try_for_each(|fp8| fp8.start_scales())?;
    copies.iter_mut().try_for_each(|fp8| fp8.quantize())
}

fn no_such_unit(unit: usize) -> Error {
    Error::Misuse(format!("this rank does not hold unit {unit}"))
}
