//! The ranks that hold parts of a matrix, and the choice of the one that orthogonalizes it: its *home* rank.

use std::collections::BTreeSet;
use std::ops::Range;

use primus_rt_collectives::{Axis, Layout, Mesh};
use primus_rt_kernels::padded;

use super::newton_schulz;
use crate::params::Parameter;
use crate::zero::BufferId;

/// One logical matrix, such as `k_proj` or one expert's `up_proj`.
pub(super) struct Matrix {
    pub buffer: BufferId,
    /// The range of the flat buffer that one tensor-parallel piece takes.
    pub span: Range<usize>,
    /// The length of each shard of that buffer.
    pub shard_len: usize,
    pub shape: Shape,
    /// The factor that gives the orthogonalized matrix the usual RMS of an AdamW update, which is 0.2.
    pub gain: f64,
}

/// How a matrix lies in a batch, padding included.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    /// The rows and columns of one piece.
    pub piece: [usize; 2],
    /// The numbers of pieces that tensor parallelism cuts the rows and the columns into. At least one of them is 1.
    pub cuts: [usize; 2],
    /// Whether a piece ends in rows of zeros that the flat buffer does not store, as LoRA's A does.
    pub has_extra_rows: bool,
}

impl Matrix {
    pub fn new(buffer: BufferId, shard_len: usize, parameter: &Parameter) -> Self {
        let dims = [parameter.rows, parameter.columns];
        let [rows, columns] = dims.map(|dim| dim.stored());
        let cuts = dims.map(|dim| dim.pieces());
        let shape = Shape { piece: [padded(rows), columns], cuts, has_extra_rows: padded(rows) > rows };
        let gain = 0.2 * (dims[0].whole().max(dims[1].whole()) as f64).sqrt();
        Self { buffer, span: parameter.span(), shard_len, shape, gain }
    }

    /// The shards that hold some of the matrix.
    fn shards(&self) -> Range<usize> {
        self.span.start / self.shard_len..self.span.end.div_ceil(self.shard_len)
    }
}

impl Shape {
    /// The rows and columns of the whole matrix.
    pub fn whole(self) -> [usize; 2] {
        [self.piece[0] * self.cuts[0], self.piece[1] * self.cuts[1]]
    }

    pub fn len(self) -> usize {
        self.whole().iter().product()
    }

    pub fn cost(self) -> u128 {
        newton_schulz::cost(self.whole())
    }
}

/// The ranks of a pipeline stage that hold the same matrices: all of them, or those with the same experts.
///
/// Holder number `(replica × shards + shard) × tp + tp_rank` is the world's rank `ranks[holder]`.
pub(super) struct Holders {
    pub ranks: Vec<usize>,
    /// This rank's number among the holders.
    pub own: usize,
    shards: usize,
    tp: usize,
}

/// The elements of a matrix that one rank holds.
pub(super) struct Held {
    /// Their range in the flat buffer.
    pub in_buffer: Range<usize>,
    /// The index of the first one in the matrix's pieces, taken one after the other.
    pub in_matrix: usize,
    /// Whether the home rank gets them from this rank, and not from another that holds a copy.
    pub is_source: bool,
}

impl Holders {
    pub fn new(mesh: &Mesh, of_experts: bool) -> Self {
        let Layout { pp, tp, ep, replicas, .. } = mesh.layout();
        let stage = mesh.world().size() / pp;
        let first = mesh.group(Axis::Pp).rank() * stage;
        let has_same_experts = |rank: &usize| rank / tp % ep == mesh.group(Axis::Ep).rank();
        let ranks = Vec::from_iter((first..first + stage).filter(|rank| !of_experts || has_same_experts(rank)));
        // For experts, the tensor-parallel ranks are shards.
        let tp = if of_experts { 1 } else { tp };
        let own = ranks.partition_point(|&rank| rank < mesh.world().rank());
        Self { own, shards: ranks.len() / replicas / tp, tp, ranks }
    }

    /// The matrices that each holder is the home rank of, the costliest first and equal shapes together.
    ///
    /// A matrix goes to a rank that holds some of it, unless that rank would then have more than an even share of the
    /// work. It then goes to the rank with the least.
    pub fn share_out(&self, mut matrices: Vec<Matrix>) -> Vec<Vec<Matrix>> {
        matrices.sort_by_key(|matrix| std::cmp::Reverse((matrix.shape.cost(), matrix.shape)));
        let count = self.ranks.len();
        let even_share = matrices.iter().map(|matrix| matrix.shape.cost()).sum::<u128>().div_ceil(count as u128);
        let mut shares = Vec::from_iter((0..count).map(|_| Vec::new()));
        let mut loads = vec![0; count];
        let mut by_load = BTreeSet::from_iter((0..count).map(|holder| (0, holder)));
        for matrix in matrices {
            let cost = matrix.shape.cost();
            let middle = matrix.span.start.midpoint(matrix.span.end) / matrix.shard_len;
            let near = self.of_shards(middle..middle + 1).map(|holder| (loads[holder], holder)).min();
            let chosen = near.filter(|(load, _)| load + cost <= even_share).or(by_load.first().copied());
            let (load, home) = chosen.unwrap_or_default();
            by_load.remove(&(load, home));
            by_load.insert((load + cost, home));
            loads[home] += cost;
            shares[home].push(matrix);
        }
        shares
    }

    /// Every holder that has elements of `matrix`, with those elements.
    pub fn all_held(&self, matrix: &Matrix, home: usize) -> impl Iterator<Item = (usize, Held)> {
        self.of_shards(matrix.shards()).filter_map(move |holder| Some((holder, self.held(matrix, home, holder)?)))
    }

    /// The elements of `matrix` that `holder` has, if any. The `home` rank gathers from its own replica.
    pub fn held(&self, matrix: &Matrix, home: usize, holder: usize) -> Option<Held> {
        let Matrix { span, shard_len, shape, .. } = matrix;
        let shard = holder / self.tp % self.shards;
        let in_buffer = span.start.max(shard * shard_len)..span.end.min((shard + 1) * shard_len);
        // Neighbouring tensor-parallel ranks have copies of a piece if there are fewer pieces than ranks.
        let copies = self.tp / (shape.cuts[0] * shape.cuts[1]);
        let copy = |holder: usize| (holder / (self.tp * self.shards), holder % copies);
        (!in_buffer.is_empty()).then(|| Held {
            in_matrix: holder % self.tp / copies * shape.piece[0] * shape.piece[1] + in_buffer.start - span.start,
            is_source: copy(holder) == copy(home),
            in_buffer,
        })
    }

    /// The holders of these shards, in all replicas and tensor-parallel ranks.
    fn of_shards(&self, shards: Range<usize>) -> impl Iterator<Item = usize> {
        let replicas = (0..self.ranks.len()).step_by(self.shards * self.tp);
        replicas.flat_map(move |first| first + shards.start * self.tp..first + shards.end * self.tp)
    }
}
