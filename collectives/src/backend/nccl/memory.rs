//! An estimate of the GPU memory that NCCL takes in a layout, from the buffer sizes in its source.

use std::collections::BTreeSet;

use primus_rt_kernels::ops::COLLECTIVE_SMS;

use crate::layout::axis_slices;
use crate::{Axis, Layout};

/// The buffers of one connection within a node: 10 MiB to receive and 2 to send, on each channel.
const CONNECTION: u64 = COLLECTIVE_SMS as u64 * (12 << 20);
/// Peers on other nodes get two channels, which share most of their buffers.
const NETWORK_CONNECTION: u64 = 4 << 20;
/// A communicator's ring, and as much again for its tree or its buffers in the NVLink switch.
const COMMUNICATOR: u64 = 2 * CONNECTION;
/// The most other nodes' ranks that an optimizer exchanges matrices with.
const MOST_MATRIX_PEERS: usize = 256;
/// The most other nodes' ranks that recurrent layers exchange summaries and halos with.
const MOST_TREE_PEERS: usize = 16;

/// What decides which communicators a rank has, and which peers it exchanges with.
#[derive(Clone, Copy, Debug)]
pub struct Communicators {
    /// The degrees of parallelism.
    pub layout: Layout,
    /// The number of ranks in the job.
    pub ranks: usize,
    /// The number of ranks in a node.
    pub node_size: usize,
    /// Whether the model has routed experts, whose state has groups of its own.
    pub has_experts: bool,
    /// Whether the optimizer exchanges whole matrices among the ranks of a pipeline stage, as Muon does.
    pub exchanges_matrices: bool,
}

impl Communicators {
    /// About how many bytes of its GPU a rank's communicators take. It is zero if the layout does not suit the ranks.
    pub fn bytes(&self) -> u64 {
        let Self { layout, ranks, node_size, .. } = *self;
        let Ok(slices) = axis_slices(layout, ranks) else { return 0 };
        let of = |axis: Axis| slices[axis as usize];
        let distinct =
            |groups: &[(usize, usize)]| BTreeSet::from_iter(groups.iter().filter(|(size, _)| *size > 1)).len();
        let in_node = |(size, stride): (usize, usize)| size.min((node_size / stride).max(1));
        let all_to_all = |group @ (size, _), most_afar: usize| {
            (in_node(group) - 1) as u64 * CONNECTION
                + (size - in_node(group)).min(most_afar) as u64 * NETWORK_CONNECTION
        };

        let activations = [Axis::Pp, Axis::Ring, Axis::Ulysses, Axis::Tp, Axis::Context, Axis::Ep].map(of);
        let experts = (of(Axis::Shard).0 / layout.ep * layout.tp, 0);
        let sharded = [of(Axis::Shard), if self.has_experts { experts } else { (1, 0) }];
        let mut count = distinct(&[&[(ranks, 1)], &activations[..]].concat());
        count += match distinct(&activations) {
            0 => distinct(&[(ranks, 1), sharded[0], of(Axis::Replicas)]) - count,
            // Gathers and reductions each have a communicator.
            _ => distinct(&[sharded[0], sharded[1], of(Axis::Dp), of(Axis::Replicas)]) + distinct(&sharded),
        };

        // Across nodes, tokens go to one rank of each other node, and on from there in a communicator of the node's own.
        let ep_nodes = layout.ep.div_ceil(in_node(of(Axis::Ep)));
        count += usize::from(ep_nodes > 1 && ep_nodes < layout.ep);

        let neighbours = |axis| (in_node(of(axis)) - 1).min(2) as u64 * CONNECTION;
        // A context group that is also the ring, or the Ulysses group, has that one's communicator.
        let ring = if layout.ulysses > 1 { neighbours(Axis::Ring) } else { 0 };
        let context = if layout.ring > 1 { all_to_all(of(Axis::Context), MOST_TREE_PEERS) } else { 0 };
        let stage = (if self.exchanges_matrices { ranks / layout.pp } else { 1 }, 1);
        count as u64 * COMMUNICATOR
            + neighbours(Axis::Pp)
            + ring
            + context
            + all_to_all(of(Axis::Ulysses), ranks)
            + all_to_all(of(Axis::Ep), ep_nodes - 1)
            + all_to_all(stage, MOST_MATRIX_PEERS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_all_to_all_within_a_node_costs_most() {
        let plain = Layout::default();
        let mebibytes = |ranks, layout: Layout, exchanges_matrices| {
            Communicators { layout, ranks, node_size: 8, has_experts: layout.ep > 1, exchanges_matrices }.bytes() >> 20
        };
        assert_eq!(mebibytes(1, plain, true), 0);
        assert_eq!(mebibytes(64, plain, false), 384);
        assert_eq!(mebibytes(8, plain, true), 384 + 7 * 192);
        assert_eq!(mebibytes(8, Layout { tp: 8, ..plain }, false), 384);
        // The world, which is also the experts' group, and two communicators for the other parameters' state.
        assert_eq!(mebibytes(8, Layout { ep: 8, ..plain }, false), 3 * 384 + 7 * 192);
        assert_eq!(mebibytes(64, Layout { ep: 64, ..plain }, false), 4 * 384 + 7 * 192 + 7 * 4);
    }
}
