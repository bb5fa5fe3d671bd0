//! The back end of dry runs. It moves nothing, and can tell a meta device how long it would have waited.

use std::sync::{Arc, Mutex};

use primus_rt_kernels as kernels;

use super::{Backend, InFlight, Label, Work};
use crate::{Axis, Result, lock};

/// A collective's latency in seconds, for each doubling of its group: within a node, and across nodes.
const INSIDE_LATENCY_S: f64 = 6e-6;
const BETWEEN_LATENCY_S: f64 = 15e-6;
/// The latency of each message of an exchange.
const MESSAGE_S: f64 = 1e-6;
/// The share of a link's rate that collectives reach.
const EFFICIENCY: f64 = 0.8;

/// The interconnect of a simulated job. Rates are what one GPU can send, in bytes per second.
#[derive(Clone, Copy, Debug)]
pub struct Links {
    /// The number of GPUs in a node.
    pub node_size: usize,
    /// The number of nodes in the job.
    pub nodes: usize,
    /// The rate to the other GPUs of the same node.
    pub inside: f64,
    /// Whether one GPU can receive at that whole rate, as through a switch. Otherwise each pair has its own link.
    pub is_switched: bool,
    /// The rate to other nodes.
    pub between: f64,
}

impl Links {
    /// The size of a group, and how many of its ranks share a node. `distance` gives a member's rank minus the first's.
    pub fn spread(&self, size: usize, distance: impl Fn(usize) -> usize) -> [usize; 2] {
        let local = (0..size).take_while(|&member| distance(member) < self.node_size).count();
        // Some of the groups that do not fill a node evenly lie across two, and the others wait for those.
        let straddles = || self.nodes > 1 && !self.node_size.is_multiple_of(distance(size - 1) + distance(1));
        [size, if local == size && size > 1 && straddles() { size.div_ceil(2) } else { local }]
    }

    /// The time of `calls` collectives round a ring of `size` ranks, `local` of them in each node, in which each rank
    /// sends `bytes`. The library runs several rings, so that every member's port to the network is used.
    pub fn ring_seconds(&self, [size, local]: [usize; 2], calls: u64, bytes: u64) -> f64 {
        let across = if local < size { self.between * local as f64 } else { f64::INFINITY };
        let latency = calls as f64 * (size as f64).log2().ceil() * latency([size, local]);
        latency + bytes as f64 / (EFFICIENCY * across.min(self.among(local)))
    }

    /// The seconds to send `bytes` in equal parts to some `peers` in a group of `size` ranks, `local` of them in each
    /// node. If the peers are few, all may be on other nodes.
    pub fn exchange_seconds(&self, [size, local]: [usize; 2], peers: usize, bytes: u64) -> f64 {
        let afar = ((size - local) as f64 / peers.max(1) as f64).min(1.0);
        let per_byte = (afar / self.between).max((1.0 - afar) / self.among(local.min(peers + 1)));
        latency([size, local]) + peers as f64 * MESSAGE_S + bytes as f64 * per_byte / EFFICIENCY
    }

    /// The rate at which a GPU can send to the `local` ranks of its group that are in its node.
    fn among(&self, local: usize) -> f64 {
        match local {
            ..=1 => f64::INFINITY,
            _ if self.is_switched => self.inside,
            _ => self.inside * (local - 1) as f64 / (self.node_size - 1) as f64,
        }
    }
}

fn latency([size, local]: [usize; 2]) -> f64 {
    if local < size { BETWEEN_LATENCY_S } else { INSIDE_LATENCY_S }
}

#[derive(Default)]
pub(crate) struct Meta(Option<Timing>);

struct Timing {
    links: Links,
    /// The axes that are timed. Collectives along others take no time.
    axes: &'static [Axis],
    /// The number of the group's ranks, and how many of them share a node.
    spread: [usize; 2],
    /// When the group's last collective ends, by the device's clock.
    free_at: Mutex<f64>,
}

/// A meta device, and when a collective ends by its clock.
struct Completion(kernels::Meta, f64);

impl Meta {
    /// A timed back end for a group whose `spread` is its size, and how many of its ranks share a node.
    pub fn timed(links: Links, axes: &'static [Axis], spread: [usize; 2]) -> Self {
        Self(Some(Timing { links, axes, spread, free_at: Mutex::default() }))
    }
}

impl Backend for Meta {
    fn start(&self, label: Label, work: Work) -> Result<Option<Arc<dyn InFlight>>> {
        let timing = self.0.as_ref().filter(|timing| label.axis.is_some_and(|axis| timing.axes.contains(&axis)));
        let Some(Timing { links, spread, free_at, .. }) = timing else { return Ok(None) };
        let kernels::Device::Meta(device) = work.tensors()[0].device() else { return Ok(None) };
        let bytes = work.sent_bytes(spread[0]) as u64;
        let seconds = match work {
            Work::Exchange { sends, .. } => {
                links.exchange_seconds(*spread, sends.chunk_by(|a, b| a.0 == b.0).count().min(spread[0] - 1), bytes)
            }
            Work::AllReduce(..) | Work::ReduceScatter(_) | Work::AllGather(_) => links.ring_seconds(*spread, 1, bytes),
        };
        let end = &mut *lock(free_at);
        *end = end.max(device.now()) + seconds;
        Ok(Some(Arc::new(Completion(device.clone(), *end))))
    }

    fn split(&self, members: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.0.as_ref().map_or_else(Self::default, |&Timing { links, axes, .. }| {
            Self::timed(links, axes, links.spread(members.len(), |member| members[member].abs_diff(members[0])))
        })))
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

#[cfg(test)]
mod tests {
    use super::*;

    const LINKS: Links = Links { node_size: 8, nodes: 3, inside: 400e9, is_switched: true, between: 50e9 };

    #[test]
    fn a_group_is_within_a_node_only_if_all_its_like_are() {
        let local = |links: Links, size, stride: usize| links.spread(size, |member| member * stride)[1];
        let groups = [(1, 5), (4, 2), (6, 4), (3, 8), (3, 1), (24, 1)];
        assert_eq!(groups.map(|(size, stride)| local(LINKS, size, stride)), [1, 4, 2, 1, 2, 8]);
        assert_eq!(local(Links { nodes: 1, ..LINKS }, 3, 1), 3);
    }

    #[test]
    fn the_slowest_link_sets_the_rate() {
        let bytes = 1 << 40;
        let rate = |seconds: f64| (bytes as f64 / seconds / EFFICIENCY / 1e9).round();
        let ring = |links: Links, spread| rate(links.ring_seconds(spread, 1, bytes));
        assert_eq!([[2, 2], [4, 1], [4, 2], [16, 8]].map(|spread| ring(LINKS, spread)), [400.0, 50.0, 100.0, 400.0]);
        assert_eq!(ring(Links { is_switched: false, ..LINKS }, [2, 2]), 57.0);
        let exchange = |(spread, peers)| rate(LINKS.exchange_seconds(spread, peers, bytes));
        assert_eq!([([8, 8], 7), ([16, 8], 15), ([16, 8], 1)].map(exchange), [400.0, 94.0, 50.0]);
    }
}
