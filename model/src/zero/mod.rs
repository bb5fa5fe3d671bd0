//! One rank's parameters, gradients and optimizer state.

mod access;
mod all_gather;
mod flat_buffer;
mod fp8_all_gather;
mod fsdp_prefetch;
mod ownership;
mod reduce_scatter;
mod replicated;

use std::collections::BTreeMap;

use primus_rt_collectives::{Axis, Mesh, Reduce};
use primus_rt_kernels::ops::AdamW;
use primus_rt_kernels::{DType, Device, Tensor};

use self::all_gather::Weights;
use self::flat_buffer::FlatBuffer;
use self::fp8_all_gather::Fp8Weights;
pub(crate) use self::fp8_all_gather::WeightUse;
pub use self::ownership::Stored;
use self::replicated::ReplicatedGrad;
use crate::error::{Error, Result};
use crate::options::{Purpose, StageOptions};
use crate::params::{Kind, ParamLayout, Parameter, Region};
use crate::statistics::{DelayedScaling, ExpertLoad, ExpertLoads, Statistics};

/// How many elements of a tied embedding's gradient change stages at once. It bounds the memory for those that arrive.
const TIE_PIECE: usize = 1 << 24;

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
    /// The step's unclipped gradient, from [`ShardedParams::finish_gradients`] until the update.
    Gradient,
}

/// What a step has met, over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepEnd {
    /// How many tensors outgrew their FP8 scale, where scales come from earlier steps.
    pub saturated_tensors: Option<u64>,
    /// Present if the model has experts.
    pub experts: Option<ExpertLoad>,
}

/// One rank's share of a model's state, by unit: the embedding, each layer, and the final norm with the head.
///
/// Several ranks may *hold* an element, always with the same bits, and exactly one rank of the world *owns* it.
/// A method that takes `&mut self` is collective: all ranks call it, in one order.
///
/// A step is any number of passes, [`finish_gradients`](Self::finish_gradients), [`update`](Self::update) and
/// [`end_step`](Self::end_step). Only the last may wait for the device.
pub struct ShardedParams {
    device: Device,
    mesh: Mesh,
    /// Empty for the units of other stages.
    units: Vec<BTreeMap<Kind, FlatBuffer>>,
    /// The two pipeline ranks that hold unit 0, if this is one: the embedding's, and a tied head's.
    tie: Option<[usize; 2]>,
    /// The unit whose reduction started last.
    reducing: Option<usize>,
    amax: Option<DelayedScaling>,
    loads: Option<ExpertLoads>,
}

impl ShardedParams {
    /// The moments start at zero. The weights are unspecified until they are initialized or loaded.
    pub(crate) fn new(
        layout: &ParamLayout,
        tied: bool,
        device: &Device,
        mesh: &Mesh,
        options: &StageOptions,
    ) -> Result<Self> {
        let (stage, replicas) = (mesh.group(Axis::Pp).rank(), mesh.group(Axis::Replicas));
        let ends = [0, layout.units.len() - 1].map(|unit| options.holder(unit));
        let tie = (tied && ends[0] != ends[1] && ends.contains(&stage)).then_some(ends);
        let expert_shard = (!layout.routers.is_empty()).then(|| mesh.expert_shard()).transpose()?;
        let group = |kind| expert_shard.as_ref().filter(|_| kind == Kind::Experts).unwrap_or(mesh.shard());
        let routers = if options.purpose == Purpose::Train { &layout.routers[..] } else { &[] };
        let units = layout.units.iter().enumerate().map(|(unit, buffers)| {
            let runs_here = options.holder(unit) == stage;
            // Replicas take turns, so that each has a part of a checkpoint to write.
            let speaks = runs_here && unit % replicas.size() == replicas.rank();
            let held = buffers.iter().filter(|_| runs_here || (unit == 0 && tie.is_some()));
            held.map(|(&kind, layout)| {
                Ok((kind, FlatBuffer::new((kind, layout), group(kind), speaks, device, mesh, options)?))
            })
            .collect()
        });
        Ok(Self {
            units: units.collect::<Result<_>>()?,
            device: device.clone(),
            mesh: mesh.clone(),
            tie,
            reducing: None,
            amax: DelayedScaling::new(&layout.amaxes, device)?,
            loads: ExpertLoads::new(routers, options.balancing, device)?,
        })
    }

    /// How many units the whole model has.
    pub fn units(&self) -> usize {
        self.units.len()
    }

    /// Sets the weights to their random starting values, which are the same in every layout.
    pub fn initialize(&mut self, seed: u64) -> Result<()> {
        self.write(State::Weights, |parameter, region| Ok(parameter.init.values(seed, region)))
    }

    /// Sets `state`, asking `values` for each region that this rank holds, a unit at a time.
    pub fn load<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        self.write(state, |_, region| values(region))
    }

    /// Every region that this rank owns, in the order of [`read`](Self::read) over all units.
    pub fn regions(&self) -> Vec<Region> {
        self.buffers().flat_map(|buffer| buffer.holding.owned()).map(|(_, region)| region).collect()
    }

    /// The regions of one unit that this rank owns, with their `state`. It waits for the device.
    pub fn read(&self, unit: usize, state: State) -> Result<Vec<(Region, Vec<f32>)>> {
        let mut pieces = Vec::new();
        for stored in self.stored(unit, state)? {
            pieces.extend(stored.unpack(&stored.tensor().to_f32()?));
        }
        Ok(pieces)
    }

    /// The tensors that [`read`](Self::read) would copy from the device.
    pub fn stored(&self, unit: usize, state: State) -> Result<Vec<Stored>> {
        let buffers = self.units.get(unit).ok_or_else(|| no_such_unit(unit))?.values();
        buffers.filter(|buffer| buffer.holding.owned().next().is_some()).map(|buffer| buffer.stored(state)).collect()
    }

    /// Completes the sum of the gradients over the ranks. Returns their squared norm, one f32 on the device.
    pub fn finish_gradients(&mut self) -> Result<Tensor> {
        (0..self.units()).rev().try_for_each(|unit| self.reduce(unit, true))?;
        self.buffers_mut().rev().try_for_each(|buffer| buffer.gradients_mut()?.finish())?;
        self.buffers().try_for_each(|buffer| buffer.sum_copies(self.mesh.group(Axis::Tp)))?;
        self.tie.map(|stages| self.sum_tied(stages)).transpose()?;
        self.amax.iter().try_for_each(|amax| amax.reduce(self.mesh.world()))?;
        self.loads.iter().try_for_each(|loads| loads.reduce(self.mesh.world()))?;

        let norm_squared = Tensor::zeros(&self.device, DType::F32, 1, 1)?;
        self.buffers().try_for_each(|buffer| buffer.add_squared_norm(&norm_squared))?;
        Ok(self.mesh.world().all_reduce(norm_squared, Reduce::Sum)?.wait()?)
    }

    /// Clips, takes a step and clears the gradients. `norm_squared` comes from [`Self::finish_gradients`]; if it is not
    /// finite, weights and moments stay as they are.
    ///
    /// The first unit's new weights travel behind the rest of it, and each other's behind the unit before it.
    pub fn update(&mut self, adamw: &AdamW, norm_squared: &Tensor) -> Result<()> {
        for (turn, buffers) in self.units.iter_mut().filter(|buffers| !buffers.is_empty()).enumerate() {
            buffers.values_mut().try_for_each(|buffer| buffer.update(adamw, norm_squared))?;
            let first = buffers.values_mut().filter(|buffer| turn == 0 && buffer.packed.is_none());
            first.map(|buffer| &mut buffer.weights).try_for_each(Weights::prefetch)?;
        }
        self.pack()
    }

    /// If the step's update was `applied`, lets its magnitudes set later FP8 scales, and its loads move the routers'
    /// biases. With neither such scales nor experts, it does not wait.
    pub fn end_step(&mut self, applied: bool) -> Result<StepEnd> {
        let steps = self.loads.as_ref().filter(|_| applied).map(ExpertLoads::bias_steps).transpose()?;
        for (bias, step) in steps.into_iter().flatten() {
            self.units[bias.unit].get_mut(&bias.kind).map(|buffer| buffer.shift(bias, &step)).transpose()?;
        }
        Ok(StepEnd {
            saturated_tensors: self.amax.as_mut().map(|amax| amax.end_step(applied)).transpose()?,
            experts: self.loads.as_ref().map(ExpertLoads::take).transpose()?,
        })
    }

    /// From now on, training sends each token to experts that follow from its id and place alone, and the routers only
    /// weigh them. No rounding then changes a choice, so runs can be compared as closely as those of a dense model.
    #[doc(hidden)]
    pub fn pin_routes(&mut self) {
        self.loads.iter_mut().for_each(|loads| loads.pinned = true);
    }

    /// What a checkpoint needs besides the regions. It is the same on all ranks.
    pub fn statistics(&self) -> Statistics {
        self.amax.as_ref().map(DelayedScaling::statistics).unwrap_or_default()
    }

    /// Takes those that this model gathers. Any that are missing start afresh.
    pub fn restore_statistics(&mut self, statistics: &Statistics) -> Result<()> {
        self.amax.iter_mut().try_for_each(|amax| amax.restore(statistics))
    }

    /// The weights of every region that this rank holds, owned or not.
    #[cfg(test)]
    pub(crate) fn held_weights(&self) -> Result<Vec<(Region, Vec<f32>)>> {
        let mut pieces = Vec::new();
        for buffer in self.buffers() {
            let (host, origin) = (buffer.stored(State::Weights)?.tensor().to_f32()?, buffer.holding.range.start);
            pieces
                .extend(buffer.holding.held().map(|(of, region)| (region.clone(), of.unpack(&region, &host, origin))));
        }
        Ok(pieces)
    }

    /// Both stages cut unit 0 alike, so their reduced shards line up.
    fn sum_tied(&self, stages: [usize; 2]) -> Result<()> {
        for buffer in self.units[0].values() {
            let sum = buffer.gradients()?.sum()?;
            for start in (0..sum.len()).step_by(TIE_PIECE) {
                let gradient = sum.columns(start..sum.len().min(start + TIE_PIECE))?;
                replicated::sum(self.mesh.group(Axis::Pp), &[ReplicatedGrad { gradient, ranks: stages.into() }])?;
            }
        }
        Ok(())
    }

    fn write<E: From<Error>>(
        &mut self,
        state: State,
        mut values: impl FnMut(&Parameter, &Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        if self.device.is_meta() {
            return Ok(());
        }
        self.buffers_mut().try_for_each(|buffer| buffer.write(state, &mut values))?;
        if state == State::Weights { Ok(self.pack()?) } else { Ok(()) }
    }

    /// In two rounds, so that each buffer's scales travel behind the work on the others.
    fn pack(&mut self) -> Result<()> {
        self.buffers_mut().flat_map(|buffer| &mut buffer.packed).try_for_each(Fp8Weights::measure)?;
        self.buffers_mut().flat_map(|buffer| &mut buffer.packed).try_for_each(Fp8Weights::encode)
    }

    fn buffers(&self) -> impl Iterator<Item = &FlatBuffer> {
        self.units.iter().flat_map(BTreeMap::values)
    }

    fn buffers_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut FlatBuffer> {
        self.units.iter_mut().flat_map(BTreeMap::values_mut)
    }
}

fn no_such_unit(unit: usize) -> Error {
    Error::Misuse(format!("this rank does not hold unit {unit}"))
}
