//! State that training measures rather than learns: FP8 amax histories and the experts' loads.
//!
//! It is small, so every rank has all of it, and it depends on no layout.

mod amax_history;
mod expert_load;

use primus_rt_collectives::Group;
use primus_rt_kernels::quantize::Quantizer;
use primus_rt_kernels::{Device, Tensor};

use self::amax_history::DelayedScaling;
pub use self::amax_history::{Saturation, Statistics};
pub use self::expert_load::ExpertLoad;
pub(crate) use self::expert_load::ExpertLoads;
use crate::error::{Error, Result};
use crate::options::{Purpose, StageOptions};
use crate::params::{AmaxId, ParamId, ParamLayout};

/// What the running statistics measured in one step, over all ranks.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepEnd {
    /// Present under delayed scaling.
    pub saturation: Option<Saturation>,
    /// How evenly the tokens were routed. Present if the model has experts.
    pub experts: Option<ExpertLoad>,
}

/// The running statistics of a model, which passes add to and the end of a step sums over all ranks.
pub struct RunningStats {
    delayed_scaling: Option<DelayedScaling>,
    expert_loads: Option<ExpertLoads>,
}

impl RunningStats {
    pub(crate) fn new(layout: &ParamLayout, device: &Device, options: &StageOptions) -> Result<Self> {
        let routers = if options.purpose == Purpose::Train { &layout.routers[..] } else { &[] };
        Ok(Self {
            delayed_scaling: DelayedScaling::new(&layout.amaxes, device)?,
            expert_loads: ExpertLoads::new(routers, options.balancing, device)?,
        })
    }

    /// The statistics that a checkpoint must hold. They are the same on all ranks.
    pub fn snapshot(&self) -> Statistics {
        self.delayed_scaling.as_ref().map(DelayedScaling::histories).unwrap_or_default()
    }

    /// Restores the statistics that this model keeps. Any that `statistics` lacks start afresh.
    pub fn restore(&mut self, statistics: &Statistics) -> Result<()> {
        self.delayed_scaling.iter_mut().try_for_each(|scaling| scaling.restore(statistics))
    }

    /// Makes training send each token to experts that follow from its id and position alone; the routers only weigh
    /// them. No rounding then changes a route, so runs can be compared as closely as those of a dense model.
    #[doc(hidden)]
    pub fn pin_routes(&mut self) {
        self.expert_loads.iter_mut().for_each(|loads| loads.pinned = true);
    }

    /// Pins the routes of every micro-batch to those of the first, which must be the largest. Random tokens then load
    /// the experts evenly, and the host has no work to do for it.
    #[doc(hidden)]
    pub fn route_evenly(&mut self) {
        self.expert_loads.iter_mut().for_each(|loads| loads.kept_pins = Some(Default::default()));
    }

    /// The counters of tokens per expert, if the stage trains a model with experts.
    pub(crate) fn expert_loads(&self) -> Option<&ExpertLoads> {
        self.expert_loads.as_ref()
    }

    /// The quantizer of the tensor `id` under delayed scaling. In `training`, it also records the tensor's amax.
    pub(crate) fn quantizer(&self, id: AmaxId, training: bool) -> Result<Quantizer> {
        let scaling = self.delayed_scaling.as_ref().ok_or_else(|| Error::Misuse(format!("{id:?} was not declared")))?;
        scaling.quantizer(id, training)
    }

    /// All-reduces what the step's passes have recorded. It does not wait for the device.
    pub(crate) fn reduce(&self, world: &Group) -> Result<()> {
        self.delayed_scaling.iter().try_for_each(|scaling| scaling.reduce(world))?;
        self.expert_loads.iter().try_for_each(|loads| loads.reduce(world))
    }

    /// What auxiliary-loss-free balancing adds to each router's bias, from the reduced counts.
    pub(crate) fn router_bias_updates(&self) -> Result<Vec<(ParamId, Tensor)>> {
        self.expert_loads.as_ref().map_or(Ok(Vec::new()), ExpertLoads::bias_updates)
    }

    /// Reads the step's statistics back, and resets them for the next. Only a step whose update was `applied` enters
    /// the amax histories. With neither delayed scaling nor experts, it does not wait for the device.
    pub(crate) fn end_step(&mut self, applied: bool) -> Result<StepEnd> {
        Ok(StepEnd {
            saturation: self.delayed_scaling.as_mut().map(|scaling| scaling.end_step(applied)).transpose()?,
            experts: self.expert_loads.as_ref().map(ExpertLoads::end_step).transpose()?,
        })
    }
}
