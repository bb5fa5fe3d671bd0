//! The back end of dry runs. It moves nothing, and can tell a meta device how long it would have waited.

use std::sync::{Arc, Mutex};

use primus_rt_kernels as kernels;

use super::links::GroupLinks;
use super::{Backend, InFlight, Label, Work};
use crate::{Axis, Result, lock};

#[derive(Default)]
pub(crate) struct Meta(Option<Timing>);

struct Timing {
    group: GroupLinks,
    /// The axes that are timed. Collectives along others take no time.
    axes: &'static [Axis],
    /// When the last collective in the group's queue ends, by the device's clock.
    free_at: Arc<Mutex<f64>>,
}

/// A meta device, and when a collective ends by its clock.
struct Completion(kernels::Meta, f64);

impl Meta {
    /// A back end whose collectives along `axes` take as long as the links of `group` would.
    pub fn timed(group: GroupLinks, axes: &'static [Axis]) -> Self {
        Self(Some(Timing { group, axes, free_at: Arc::default() }))
    }
}

impl Backend for Meta {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let timing = self.0.as_ref().filter(|timing| label.axis.is_some_and(|axis| timing.axes.contains(&axis)));
        let Some(Timing { group, free_at, .. }) = timing else { return Ok(None) };
        let kernels::Device::Meta(device) = work.tensors()[0].device() else { return Ok(None) };
        let end = &mut *lock(free_at);
        *end = end.max(device.now()) + group.seconds(label, work);
        Ok(Some(Arc::new(Completion(device.clone(), *end))))
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self(self.0.as_ref().map(|Timing { group, axes, free_at }| Timing {
            group: group.part(members, rank),
            axes,
            free_at: if group.links.has_one_queue { free_at.clone() } else { Arc::default() },
        }))))
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn network_bytes(&self, label: Label, work: Work) -> usize {
        self.0.as_ref().map_or(0, |timing| timing.group.network_bytes(label, work))
    }
}

impl InFlight for Completion {
    fn wait(&self) -> Result<()> {
        self.0.wait_until(self.1);
        Ok(())
    }

    fn is_due(&self) -> bool {
        true
    }

    fn has_ended(&self) -> bool {
        true
    }
}
