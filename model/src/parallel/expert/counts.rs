//! How many tokens each rank of an EP group sends where. All ranks get the whole table, and so decide alike.

use std::ops::Range;

use primus_rt_collectives::Pending;
use primus_rt_kernels::{DType, Tensor};

use super::topology::{Nodes, Topology};
use crate::error::Result;

/// A peer's rank in a hop's group, and the number of tokens in the message to or from it.
pub(super) type Message = (usize, usize);

/// The messages of one hop of a chunk, on the way to the experts. The way back swaps the two.
pub(super) struct Messages {
    pub sent: Vec<Message>,
    pub received: Vec<Message>,
}

/// The all-gathered counts.
///
/// There is a row for each source rank and each of its chunks. It has the source's number of tokens for each node, then
/// its tokens for each rank, and then its choices of each rank's experts.
pub(super) struct Counts<'a> {
    pub nodes: &'a Nodes,
    pub values: Vec<i32>,
}

/// Counts the `chunks` of this rank's `choices`, and starts the all-gather of a table with this many `rows` for each
/// rank. Rows past the chunks are zeros.
pub(super) fn start_counting(
    topology: &Topology,
    choices: &Tensor,
    chunks: &[Range<usize>],
    rows: usize,
) -> Result<Pending<Tensor>> {
    let Topology { group, nodes, .. } = topology;
    let [for_nodes, for_ranks, of_choices] = columns(nodes);
    let table = Tensor::zeros(choices.device(), DType::I32, group.size() * rows, of_choices.end)?;
    for (index, tokens) in (group.rank() * rows..).zip(chunks) {
        let choices = choices.rows(tokens.clone())?;
        let cells = |columns: &Range<usize>| table.rows(index..index + 1)?.columns(columns.clone());
        topology.ranks.count(&choices, &cells(&for_ranks)?, Some(&cells(&of_choices)?))?;
        if let [across, _] = &topology.hops[..] {
            across.destinations.count(&choices, &cells(&for_nodes)?, None)?;
        }
    }
    Ok(group.all_gather(table)?)
}

/// The three parts of a row of the table.
fn columns(nodes: &Nodes) -> [Range<usize>; 3] {
    let first = nodes.members.len();
    let ranks = nodes.of_rank.len();
    [0..first, first..first + ranks, first + ranks..first + 2 * ranks]
}

impl Counts<'_> {
    fn ranks(&self) -> Range<usize> {
        0..self.nodes.of_rank.len()
    }

    /// The number of rows that each source has.
    fn rows(&self) -> usize {
        self.values.len() / (self.ranks().len() * columns(self.nodes)[2].end)
    }

    /// The three parts of the row of a `source` and a `chunk`.
    fn row(&self, source: usize, chunk: usize) -> [&[i32]; 3] {
        let columns = columns(self.nodes);
        let row = &self.values[(source * self.rows() + chunk) * columns[2].end..];
        columns.map(|part| &row[part])
    }

    fn choices_from(&self, source: usize, chunk: usize) -> usize {
        self.row(source, chunk)[2].iter().map(|&count| count as usize).sum()
    }

    /// The number of chunks in which any rank has tokens. Ranks may have different numbers of tokens.
    pub fn chunks(&self) -> usize {
        let is_used = |&chunk: &usize| self.ranks().any(|source| self.choices_from(source, chunk) > 0);
        (0..self.rows()).rfind(is_used).map_or(1, |last| last + 1)
    }

    /// The largest number of choices that one rank has made: its tokens times top-k.
    pub fn most_choices(&self) -> usize {
        let of_source = |source| (0..self.rows()).map(|chunk| self.choices_from(source, chunk)).sum();
        self.ranks().map(of_source).max().unwrap_or(0)
    }

    /// The number of rows that the experts of `rank` get in a `chunk`.
    pub fn expert_rows(&self, rank: usize, chunk: usize) -> usize {
        self.ranks().map(|source| self.row(source, chunk)[2][rank] as usize).sum()
    }

    /// The most rows that any rank has of one chunk: for its experts, or for the ranks that it relays to.
    pub fn busiest(&self) -> usize {
        let of_chunk = |chunk| {
            let mut for_experts = vec![0; self.ranks().len()];
            let mut relayed = for_experts.clone();
            for source in self.ranks() {
                let [_, tokens, choices] = self.row(source, chunk);
                for_experts.iter_mut().zip(choices).for_each(|(sum, &count)| *sum += count as usize);
                for (node, members) in self.nodes.members.iter().enumerate() {
                    let copies: usize = members.iter().map(|&rank| tokens[rank] as usize).sum();
                    relayed[self.nodes.relay(source, node)] += copies;
                }
            }
            for_experts.into_iter().chain(relayed)
        };
        (0..self.rows()).flat_map(of_chunk).max().unwrap_or(0)
    }

    /// The messages of `rank` in each hop of a `chunk`.
    pub fn messages(&self, rank: usize, chunk: usize) -> Vec<Messages> {
        let nodes = self.nodes;
        let node = nodes.of_rank[rank];
        let sources_of = |relay| self.ranks().filter(move |&source| nodes.relay(source, node) == relay);
        let for_node = |source, node: usize| self.row(source, chunk)[0][node] as usize;
        let across = (nodes.members.len() > 1).then(|| Messages {
            sent: (0..nodes.members.len()).map(|other| (nodes.relay(rank, other), for_node(rank, other))).collect(),
            received: sources_of(rank).map(|source| (source, for_node(source, node))).collect(),
        });
        let relayed =
            |relay, target: usize| sources_of(relay).map(|source| self.row(source, chunk)[1][target] as usize).sum();
        let neighbours = || nodes.members[node].iter().enumerate();
        let within = Messages {
            sent: neighbours().map(|(peer, &target)| (peer, relayed(rank, target))).collect(),
            received: neighbours().map(|(peer, &relay)| (peer, relayed(relay, rank))).collect(),
        };
        across.into_iter().chain([within]).collect()
    }
}

/// The number of tokens in all of these `messages`.
pub(super) fn total(messages: &[Message]) -> usize {
    messages.iter().map(|(_, tokens)| tokens).sum()
}
