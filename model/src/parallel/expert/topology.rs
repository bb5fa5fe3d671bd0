//! The way from a token's rank to its experts' ranks. Ranks are numbered within the EP group.

use primus_rt_collectives::{Axis, Group, Mesh};
use primus_rt_kernels::Device;
use primus_rt_kernels::ops::Destinations;

use crate::error::Result;

/// One all-to-all on the way to the experts.
pub(super) struct Hop {
    pub group: Group,
    /// Where this hop sends the tokens of each expert: to a node, or to a rank of this node.
    pub destinations: Destinations,
}

/// How the ranks of an EP group are divided into nodes. Nodes may have different numbers of them.
pub(super) struct Nodes {
    /// The ranks of each node, in order.
    pub members: Vec<Vec<usize>>,
    /// The node of each rank.
    pub of_rank: Vec<usize>,
}

/// One rank's view of its EP group.
pub(super) struct Topology {
    pub group: Group,
    pub nodes: Nodes,
    /// The hop across the nodes if there are several, and then the hop within a node.
    pub hops: Vec<Hop>,
    /// The rank of each expert.
    pub ranks: Destinations,
    /// The index of each of this rank's experts.
    pub own_experts: Destinations,
    pub experts_per_rank: usize,
    /// Whether any two of the ranks are on different nodes.
    pub uses_network: bool,
}

impl Nodes {
    /// Groups the ranks by their `labels`. Where no two share a node, relaying would gain nothing, so all count as one.
    pub fn new(labels: &[usize]) -> Self {
        let mut members: Vec<Vec<usize>> = Vec::new();
        let mut of_rank = Vec::new();
        for (rank, label) in labels.iter().enumerate() {
            let node = members.iter().position(|ranks| labels[ranks[0]] == *label).unwrap_or(members.len());
            members.resize_with(members.len().max(node + 1), Vec::new);
            members[node].push(rank);
            of_rank.push(node);
        }
        if members.len() == labels.len() {
            return Self { members: vec![members.concat()], of_rank: vec![0; labels.len()] };
        }
        Self { members, of_rank }
    }

    /// The rank of `node` that takes the tokens of `source`, and passes them on to the ranks of that node.
    ///
    /// Between equal nodes it has the place of `source` in its node, and so is on the same rail of the network.
    pub fn relay(&self, source: usize, node: usize) -> usize {
        let members = &self.members[node];
        if self.of_rank[source] == node { source } else { members[source % members.len()] }
    }
}

impl Topology {
    /// The hops of this rank, in a layer of this many `experts`. Every rank of the EP group must call it.
    pub fn new(mesh: &Mesh, device: &Device, experts: usize) -> Result<Self> {
        let group = mesh.group(Axis::Ep).clone();
        let labels = mesh.nodes(Axis::Ep)?;
        let nodes = Nodes::new(&labels);
        let experts_per_rank = experts / group.size();
        let by_rank = |count, destination: &dyn Fn(usize) -> Option<usize>| {
            Destinations::new(device, count, (0..experts).map(|expert| destination(expert / experts_per_rank)))
        };
        let ranks = by_rank(group.size(), &Some)?;
        let hops = if nodes.members.len() == 1 {
            vec![Hop { group: group.clone(), destinations: ranks.clone() }]
        } else {
            let neighbours = &nodes.members[nodes.of_rank[group.rank()]];
            let across = by_rank(nodes.members.len(), &|rank| Some(nodes.of_rank[rank]))?;
            let within = by_rank(neighbours.len(), &|rank| neighbours.binary_search(&rank).ok())?;
            vec![
                Hop { group: group.clone(), destinations: across },
                Hop { group: mesh.expert_node()?, destinations: within },
            ]
        };
        let own = |expert| (expert / experts_per_rank == group.rank()).then_some(expert % experts_per_rank);
        let own_experts = Destinations::new(device, experts_per_rank, (0..experts).map(own))?;
        let uses_network = labels.iter().any(|label| *label != labels[0]);
        Ok(Self { group, nodes, hops, ranks, own_experts, experts_per_rank, uses_network })
    }
}
