//! A parallel prefix scan over the ranks, which turns each run's summary into the state that enters the run.
//!
//! The runs are the leaves of a tree. On the way up, each node composes its children's summaries. On the way down, it
//! gives each child the state that enters it. Every head has a tree of its own, whose nodes lie on other ranks than
//! those of the next heads. So a rank sends about one summary and one state for each run, however many ranks there are.

use std::ops::Range;

use primus_rt_collectives::Group;
use primus_rt_kernels::ops::DeltaRule;
use primus_rt_kernels::{DType, Tensor};

use crate::error::{Error, Result};

/// The most children of a node. The lowest level of the tree then stays within a host of eight GPUs.
const RADIX: usize = 8;

/// The trees of one scan. A *leaf* is a run, numbered in the direction of the scan. A *head* is one of one sequence.
pub(super) struct StateTree<'a> {
    pub group: &'a Group,
    pub leaves: usize,
    pub heads: usize,
    /// This rank's leaves.
    pub own: Vec<usize>,
    /// The rank that holds a leaf.
    pub holder: &'a dyn Fn(usize) -> usize,
}

/// Consecutive heads of one node of the tree.
struct Node {
    /// The node's number within its level.
    index: usize,
    heads: Range<usize>,
    /// The heads' summaries or states: one row for the node itself, or one for each of its children.
    rows: Tensor,
}

/// Consecutive heads for which a child and its parent lie with the same two leaves.
struct Edge {
    child: usize,
    heads: Range<usize>,
    /// The ranks of the child and of the parent.
    ranks: [usize; 2],
}

impl StateTree<'_> {
    /// Sets `states` to those that enter this rank's leaves, given their `summaries`. Both have a row for each leaf.
    pub fn scan(&self, op: DeltaRule, summaries: &Tensor, states: &Tensor) -> Result<()> {
        let device = states.device();
        let [summary_len, state_len] = [summaries, states].map(|tensor| tensor.width() / self.heads);
        let top = (self.leaves - 1).ilog(RADIX) + 1;

        let mut composed = self.leaves_in(summaries)?;
        let mut levels = Vec::new();
        for level in 1..=top {
            let edges = self.edges(level);
            let parents = self.nodes(level, |index, heads| {
                Tensor::empty(device, DType::F32, self.children(level, index).len(), heads * summary_len)
            })?;
            let [sends, receives] = self.messages(&edges, &composed, &parents)?;
            self.group.exchange(sends, receives)?.wait()?;
            let below_top = parents.iter().filter(|_| level < top);
            composed = below_top.map(|node| Ok(node.with(op.compose(&node.rows)?))).collect::<Result<_>>()?;
            levels.push((level, edges, parents));
        }

        let mut entering = self.nodes(top, |_, heads| Tensor::zeros(device, DType::F32, 1, heads * state_len))?;
        for (level, edges, parents) in levels.into_iter().rev() {
            let spread = |(node, first): (&Node, &Node)| Ok(node.with(op.spread(&node.rows, &first.rows)?));
            let of_children = parents.iter().zip(&entering).map(spread).collect::<Result<Vec<_>>>()?;
            entering = match level {
                1 => self.leaves_in(states)?,
                _ => self.nodes(level - 1, |_, heads| Tensor::empty(device, DType::F32, 1, heads * state_len))?,
            };
            let [receives, sends] = self.messages(&edges, &entering, &of_children)?;
            self.group.exchange(sends, receives)?.wait()?;
        }
        Ok(())
    }

    /// The children of a node, by their numbers in the level below.
    fn children(&self, level: u32, index: usize) -> Range<usize> {
        index * RADIX..((index + 1) * RADIX).min(self.leaves.div_ceil(RADIX.pow(level - 1)))
    }

    /// The leaf whose rank holds a node of this head's tree. It is that of one of the node's children: the first level
    /// deals the heads out in equal ranges, and each further level splits those ranges again.
    fn place(&self, level: u32, index: usize, head: usize) -> usize {
        (1..=level).rev().fold(index, |index, level| {
            let children = self.children(level, index);
            children.start + head * RADIX.pow(level - 1) % self.heads * children.len() / self.heads
        })
    }

    fn leaves_in(&self, tensor: &Tensor) -> Result<Vec<Node>> {
        let leaf = |(row, &index)| Ok(Node { index, heads: 0..self.heads, rows: tensor.rows(row..row + 1)? });
        self.own.iter().enumerate().map(leaf).collect()
    }

    /// This rank's nodes of a level. `allocate` gets a node's number and how many heads it has.
    fn nodes(
        &self,
        level: u32,
        allocate: impl Fn(usize, usize) -> primus_rt_kernels::Result<Tensor>,
    ) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        for &leaf in &self.own {
            let index = leaf / RADIX.pow(level);
            for (heads, _) in self.head_ranges(|head| self.place(level, index, head)).filter(|(_, at)| *at == leaf) {
                nodes.push(Node { index, rows: allocate(index, heads.len())?, heads });
            }
        }
        Ok(nodes)
    }

    /// The edges below the nodes of a level that cover this rank's leaves, in an order that all ranks share.
    fn edges(&self, level: u32) -> Vec<Edge> {
        let mut parents = Vec::from_iter(self.own.iter().map(|leaf| leaf / RADIX.pow(level)));
        parents.sort_unstable();
        parents.dedup();
        let of_child = |child: usize| {
            let places = move |head| [self.place(level - 1, child, head), self.place(level, child / RADIX, head)];
            self.head_ranges(places).map(move |(heads, places)| Edge { child, heads, ranks: places.map(self.holder) })
        };
        parents.into_iter().flat_map(|parent| self.children(level, parent)).flat_map(of_child).collect()
    }

    /// This rank's ends of `edges`, each with the rank at the other end: views of `children`, and views of `parents`.
    fn messages(&self, edges: &[Edge], children: &[Node], parents: &[Node]) -> Result<[Vec<(usize, Tensor)>; 2]> {
        let mut of_children = Vec::new();
        let mut of_parents = Vec::new();
        for &Edge { child, ref heads, ranks: [child_rank, parent_rank] } in edges {
            if child_rank == self.group.rank() {
                of_children.push((parent_rank, view(children, child, 0, heads)?));
            }
            if parent_rank == self.group.rank() {
                of_parents.push((child_rank, view(parents, child / RADIX, child % RADIX, heads)?));
            }
        }
        Ok([of_children, of_parents])
    }

    /// The heads, split wherever their `property` changes.
    fn head_ranges<T: PartialEq>(&self, property: impl Fn(usize) -> T) -> impl Iterator<Item = (Range<usize>, T)> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let value = (start < self.heads).then(|| property(start))?;
            let end = (start + 1..self.heads).find(|&head| property(head) != value).unwrap_or(self.heads);
            Some((std::mem::replace(&mut start, end)..end, value))
        })
    }
}

impl Node {
    /// The same heads of the same node, with other rows.
    fn with(&self, rows: Tensor) -> Self {
        Self { index: self.index, heads: self.heads.clone(), rows }
    }
}

/// Some `heads` in one `row` of the node `index`.
fn view(nodes: &[Node], index: usize, row: usize, heads: &Range<usize>) -> Result<Tensor> {
    let node = nodes.iter().find(|node| node.index == index && node.heads.contains(&heads.start));
    let node = node.ok_or_else(|| Error::Misuse(format!("this rank does not hold heads {heads:?} of node {index}")))?;
    let column = |head: usize| (head - node.heads.start) * (node.rows.width() / node.heads.len());
    Ok(node.rows.rows(row..row + 1)?.columns(column(heads.start)..column(heads.end))?)
}

#[cfg(test)]
mod tests {
    use primus_rt_collectives::run_threads_strict;
    use primus_rt_kernels::Device;
    use primus_rt_kernels::ops::Recurrence;

    use super::*;

    const OP: DeltaRule =
        DeltaRule { key_heads: 1, value_heads: 1, key_dim: 16, value_dim: 16, recurrence: Recurrence::Delta };

    /// Summaries of these leaves, whose matrices M neither commute nor forget quickly.
    fn summaries(leaves: &[usize], heads: usize) -> Result<Tensor> {
        let value = |leaf: usize, i: usize| {
            let is_on_diagonal = i % 512 >= 256 && (i % 256).is_multiple_of(17);
            f32::from(is_on_diagonal) + ((leaf * 31 + i) * (i + 7) % 101) as f32 / 2000.0 - 0.025
        };
        let values = Vec::from_iter(leaves.iter().flat_map(|&leaf| (0..heads * 512).map(move |i| value(leaf, i))));
        Ok(Tensor::from_f32(&Device::cpu(), DType::F32, leaves.len(), heads * 512, &values)?)
    }

    #[test]
    fn trees_of_one_to_three_levels_give_the_states_of_a_scan_in_order() -> Result<()> {
        for (ranks, heads) in [(1, 3), (4, 1), (5, 20), (35, 3), (35, 16)] {
            let leaves = 2 * ranks;
            let zeros = |rows| Tensor::zeros(&Device::cpu(), DType::F32, rows, heads * 256);
            let want = OP.spread(&summaries(&Vec::from_iter(0..leaves), heads)?, &zeros(1)?)?;
            let errors = run_threads_strict(ranks, |mesh| {
                let group = mesh.world();
                let own = vec![group.rank(), leaves - 1 - group.rank()];
                let tree = StateTree { group, leaves, heads, own, holder: &|leaf| leaf.min(leaves - 1 - leaf) };
                let states = zeros(2)?;
                tree.scan(OP, &summaries(&tree.own, heads)?, &states)?;
                let want = tree.own.iter().map(|&leaf| want.rows(leaf..leaf + 1)?.to_f32());
                let want = want.collect::<Result<Vec<_>, _>>()?.concat();
                Ok(Vec::from_iter(states.to_f32()?.into_iter().zip(want).map(|(got, want)| (got - want).abs())))
            });
            assert!(errors.unwrap().concat().iter().all(|&error| error < 1e-4), "{ranks} ranks, {heads} heads");
        }
        Ok(())
    }
}
