//! `bench collectives`: the bus bandwidth of each group, collective and size.

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use primus_rt_collectives::{Axis, Failure, Group, Mesh, Reduce, Result};
use primus_rt_kernels::{DType, Device, Tensor};
use serde::Serialize;

use crate::failure::Classified;

pub(super) const CASE: &str = "collectives";

/// The default sizes in bytes, from latency-bound to bandwidth-bound. The CPU takes the first two.
const SIZES: [usize; 4] = [1 << 14, 1 << 20, 1 << 24, 1 << 28];
/// Each figure is the mean of as many calls as fit in this time, within limits.
const SPAN: Duration = Duration::from_millis(100);
const MOST_CALLS: u32 = 50;

/// Runs a collective on a tensor that has a row for each rank of the group.
type Call = fn(&Group, Tensor) -> Result<()>;

const COLLECTIVES: [(&str, Call); 4] = [
    ("all-reduce", |group, tensor| group.all_reduce(tensor, Reduce::Sum)?.wait().map(drop)),
    ("reduce-scatter", |group, tensor| group.reduce_scatter(tensor)?.wait().map(drop)),
    ("all-gather", |group, tensor| group.all_gather(tensor)?.wait().map(drop)),
    ("all-to-all", |group, tensor| {
        group.exchange(rows_of(&tensor)?, rows_of(&tensor.empty_like()?)?)?.wait().map(drop)
    }),
];

#[derive(Serialize)]
pub(super) struct Timing {
    case: &'static str,
    /// The axes that have these members.
    groups: Vec<&'static str>,
    ranks: usize,
    collective: &'static str,
    /// The size of a rank's whole tensor.
    bytes: usize,
    ms: f64,
    /// Bus bandwidth: the bytes per second that a rank would send round a ring, which makes all collectives comparable
    /// with the speed of a link.
    bus_bytes_per_s: f64,
}

impl Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, collective, ms, .. } = self;
        let size = HumanBytes(self.bytes as u64).to_string();
        let speed = self.bus_bytes_per_s / 1e9;
        write!(f, "{collective:14} {size:>11} {ms:10.3} ms {speed:8.2} GB/s  {ranks} ranks: {}", self.groups.join(", "))
    }
}

/// Calls `report` with each figure as it is measured, on every rank. All groups of an axis run at once, as in training.
pub(super) fn measure(
    mesh: &Mesh,
    device: &Device,
    sizes: &[usize],
    mut report: impl FnMut(Timing) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let sizes = if sizes.is_empty() { &SIZES[..if device.is_cpu() { 2 } else { SIZES.len() }] } else { sizes };
    for (group, names) in distinct_groups(mesh).classified()? {
        for (collective, call) in COLLECTIVES {
            for &bytes in sizes {
                let ranks = group.size();
                let width = DType::F32.size();
                let tensor = Tensor::zeros(device, DType::F32, ranks, bytes.div_ceil(ranks * width)).classified()?;
                let (seconds, sent) = time(mesh.world(), group, call, &tensor).classified()?;
                let groups = names.clone();
                let bytes = tensor.len() * width;
                let bus_bytes_per_s = sent as f64 / seconds;
                report(Timing { case: CASE, groups, ranks, collective, bytes, ms: seconds * 1e3, bus_bytes_per_s })?;
            }
        }
    }
    Ok(())
}

/// The process groups of several ranks, each with the names of all the axes that have the same members.
fn distinct_groups(mesh: &Mesh) -> Result<Vec<(&Group, Vec<&'static str>)>> {
    let mut distinct: Vec<(_, (_, Vec<_>))> = Vec::new();
    let groups = [mesh.world()].into_iter().chain(Axis::ALL.iter().map(|&axis| mesh.group(axis)));
    for group in groups.filter(|group| group.size() > 1) {
        let members = group.all_gather_values(&mesh.world().rank())?;
        match distinct.iter_mut().find(|(known, _)| *known == members) {
            Some((_, (_, names))) => names.push(group.name()),
            None => distinct.push((members, (group, vec![group.name()]))),
        }
    }
    Ok(distinct.into_iter().map(|(_, named)| named).collect())
}

fn rows_of(tensor: &Tensor) -> Result<Vec<(usize, Tensor)>> {
    (0..tensor.height()).map(|peer| Ok((peer, tensor.rows(peer..peer + 1)?))).collect()
}

/// The seconds that a call takes the slowest rank, and the bytes that it sends.
fn time(world: &Group, group: &Group, call: Call, tensor: &Tensor) -> Result<(f64, u64)> {
    let mean_of = |calls: u32| -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call(group, tensor.clone()))?;
        tensor.device().synchronize()?;
        let seconds = world.all_gather_values(&start.elapsed().as_secs_f64())?;
        Ok(seconds.into_iter().fold(0.0, f64::max) / f64::from(calls))
    };
    // The first call also connects the ranks.
    let before = group.traffic().bytes;
    call(group, tensor.clone())?;
    let sent = group.traffic().bytes - before;
    let calls = (SPAN.as_secs_f64() / mean_of(1)?) as u32;
    Ok((mean_of(calls.clamp(2, MOST_CALLS))?, sent))
}
