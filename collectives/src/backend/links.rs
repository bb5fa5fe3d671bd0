//! The link model of simulated jobs: how long a collective takes, and how much of it leaves the node.

use primus_rt_kernels::Tensor;
use primus_rt_kernels::ops::COLLECTIVE_SMS;

use super::{Label, Work, bytes_of};
use crate::Axis;

/// A collective's latency in seconds, for each doubling of its group: within a node, and across nodes.
const INSIDE_LATENCY_S: f64 = 6e-6;
const BETWEEN_LATENCY_S: f64 = 15e-6;
/// The latency of each message of an exchange.
const MESSAGE_S: f64 = 1e-6;
/// The share of a link's rate that collectives reach.
const EFFICIENCY: f64 = 0.8;
/// NCCL gives a peer on another node one block for this much of the network's rate, in bytes per second.
const NETWORK_RATE_PER_SM: f64 = 14e9;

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
    /// Whether the collectives of all groups run one after another, as they do without NCCL's ordered launches.
    pub has_one_queue: bool,
}

impl Links {
    /// The share of its own time that a collective still costs while it overlaps computation, from which it takes SMs
    /// and memory bandwidth.
    pub const INTERFERENCE: f64 = 0.1;

    /// The size of a group, and how many of its ranks share a node. `distance` gives a member's rank minus the first's.
    pub fn spread(&self, size: usize, distance: impl Fn(usize) -> usize) -> [usize; 2] {
        let local = (0..size).take_while(|&member| distance(member) < self.node_size).count();
        // Some of the groups that do not fill a node evenly lie across two, and the others wait for those.
        let straddles = || self.nodes > 1 && !self.node_size.is_multiple_of(distance(size - 1) + distance(1));
        [size, if local == size && size > 1 && straddles() { size.div_ceil(2) } else { local }]
    }

    /// The time of a collective round a ring of `size` ranks, `local` of them in each node, in which each rank sends
    /// `bytes`. The library runs several rings, so that every member's port to the network is used.
    pub fn ring_seconds(&self, [size, local]: [usize; 2], bytes: u64) -> f64 {
        let across = if local < size { self.between * local as f64 } else { f64::INFINITY };
        let latency = (size as f64).log2().ceil() * if local < size { BETWEEN_LATENCY_S } else { INSIDE_LATENCY_S };
        latency + bytes as f64 / (EFFICIENCY * across.min(self.among(local)))
    }

    /// The time in which every rank of such a group sends `bytes` to its neighbour. The slowest link sets it.
    pub fn hop_seconds(&self, [size, local]: [usize; 2], bytes: u64) -> f64 {
        let message = Load { peers: 1, bytes: bytes as usize };
        self.exchange_seconds(if local < size { [Load::default(), message] } else { [message, Load::default()] })
    }

    fn exchange_seconds(&self, [inside, afar]: [Load; 2]) -> f64 {
        let latency = if afar.peers > 0 { BETWEEN_LATENCY_S } else { INSIDE_LATENCY_S };
        let carrying = (afar.bytes as f64 / self.between).max(inside.bytes as f64 / self.among(inside.peers + 1));
        latency + (inside.peers + afar.peers) as f64 * MESSAGE_S + carrying / EFFICIENCY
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

/// The messages of an exchange that take one kind of link, in one direction.
#[derive(Clone, Copy, Default)]
struct Load {
    peers: usize,
    bytes: usize,
}

/// The links of one group, as one of its ranks sees them.
#[derive(Clone)]
pub(crate) struct GroupLinks {
    pub links: Links,
    pub rank: usize,
    pub size: usize,
    /// How many members share this rank's node.
    local: usize,
    members: Members,
}

#[derive(Clone)]
enum Members {
    World,
    /// A slice of the grid of ranks, which has `local` consecutive members on each node.
    Slice,
    /// The node of each member.
    OnNodes(Vec<usize>),
}

impl GroupLinks {
    pub fn world(links: Links, size: usize, rank: usize) -> Self {
        Self { links, rank, size, local: size.min(links.node_size), members: Members::World }
    }

    /// The links of the subgroup of `members`, in which this rank is `rank`.
    pub fn part(&self, members: &[usize], rank: usize) -> Self {
        let size = members.len();
        if let Members::World = self.members {
            let [_, local] = self.links.spread(size, |member| members[member].abs_diff(members[0]));
            return Self { links: self.links, rank, size, local, members: Members::Slice };
        }
        let nodes: Vec<_> = members.iter().map(|&member| self.node_of(member)).collect();
        let local = nodes.iter().filter(|&&node| node == nodes[rank]).count();
        Self { links: self.links, rank, size, local, members: Members::OnNodes(nodes) }
    }

    /// The time from when all ranks have started `work` until it ends, with the links to itself.
    pub fn seconds(&self, label: Label, work: Work) -> f64 {
        let Work::Exchange { sends, receives } = work else {
            return self.links.ring_seconds([self.size, self.local], work.sent_bytes(self.size) as u64);
        };
        let seconds = |messages| self.links.exchange_seconds(self.loads(label, messages));
        seconds(sends).max(seconds(receives))
    }

    /// The number of SMs that NCCL holds for `work`: its limit, unless the work is with a few peers on other nodes.
    pub fn sms(&self, label: Label, work: Work) -> usize {
        let Work::Exchange { sends, receives } = work else { return COLLECTIVE_SMS };
        let per_peer = (self.links.between / NETWORK_RATE_PER_SM).ceil() as usize;
        let needed = |messages| match self.loads(label, messages) {
            [Load { peers: 0, .. }, afar] => afar.peers.saturating_mul(per_peer),
            _ => COLLECTIVE_SMS,
        };
        needed(sends).max(needed(receives)).min(COLLECTIVE_SMS)
    }

    /// The bytes of `work` that this rank sends to other nodes.
    pub fn network_bytes(&self, label: Label, work: Work) -> usize {
        match work {
            Work::Exchange { sends, .. } => self.loads(label, sends)[1].bytes,
            _ if self.local < self.size => work.sent_bytes(self.size) / self.local,
            _ => 0,
        }
    }

    /// The messages within this rank's node, and those that leave it.
    fn loads(&self, label: Label, messages: &[(usize, Tensor)]) -> [Load; 2] {
        // Neighbours keep pace with each other, so all go as slowly as the ranks at the edge of a node.
        let is_at_edge = self.local < self.size && matches!(label.axis, Some(Axis::Ring | Axis::Pp));
        let mut sizes: Vec<_> = messages.iter().map(|(peer, tensor)| (*peer, bytes_of(tensor))).collect();
        sizes.sort_unstable();
        let mut loads = [Load::default(); 2];
        for of_peer in sizes.chunk_by(|a, b| a.0 == b.0) {
            let load = &mut loads[usize::from(is_at_edge || self.node_of(of_peer[0].0) != self.node_of(self.rank))];
            load.peers += 1;
            load.bytes += of_peer.iter().map(|(_, bytes)| bytes).sum::<usize>();
        }
        loads
    }

    fn node_of(&self, member: usize) -> usize {
        match &self.members {
            Members::World | Members::Slice => member / self.local,
            Members::OnNodes(nodes) => nodes[member],
        }
    }
}

#[cfg(test)]
mod tests {
    use primus_rt_kernels::{DType, Device};

    use super::*;

    const LINKS: Links =
        Links { node_size: 8, nodes: 3, inside: 400e9, is_switched: true, between: 50e9, has_one_queue: false };
    const BYTES: usize = 105 << 30;

    /// The rate in GB/s at which the links carry [`BYTES`] in that time.
    fn rate(seconds: f64) -> f64 {
        (BYTES as f64 / seconds / EFFICIENCY / 1e9).round()
    }

    /// The rate of an exchange in equal parts with `peers`, and the share of it that leaves the node.
    fn exchange(group: &GroupLinks, axis: Axis, peers: &[usize]) -> [f64; 2] {
        let message = Tensor::empty(&Device::meta(), DType::U8, 1, BYTES / peers.len()).unwrap();
        let messages = &Vec::from_iter(peers.iter().map(|&peer| (peer, message.clone())));
        let label = Label { kind: "exchange", axis: Some(axis) };
        let work = Work::Exchange { sends: messages, receives: messages };
        [rate(group.seconds(label, work)), group.network_bytes(label, work) as f64 / BYTES as f64]
    }

    #[test]
    fn a_group_is_within_a_node_only_if_all_its_like_are() {
        let local = |links: Links, size, stride: usize| links.spread(size, |member| member * stride)[1];
        let groups = [(1, 5), (4, 2), (6, 4), (3, 8), (3, 1), (24, 1)];
        assert_eq!(groups.map(|(size, stride)| local(LINKS, size, stride)), [1, 4, 2, 1, 2, 8]);
        assert_eq!(local(Links { nodes: 1, ..LINKS }, 3, 1), 3);
    }

    #[test]
    fn the_slowest_link_sets_a_rings_rate() {
        let ring = |links: Links, spread| rate(links.ring_seconds(spread, BYTES as u64));
        assert_eq!([[2, 2], [4, 1], [4, 2], [16, 8]].map(|spread| ring(LINKS, spread)), [400.0, 50.0, 100.0, 400.0]);
        assert_eq!(ring(Links { is_switched: false, ..LINKS }, [2, 2]), 57.0);
    }

    #[test]
    fn an_exchange_with_few_peers_on_other_nodes_holds_few_sms() {
        let group = GroupLinks::world(LINKS, 24, 0);
        let sms = |peers: &[usize]| {
            let message = Tensor::empty(&Device::meta(), DType::U8, 1, 8).unwrap();
            let messages = &Vec::from_iter(peers.iter().map(|&peer| (peer, message.clone())));
            group.sms(Label::default(), Work::Exchange { sends: messages, receives: messages })
        };
        assert_eq!([&[8][..], &[8, 16], &[8, 9, 10, 11, 12], &[1]].map(sms), [4, 8, 16, 16]);
    }

    #[test]
    fn an_exchange_takes_the_links_to_its_peers() {
        let group = &GroupLinks::world(LINKS, 24, 0).part(&Vec::from_iter(0..16), 0);
        assert_eq!(exchange(group, Axis::Ep, &Vec::from_iter(1..8)), [400.0, 0.0]);
        assert_eq!(exchange(group, Axis::Ep, &Vec::from_iter(1..16)), [94.0, 8.0 / 15.0]);
        assert_eq!(exchange(group, Axis::Ring, &[1]), [50.0, 1.0]);
        // In a part of a part, members are no longer numbered as in the job.
        assert_eq!(exchange(&group.part(&[0, 1, 2], 0), Axis::Ep, &[1, 2]), [400.0, 0.0]);
        let strided = GroupLinks::world(LINKS, 24, 0).part(&[0, 4, 8, 12], 0);
        assert_eq!(exchange(&strided.part(&[0, 2], 0), Axis::Ep, &[1]), [50.0, 1.0]);
    }
}
