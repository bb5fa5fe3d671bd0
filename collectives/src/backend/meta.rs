//! The back end of dry runs. It moves nothing, notes how it is used, and can tell a meta device how long it would have
//! waited.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use primus_rt_kernels as kernels;
use primus_rt_kernels::ops::COLLECTIVE_SMS;
use serde::{Deserialize, Serialize};

use super::links::{GroupLinks, Links};
use super::{Backend, InFlight, Label, Work};
use crate::{Axis, Result, lock};

#[derive(Default)]
pub(crate) struct Meta {
    timing: Option<Timing>,
    used: Mutex<Used>,
}

/// How one rank has used one communicator, all-gathers aside.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Used {
    /// The axis of the first collective.
    pub(crate) axis: Option<Axis>,
    pub(crate) all_reduce: bool,
    pub(crate) reduce_scatter: bool,
    /// The ranks that it has sent to or received from.
    pub(crate) peers: BTreeSet<usize>,
}

impl Used {
    fn note(&mut self, label: Label, work: Work) {
        self.axis = self.axis.or(label.axis);
        match work {
            Work::AllReduce(..) => self.all_reduce = true,
            Work::ReduceScatter(_) => self.reduce_scatter = true,
            Work::AllGather(_) => {}
            Work::Exchange { sends, receives } => self.peers.extend(sends.iter().chain(receives).map(|(peer, _)| peer)),
        }
    }
}

struct Timing {
    group: GroupLinks,
    /// The axes that are timed. Collectives along others take no time.
    axes: &'static [Axis],
    /// When the last collective in the group's queue ends, by the device's clock.
    free_at: Arc<Mutex<f64>>,
}

/// A collective on a meta device: how long it runs, and when it ends by that device's clock.
struct Completion {
    device: kernels::Meta,
    seconds: f64,
    /// The share of its time that it takes from the computation that it overlaps.
    interference: f64,
    end: f64,
}

impl Meta {
    /// A back end whose collectives along `axes` take as long as the links of `group` would.
    pub fn timed(group: GroupLinks, axes: &'static [Axis]) -> Self {
        Self { timing: Some(Timing { group, axes, free_at: Arc::default() }), ..Self::default() }
    }
}

impl Backend for Meta {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        lock(&self.used).note(label, work);
        let timing = self.timing.as_ref().filter(|timing| label.axis.is_some_and(|axis| timing.axes.contains(&axis)));
        let Some(Timing { group, free_at, .. }) = timing else { return Ok(None) };
        let kernels::Device::Meta(device) = work.tensors()[0].device() else { return Ok(None) };
        let end = &mut *lock(free_at);
        let seconds = group.seconds(label, work);
        *end = end.max(device.now()) + seconds;
        // The GEMMs of tensor parallelism leave it SMs, for which the device's clock has charged them.
        let sms = if label.axis == Some(Axis::Tp) { 0 } else { group.sms(label, work) };
        let interference = Links::INTERFERENCE * sms as f64 / COLLECTIVE_SMS as f64;
        Ok(Some(Arc::new(Completion { device: device.clone(), seconds, interference, end: *end })))
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Backend>> {
        let timing = self.timing.as_ref().map(|Timing { group, axes, free_at }| Timing {
            group: group.part(members, rank),
            axes,
            free_at: if group.links.has_one_queue { free_at.clone() } else { Arc::default() },
        });
        Ok(Arc::new(Self { timing, ..Self::default() }))
    }

    fn used(&self) -> Used {
        lock(&self.used).clone()
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn network_bytes(&self, label: Label, work: Work) -> usize {
        self.timing.as_ref().map_or(0, |timing| timing.group.network_bytes(label, work))
    }
}

impl InFlight for Completion {
    fn wait(&self) -> Result<()> {
        let now = self.device.now();
        let overlapped = (self.seconds - (self.end - now).max(0.0)).max(0.0);
        self.device.wait_until(self.end.max(now + self.interference * overlapped));
        Ok(())
    }

    fn is_due(&self) -> bool {
        true
    }

    fn has_ended(&self) -> bool {
        true
    }
}
