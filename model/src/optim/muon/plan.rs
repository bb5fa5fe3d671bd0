//! One rank's part in a Muon update, planned once: what it sends, orthogonalizes and gets back in each round.
//!
//! Rounds bound the memory. All holders derive the same plan, so their messages pair up without any being agreed on.

use std::ops::Range;

use primus_rt_collectives::Mesh;

use super::holders::{Held, Holders, Matrix, Shape};
use crate::optim::part::Part;
use crate::params::Kind;
use crate::zero::ShardedParams;

/// The most elements that a rank orthogonalizes in one round, unless a single matrix has more.
const ROUND_LEN: usize = if cfg!(test) { 1 << 14 } else { 1 << 27 };
/// A smaller matrix counts as this many elements, which keeps a batch within the vendors' limit of 65,535 GEMMs.
const LEAST_LEN: usize = 1 << 12;

/// One gather to the home ranks, their Newton-Schulz iterations, and the scatter back.
#[derive(Default)]
pub(super) struct Round {
    /// The matrices that this rank orthogonalizes.
    pub batches: Vec<Batch>,
    /// The other ranks' elements of those.
    pub transfers: Vec<Transfer>,
    /// The elements that this rank holds, of any rank's matrices.
    pub segments: Vec<Segment>,
}

/// Matrices of one shape, which one GEMM serves. Their pieces lie one after the other in one tensor.
pub(super) struct Batch {
    pub shape: Shape,
    pub count: usize,
}

/// Consecutive elements of one of a round's batches.
#[derive(Clone)]
pub(super) struct Place {
    pub batch: usize,
    pub range: Range<usize>,
}

/// Another rank, by its number in the world. It gets the result, and sends the direction if `is_source`.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub rank: usize,
    pub is_source: bool,
}

/// Elements of a batch that another rank holds.
pub(super) struct Transfer {
    pub holder: Link,
    pub place: Place,
}

/// Consecutive elements of one of the optimizer's parts.
pub(super) struct Segment {
    /// The index of the part, and the range within it.
    pub part: usize,
    pub range: Range<usize>,
    pub gain: f64,
    pub home: Home,
}

/// Where a segment is orthogonalized.
pub(super) enum Home {
    Here(Place),
    /// On another rank. `is_source` is then about this rank.
    Away(Link),
}

/// The rounds for the dense matrices, and then those for the experts'. `parts` are in the order of their buffers.
pub(super) fn rounds(shards: &ShardedParams, parts: &[Part]) -> Vec<Round> {
    let of_kind = |of_experts: bool| {
        let buffers = shards.trainable_buffers().filter(|(id, _)| (id.key.kind == Kind::Experts) == of_experts);
        let matrices = buffers.flat_map(|(id, ownership)| {
            let parameters = ownership.parameters().iter();
            let projections = parameters.filter(|parameter| parameter.is_projection && parameter.is_trainable());
            projections.map(move |parameter| Matrix::new(id, ownership.len(), parameter))
        });
        plan(shards.mesh(), of_experts, matrices.collect(), parts)
    };
    [false, true].into_iter().flat_map(of_kind).collect()
}

fn plan(mesh: &Mesh, of_experts: bool, matrices: Vec<Matrix>, parts: &[Part]) -> Vec<Round> {
    let holders = Holders::new(mesh, of_experts);
    let mut rounds: Vec<Round> = Vec::new();
    for (home, matrices) in holders.share_out(matrices).iter().enumerate() {
        for (index, matrices) in split_into_rounds(matrices).enumerate() {
            if index == rounds.len() {
                rounds.push(Round::default());
            }
            for matrix in matrices {
                if home == holders.own {
                    rounds[index].add_own(matrix, &holders, parts);
                } else if let Some(held) = holders.held(matrix, home, holders.own) {
                    let link = Link { rank: holders.ranks[home], is_source: held.is_source };
                    rounds[index].segments.push(Segment::new(matrix, &held, Home::Away(link), parts));
                }
            }
        }
    }
    rounds
}

fn split_into_rounds(mut rest: &[Matrix]) -> impl Iterator<Item = &[Matrix]> {
    std::iter::from_fn(move || {
        let totals = rest.iter().scan(0, |total, matrix| {
            *total += matrix.shape.len().max(LEAST_LEN);
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= ROUND_LEN).count();
        rest.split_off(..count.max(1))
    })
}

impl Round {
    /// Adds a matrix whose home is this rank.
    fn add_own(&mut self, matrix: &Matrix, holders: &Holders, parts: &[Part]) {
        if self.batches.last().is_none_or(|batch| batch.shape != matrix.shape) {
            self.batches.push(Batch { shape: matrix.shape, count: 0 });
        }
        let batch = self.batches.len() - 1;
        let origin = self.batches[batch].count * matrix.shape.len();
        self.batches[batch].count += 1;
        for (holder, held) in holders.all_held(matrix, holders.own) {
            let start = origin + held.in_matrix;
            let place = Place { batch, range: start..start + held.in_buffer.len() };
            if holder == holders.own {
                let segment = Segment::new(matrix, &held, Home::Here(place), parts);
                if !self.segments.last_mut().is_some_and(|last| last.absorb(&segment)) {
                    self.segments.push(segment);
                }
            } else {
                let holder = Link { rank: holders.ranks[holder], is_source: held.is_source };
                self.transfers.push(Transfer { holder, place });
            }
        }
    }
}

impl Segment {
    fn new(matrix: &Matrix, held: &Held, home: Home, parts: &[Part]) -> Self {
        let Range { start, end } = held.in_buffer;
        let part = parts.partition_point(|part| (part.buffer, part.in_buffer().end) <= (matrix.buffer, start));
        let origin = parts[part].in_buffer().start;
        Self { part, range: start - origin..end - origin, gain: matrix.gain, home }
    }

    /// Takes in `next` if one kernel launch can serve both, as it can a layer's experts. Returns whether it did.
    fn absorb(&mut self, next: &Self) -> bool {
        let (Home::Here(place), Home::Here(next_place)) = (&mut self.home, &next.home) else { return false };
        let follows = (self.part, self.range.end, self.gain) == (next.part, next.range.start, next.gain)
            && (place.batch, place.range.end) == (next_place.batch, next_place.range.start);
        if follows {
            self.range.end = next.range.end;
            place.range.end = next_place.range.end;
        }
        follows
    }
}
