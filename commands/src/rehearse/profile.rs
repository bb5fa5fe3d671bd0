//! Where a rehearsed step's time goes: which collectives the device waits for, and which kernels it runs.

use std::collections::BTreeMap;

use primus_rt_collectives::Rehearsal;
use primus_rt_kernels::{Device, Interval, KernelTime};
use primus_rt_runtime::Result;
use serde::Serialize;

use crate::bench::kernels_as_json;

/// The collectives and kernels of one step. Timing each of them makes that step a little slower.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RehearsalProfile {
    /// Each kind of collective, with the longest waits first.
    pub collectives: Vec<CollectiveTime>,
    /// Each GPU kernel, slowest first.
    #[serde(serialize_with = "kernels_as_json")]
    pub kernels: Vec<KernelTime>,
}

/// The time of a step's collectives of one kind, group and size.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CollectiveTime {
    /// The kind, the group, and about what the rank sends in each.
    pub name: String,
    /// The number of these collectives.
    pub calls: usize,
    /// The time for which they ran.
    pub running_ms: f64,
    /// The time for which the device waited for them in forward passes.
    pub waited_forward_ms: f64,
    /// The time for which it waited in backward passes, and between passes.
    pub waited_elsewhere_ms: f64,
}

impl CollectiveTime {
    /// The time for which the device waited for these collectives.
    pub fn waited_ms(&self) -> f64 {
        self.waited_forward_ms + self.waited_elsewhere_ms
    }
}

impl RehearsalProfile {
    pub(super) fn of(device: &Device, step: impl FnOnce() -> Result<()>) -> Result<Self> {
        let ((), intervals) = device.record(step)?;
        let is_forward = |pass: &&Interval| pass.track == "passes" && pass.name.starts_with("forward");
        let forwards: Vec<_> = intervals.iter().filter(is_forward).collect();
        let (waits, others): (Vec<_>, Vec<_>) = intervals.iter().partition(|span| span.track == Rehearsal::WAITS);
        let mut collectives = BTreeMap::<&str, CollectiveTime>::new();
        for Interval { name, start_ms, end_ms, .. } in waits {
            let time =
                collectives.entry(name).or_insert_with(|| CollectiveTime { name: name.clone(), ..<_>::default() });
            let in_forward = forwards.iter().any(|pass| (pass.start_ms..pass.end_ms).contains(start_ms));
            *(if in_forward { &mut time.waited_forward_ms } else { &mut time.waited_elsewhere_ms }) +=
                end_ms - start_ms;
            time.calls += 1;
        }
        for Interval { name, start_ms, end_ms, .. } in others {
            collectives.entry(name).and_modify(|time| time.running_ms += end_ms - start_ms);
        }
        let mut collectives: Vec<_> = collectives.into_values().collect();
        collectives.sort_by(|a, b| b.waited_ms().total_cmp(&a.waited_ms()));
        Ok(Self { collectives, kernels: KernelTime::totals(intervals) })
    }
}
