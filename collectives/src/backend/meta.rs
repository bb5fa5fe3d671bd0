//! The back end of dry runs. It moves nothing, and can tell a meta device how long it would have waited.

use std::sync::{Arc, Mutex};

use primus_rt_kernels as kernels;

use super::{Backend, InFlight, Label, Work};
use crate::{Axis, Result, lock};

/// What a collective takes besides its bytes, for each doubling of its group: within a node, and across nodes.
const INSIDE_LATENCY_S: f64 = 6e-6;
const BETWEEN_LATENCY_S: f64 = 15e-6;
/// And for each message of an exchange.
const MESSAGE_S: f64 = 1e-6;
/// The share of a link's rate that collectives reach.
const EFFICIENCY: f64 = 0.8;

/// How the GPUs of an imagined job are joined. Rates are what one GPU can send, in bytes per second.
#[derive(Clone, Copy, Debug)]
pub struct Links {
    /// The GPUs in a node.
    pub node_size: usize,
    /// To the others in its node.
    pub inside: f64,
    /// Whether any one of them can take all of that, as through a switch. Otherwise each pair has its own link.
    pub is_switched: bool,
    /// To other nodes.
    pub between: f64,
}

impl Links {
    /// The time of `calls` collectives round a ring of `size` ranks, `local` of them in each node, in which each rank
    /// sends `bytes`. The library runs several rings, so that every member's port to the network is used.
    pub fn ring_seconds(&self, [size, local]: [usize; 2], calls: u64, bytes: u64) -> f64 {
        let across = if local < size { self.between * local as f64 } else { f64::INFINITY };
        let latency = calls as f64 * (size as f64).log2().ceil() * latency([size, local]);
        latency + bytes as f64 / (EFFICIENCY * across.min(self.among(local)))
    }

    /// The time to send `bytes` in equal parts to some `peers` in such a group. With few, one rank has them all afar.
    pub fn exchange_seconds(&self, [size, local]: [usize; 2], peers: usize, bytes: u64) -> f64 {
        let afar = ((size - local) as f64 / peers.max(1) as f64).min(1.0);
        let per_byte = (afar / self.between).max((1.0 - afar) / self.among(local.min(peers + 1)));
        latency([size, local]) + peers as f64 * MESSAGE_S + bytes as f64 * per_byte / EFFICIENCY
    }

    /// What a GPU can send within a group that has so many ranks in its node.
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
    /// Collectives along other axes take no time.
    axes: &'static [Axis],
    /// The group's ranks, and how many of them share a node.
    spread: [usize; 2],
    /// When its last collective ends, by the device's clock.
    free_at: Mutex<f64>,
}

struct Ending(kernels::Meta, f64);

impl Meta {
    /// For `size` ranks, `local` of them in each node.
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
        Ok(Some(Arc::new(Ending(device.clone(), *end))))
    }

    fn split(&self, members: &[usize], _: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.0.as_ref().map_or_else(Self::default, |&Timing { links, axes, .. }| {
            let local = members.iter().take_while(|&&member| member.abs_diff(members[0]) < links.node_size).count();
            Self::timed(links, axes, [members.len(), local])
        })))
    }
}

impl InFlight for Ending {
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
