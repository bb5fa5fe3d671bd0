//! One flat buffer of parameters, with its gradients and this rank's shard of the optimizer's state.

use std::ops::Range;

use primus_rt_collectives::{Group, Pending};
use primus_rt_kernels::ops::{self, AdamW, Moments};
use primus_rt_kernels::{DType, Device, Tensor};

use super::{ALIGNMENT, BufferLayout, Parameter, Purpose, Region, State};
use crate::error::{Error, Result};

/// All tensors here are one row. Collectives work in place, so a shard is a view and one rank copies nothing.
pub(super) struct Buffer {
    layout: BufferLayout,
    group: Group,
    /// The part that this rank updates.
    held: Range<usize>,
    pub weights: Tensor,
    /// The held weights at their most exact: a view of `weights`, unless those are rounded and being trained.
    master: Tensor,
    training: Option<Training>,
    /// A gather of the weights or a reduction of the gradients. The two never overlap.
    in_flight: Option<Pending<Tensor>>,
}

struct Training {
    gradients: Tensor,
    /// Whether the held gradients are, or are on their way to being, the sum over all ranks.
    reduced: bool,
    first_moment: Tensor,
    second_moment: Tensor,
}

impl Buffer {
    pub fn new(layout: &BufferLayout, device: &Device, group: &Group, dtype: DType, purpose: Purpose) -> Result<Self> {
        let shard_len = layout.elements().div_ceil(group.size()).next_multiple_of(ALIGNMENT);
        let held = group.rank() * shard_len..(group.rank() + 1) * shard_len;
        let weights = Tensor::empty(device, dtype, 1, shard_len * group.size())?;
        let zeros = |len| Tensor::zeros(device, DType::F32, 1, len);
        let training = match purpose {
            Purpose::Evaluate => None,
            Purpose::Train => Some(Training {
                gradients: zeros(weights.len())?,
                reduced: false,
                first_moment: zeros(shard_len)?,
                second_moment: zeros(shard_len)?,
            }),
        };
        let master = match training {
            Some(_) if dtype != DType::F32 => Tensor::empty(device, DType::F32, 1, shard_len)?,
            _ => weights.columns(held.clone())?,
        };
        Ok(Self { layout: layout.clone(), group: group.clone(), held, weights, master, training, in_flight: None })
    }

    /// The whole gradients, for a pass to add to.
    pub fn open_gradients(&self) -> Result<&Tensor> {
        match self.training()? {
            Training { gradients, reduced: false, .. } => Ok(gradients),
            _ => Err(Error::Misuse("a pass ran between the step's last one and the update".into())),
        }
    }

    /// Makes later work on the device wait for the collective in flight.
    pub fn settle(&mut self) -> Result<()> {
        self.in_flight.take().map(Pending::wait).transpose()?;
        Ok(())
    }

    /// Starts summing the gradients into their holders, unless this step has done so.
    pub fn reduce(&mut self) -> Result<()> {
        if !self.training()?.reduced {
            self.settle()?;
            self.in_flight = Some(self.group.reduce_scatter(self.training()?.gradients.clone())?);
            self.training.iter_mut().for_each(|training| training.reduced = true);
        }
        Ok(())
    }

    /// Adds this rank's share of the squared norm of the reduced gradients to `total`.
    pub fn add_squared_norm(&mut self, total: &Tensor) -> Result<()> {
        self.settle()?;
        Ok(ops::add_sum_of_squares(&self.training()?.gradients.columns(self.held.clone())?, total)?)
    }

    /// Updates the held weights, clears the gradients and starts gathering the new weights.
    pub fn update(&mut self, adamw: &AdamW, norm_squared: &Tensor) -> Result<()> {
        self.settle()?;
        let Training { gradients, reduced: true, first_moment, second_moment } = self.training()? else {
            return Err(Error::Misuse("an update came before its gradients were finished".into()));
        };
        for (range, decays) in self.layout.decay_ranges(&self.held) {
            let in_shard = |tensor: &Tensor| tensor.columns(range.start - self.held.start..range.end - self.held.start);
            let (master, first, second) =
                (&in_shard(&self.master)?, &in_shard(first_moment)?, &in_shard(second_moment)?);
            let rounded = self.has_own_master().then(|| self.weights.columns(range.clone())).transpose()?;
            let adamw = AdamW { weight_decay: if decays { adamw.weight_decay } else { 0.0 }, ..*adamw };
            let state = Moments { master, first, second };
            adamw.update(&gradients.columns(range)?, norm_squared, &state, rounded.as_ref())?;
        }
        gradients.zero()?;
        self.training.iter_mut().for_each(|training| training.reduced = false);
        self.gather()
    }

    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.layout.regions(&self.held).map(|(_, region)| region)
    }

    /// The held pieces of `state`.
    pub fn read(&mut self, state: State) -> Result<Vec<(Region, Vec<f32>)>> {
        self.settle()?;
        self.unpack(self.shard(state)?, &self.held)
    }

    /// Every parameter's whole, reduced gradient.
    pub fn gather_gradients(&mut self) -> Result<Vec<(Region, Vec<f32>)>> {
        self.reduce()?;
        self.settle()?;
        let whole = self.group.all_gather(self.training()?.gradients.clone())?.wait()?;
        self.unpack(&whole, &(0..whole.len()))
    }

    /// Sets the held pieces of `state` to what `values` gives for each, and the padding to zero.
    pub fn write<E: From<Error>>(
        &mut self,
        state: State,
        values: &mut impl FnMut(&Parameter, &Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        let mut stored = vec![0.0; self.held.len()];
        for (parameter, region) in self.layout.regions(&self.held) {
            let values = values(parameter, &region)?;
            if values.len() != region.elements() {
                return Err(Error::Misuse(format!("{} values do not fill {region:?}", values.len())).into());
            }
            parameter.pack(&region, &values, &mut stored, self.held.start);
        }
        Ok(self.upload(state, &stored)?)
    }

    fn upload(&mut self, state: State, stored: &[f32]) -> Result<()> {
        self.settle()?;
        self.shard(state)?.write_f32(stored)?;
        if state != State::Weights {
            return Ok(());
        }
        if self.has_own_master() {
            ops::copy(&self.master, &self.weights.columns(self.held.clone())?)?;
        }
        self.gather()
    }

    fn unpack(&self, tensor: &Tensor, part: &Range<usize>) -> Result<Vec<(Region, Vec<f32>)>> {
        let stored = tensor.to_f32()?;
        let pieces = self.layout.regions(part).map(|(parameter, region)| {
            let values = parameter.unpack(&region, &stored, part.start);
            (region, values)
        });
        Ok(pieces.collect())
    }

    fn gather(&mut self) -> Result<()> {
        self.in_flight = Some(self.group.all_gather(self.weights.clone())?);
        Ok(())
    }

    fn has_own_master(&self) -> bool {
        !self.master.shares_buffer_with(&self.weights)
    }

    fn shard(&self, state: State) -> Result<&Tensor> {
        Ok(match state {
            State::Weights => &self.master,
            State::FirstMoment => &self.training()?.first_moment,
            State::SecondMoment => &self.training()?.second_moment,
        })
    }

    fn training(&self) -> Result<&Training> {
        self.training.as_ref().ok_or_else(|| Error::Misuse("shards made for evaluation cannot train".into()))
    }
}
