//! The plan of one MoE layer's all-to-alls for one micro-batch. The forward and the backward both follow it.

use std::cell::OnceCell;
use std::ops::Range;

use primus_rt_collectives::Mesh;
use primus_rt_kernels::ops::{Permutation, Router};
use primus_rt_kernels::{Device, Tensor};

use super::counts::{Counts, Messages, start_counting, total};
use super::dry_run;
use super::topology::Topology;
use crate::error::{Error, Result};
use crate::partition::Partition;

/// The most chunks at an ordinary load. More would hide little more, and each has launches of its own.
const MAX_CHUNKS: usize = 4;
/// The fewest rows that a chunk should give an average expert, within a node and across nodes. Each chunk adds to the
/// experts' whole weight gradients, which fewer rows would not be worth.
const MIN_EXPERT_ROWS: [usize; 2] = [1024, 256];
/// Dry runs leave room for each other rank to send this many times an even share of its choices.
const ALLOWED_SKEW: usize = 2;
/// Beyond that skew, a chunk gets this fraction of the room, since several chunks are under way at once.
const SKEWED_CHUNKS: usize = 8;
/// So few rows of a chunk always fit.
const NEGLIGIBLE_ROWS: usize = 1024;

/// The chunks in which the tokens of all ranks of an EP group travel.
pub(crate) struct Plan {
    pub(super) topology: Topology,
    pub(super) chunks: Vec<Chunk>,
    is_skewed: bool,
}

/// A range of this rank's tokens, together with the other ranks' chunks of the same index.
pub(super) struct Chunk {
    pub tokens: Range<usize>,
    /// The messages of each hop.
    pub messages: Vec<Messages>,
    expert_rows: usize,
    /// The permutation in front of each hop, and last that in front of the experts. The first trip makes them.
    orders: Vec<OnceCell<Permutation>>,
}

impl Plan {
    /// Plans the all-to-alls of the tokens with these `choices`. Every rank of the EP group must call it.
    ///
    /// The host must wait for the ranks' counts. A GPU meanwhile copies the `inputs`, which have a row for each token,
    /// into the order of the first hop. Those copies are returned for each chunk, unless a skew has changed the chunks.
    pub(super) fn new(
        mesh: &Mesh,
        router: &Router,
        choices: &Tensor,
        inputs: &[Tensor],
    ) -> Result<(Self, Vec<Vec<Tensor>>)> {
        let topology = Topology::new(mesh, choices.device(), router.experts)?;
        let expert_rows = choices.len() / topology.experts_per_rank;
        let count = (expert_rows / MIN_EXPERT_ROWS[usize::from(topology.uses_network)]).clamp(1, MAX_CHUNKS);
        let mut ranges = split(choices.height(), count);
        let table = start_counting(&topology, choices, &ranges, MAX_CHUNKS)?;
        let first_hop = &topology.hops[0].destinations;
        let mut orders = Vec::new();
        for tokens in &ranges {
            let choices = choices.rows(tokens.clone())?;
            orders.push(first_hop.sort(&choices, first_hop.most_rows(&choices))?);
        }
        let table = table.wait()?.download_i32()?;
        let mut copies = Vec::new();
        for (tokens, order) in ranges.iter().zip(&orders) {
            let copy = |input: &Tensor| Ok(order.permute(&input.rows(tokens.clone())?)?);
            copies.push(inputs.iter().map(copy).collect::<Result<Vec<_>>>()?);
        }
        let mut counts = Counts { nodes: &topology.nodes, values: table.wait()? };

        let ranks = topology.group.size();
        let room = (ALLOWED_SKEW * (ranks - 1) + 1) * counts.most_choices() / ranks;
        let is_skewed = counts.busiest() > (room / counts.chunks()).max(NEGLIGIBLE_ROWS);
        if let Device::Meta(meta) = choices.device() {
            counts = dry_run::counts(&topology, router, &ranges, (!meta.routes_evenly()).then_some(ALLOWED_SKEW));
        } else if is_skewed {
            orders.clear();
            copies.clear();
            (ranges, counts) = split_further(&topology, choices, counts, (room / SKEWED_CHUNKS).max(NEGLIGIBLE_ROWS))?;
        }

        let rank = topology.group.rank();
        let mut orders = orders.into_iter();
        let mut chunks = Vec::new();
        for index in 0..counts.chunks() {
            let messages = counts.messages(rank, index);
            let mut known = vec![OnceCell::new(); messages.len() + 1];
            if let Some(order) = orders.next() {
                known[0] = order.truncated(total(&messages[0].sent))?.into();
            }
            let tokens = ranges.get(index).cloned().unwrap_or_default();
            chunks.push(Chunk { tokens, messages, expert_rows: counts.expert_rows(rank, index), orders: known });
        }
        Ok((Self { topology, chunks, is_skewed }, copies))
    }

    /// Whether some rank gets more rows than dry runs leave room for. The chunks are then small enough to fit, but the
    /// activations of all of them would not. All ranks of the group get the same answer.
    pub fn is_skewed(&self) -> bool {
        self.is_skewed
    }

    /// The permutation of a `chunk` after this many `hops`. If it is not known yet, it sorts the tokens' `choices`.
    pub(super) fn order(&self, chunk: usize, hops: usize, choices: Option<&Tensor>) -> Result<Permutation> {
        let Chunk { messages, expert_rows, orders, .. } = &self.chunks[chunk];
        if let Some(order) = orders[hops].get() {
            return Ok(order.clone());
        }
        let choices = choices.ok_or_else(|| Error::Misuse("tokens were sent back before they were sent out".into()))?;
        let (destinations, rows) = match self.topology.hops.get(hops) {
            Some(hop) => (&hop.destinations, total(&messages[hops].sent)),
            None => (&self.topology.own_experts, *expert_rows),
        };
        let order = if hops > 0 && self.topology.group.is_simulated() {
            destinations.sort_made_up(choices, rows)?
        } else {
            destinations.sort(choices, rows)?
        };
        Ok(orders[hops].get_or_init(|| order).clone())
    }
}

fn split(tokens: usize, chunks: usize) -> Vec<Range<usize>> {
    (0..chunks).map(|rank| Partition { rank, of: chunks }.range(tokens)).collect()
}

/// Counts ever smaller chunks, until none gives a rank more than `most_rows`, or each has one token of a rank.
fn split_further<'a>(
    topology: &'a Topology,
    choices: &Tensor,
    mut counts: Counts<'a>,
    most_rows: usize,
) -> Result<(Vec<Range<usize>>, Counts<'a>)> {
    let most_tokens = counts.most_choices() / choices.width();
    let mut chunks = counts.chunks();
    loop {
        chunks = (chunks * counts.busiest().div_ceil(most_rows)).min(most_tokens);
        let ranges = split(choices.height(), chunks);
        counts.values = start_counting(topology, choices, &ranges, chunks)?.wait()?.to_i32()?;
        if counts.busiest() <= most_rows || chunks == most_tokens {
            return Ok((ranges, counts));
        }
    }
}
