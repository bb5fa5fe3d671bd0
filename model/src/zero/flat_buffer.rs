//! One flat buffer of parameters, with its gradients and this rank's shard of the optimizer's state.

use std::sync::Arc;

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::ops::{self, AdamW, Moments};
use primus_rt_kernels::{DType, Device, Tensor};

use super::all_gather::Weights;
use super::fp8_all_gather::{Fp8Weights, WeightUse};
use super::ownership::Holding;
use super::reduce_scatter::Gradients;
use super::replicated::{self, ReplicatedGrad};
use super::{State, Stored};
use crate::error::{Error, Result};
use crate::options::{Purpose, StageOptions, Zero};
use crate::params::{ALIGNMENT, BufferLayout, Kind, ParamId, Parameter, Region};
use crate::partition::Partition;

/// All tensors here are one row.
pub(super) struct FlatBuffer {
    pub holding: Holding,
    pub weights: Weights,
    /// If there is one, it is gathered instead, and `weights` is only the master shard.
    pub packed: Option<Fp8Weights>,
    /// The shard of the weights at its most exact: that very shard, unless it is rounded and being trained.
    master: Tensor,
    training: Option<Training>,
}

struct Training {
    gradients: Gradients,
    first_moment: Tensor,
    second_moment: Tensor,
}

impl FlatBuffer {
    /// It is sharded among `group`.
    pub fn new(
        (kind, layout): (Kind, &BufferLayout),
        group: &Group,
        speaks_for_replicas: bool,
        device: &Device,
        mesh: &Mesh,
        options: &StageOptions,
    ) -> Result<Self> {
        // Small parameters take too little memory to be worth a collective in every pass.
        let zero = if kind != Kind::Small && group.size() > 1 { options.zero } else { Zero::One };
        let packs = !layout.quantized.is_empty() && group.size() > 1 && options.packs_weights;
        let dtype = if kind == Kind::Small || packs { DType::F32 } else { options.precision };
        let len = layout.elements().div_ceil(group.size()).next_multiple_of(ALIGNMENT);
        let range = group.rank() * len..(group.rank() + 1) * len;
        // For experts, the tensor-parallel ranks are shards rather than copies.
        let tp = if kind == Kind::Experts { Partition::WHOLE } else { Partition::in_group(mesh.group(Axis::Tp)) };

        let weights = Weights::new(device, group, dtype, len, zero != Zero::Three && !packs)?;
        let pack = |mode| Fp8Weights::new(&layout.quantized, mode, weights.shard(), group, zero != Zero::Three);
        let packed = options.fp8.filter(|_| packs).map(pack).transpose()?;
        let zeros = || Tensor::zeros(device, DType::F32, 1, len);
        let training = match options.purpose {
            Purpose::Evaluate => None,
            Purpose::Train => Some(Training {
                gradients: Gradients::new(device, mesh, group, len, zero == Zero::One)?,
                first_moment: zeros()?,
                second_moment: zeros()?,
            }),
        };
        let master = if training.is_some() && dtype != DType::F32 { zeros()? } else { weights.shard().clone() };
        let holding = Holding { layout: Arc::new(layout.clone()), range, tp, speaks_for_replicas };
        Ok(Self { holding, weights, packed, master, training })
    }

    /// What has to be gathered for `reading`.
    pub fn gathered(&mut self, reading: WeightUse) -> impl Iterator<Item = &mut Weights> {
        let plain = self.packed.is_none().then_some(&mut self.weights);
        plain.into_iter().chain(self.packed.iter_mut().flat_map(move |packed| packed.parts(reading)))
    }

    pub fn gradients(&self) -> Result<&Gradients> {
        Ok(&self.training()?.gradients)
    }

    pub fn gradients_mut(&mut self) -> Result<&mut Gradients> {
        self.training.as_mut().map(|training| &mut training.gradients).ok_or_else(cannot_train)
    }

    /// Completes the finished gradients of the pieces that other ranks of `tp` hold too.
    pub fn sum_copies(&self, tp: &Group) -> Result<()> {
        let sum = self.gradients()?.sum()?;
        let shared = self.holding.runs(Parameter::pieces).filter(|&(_, pieces)| pieces < self.holding.tp.of);
        let shared = shared.map(|(range, pieces)| {
            Ok(ReplicatedGrad { gradient: sum.columns(range)?, ranks: self.holding.copies(pieces).collect() })
        });
        replicated::sum(tp, &shared.collect::<Result<Vec<_>>>()?)
    }

    /// Adds the squares of the finished gradients that this rank owns to `total`.
    pub fn add_squared_norm(&self, total: &Tensor) -> Result<()> {
        let sum = self.gradients()?.sum()?;
        let mut owned = self.holding.runs(Parameter::pieces).filter(|&(_, pieces)| self.holding.owns(pieces));
        Ok(owned.try_for_each(|(range, _)| ops::add_sum_of_squares(&sum.columns(range)?, total))?)
    }

    /// Updates the held weights and clears the gradients.
    pub fn update(&mut self, adamw: &AdamW, norm_squared: &Tensor) -> Result<()> {
        let Training { gradients, first_moment, second_moment } = self.training.as_mut().ok_or_else(cannot_train)?;
        let sum = gradients.sum()?;
        self.weights.change(|shard| {
            for (range, decays) in self.holding.runs(|parameter| parameter.decays) {
                let part = |tensor: &Tensor| tensor.columns(range.clone());
                let state = Moments {
                    master: &part(&self.master)?,
                    first: &part(first_moment)?,
                    second: &part(second_moment)?,
                };
                let rounded = (!shard.is(&self.master)).then(|| part(shard)).transpose()?;
                let adamw = AdamW { weight_decay: if decays { adamw.weight_decay } else { 0.0 }, ..*adamw };
                adamw.update(&part(sum)?, norm_squared, &state, rounded.as_ref())?;
            }
            Ok(())
        })?;
        gradients.clear()
    }

    /// Adds `step` to a vector among the small parameters, which are their own master.
    pub fn shift(&mut self, id: ParamId, step: &Tensor) -> Result<()> {
        let (span, held) = (id.span(), &self.holding.range);
        let (start, end) = (span.start.max(held.start), span.end.min(held.end));
        let part = |tensor: &Tensor, origin: usize| tensor.columns(start - origin..end - origin);
        self.weights.change(|shard| {
            if start < end { Ok(ops::add(&part(step, span.start)?, &part(shard, held.start)?)?) } else { Ok(()) }
        })
    }

    pub fn stored(&self, state: State) -> Result<Stored> {
        Ok(Stored { tensor: self.shard(state)?.clone(), holding: self.holding.clone() })
    }

    /// Sets the held pieces of `state` to what `values` gives for each, and the padding to zero.
    pub fn write<E: From<Error>>(
        &mut self,
        state: State,
        values: &mut impl FnMut(&Parameter, &Region) -> Result<Vec<f32>, E>,
    ) -> Result<(), E> {
        let mut stored = vec![0.0; self.holding.range.len()];
        for (parameter, region) in self.holding.held() {
            let values = values(parameter, &region)?;
            if values.len() != region.elements() {
                return Err(Error::Misuse(format!("{} values do not fill {region:?}", values.len())).into());
            }
            parameter.pack(&region, &values, &mut stored, self.holding.range.start);
        }
        Ok(self.upload(state, &stored)?)
    }

    fn upload(&mut self, state: State, stored: &[f32]) -> Result<()> {
        if state != State::Weights {
            return Ok(self.shard(state)?.write_f32(stored)?);
        }
        self.weights.change(|shard| {
            self.master.write_f32(stored)?;
            if shard.is(&self.master) { Ok(()) } else { Ok(ops::copy(&self.master, shard)?) }
        })
    }

    fn shard(&self, state: State) -> Result<&Tensor> {
        Ok(match state {
            State::Weights => &self.master,
            State::FirstMoment => &self.training()?.first_moment,
            State::SecondMoment => &self.training()?.second_moment,
            State::Gradient => self.gradients()?.sum()?,
        })
    }

    fn training(&self) -> Result<&Training> {
        self.training.as_ref().ok_or_else(cannot_train)
    }
}

fn cannot_train() -> Error {
    Error::Misuse("shards made for evaluation cannot train".into())
}
