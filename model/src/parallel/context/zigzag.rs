//! The zigzag layout: which tokens of a micro-batch each context-parallel rank holds.
//!
//! A ring of n > 1 ranks splits each sequence into 2n *segments*. Ring rank r takes segments r and 2n − 1 − r, which
//! balances the work of causal attention. Ulysses splits each segment again, into one *run* of consecutive tokens for
//! each of its ranks. With `ring = 2` and `ulysses = 2`:
//!
//! ```text
//! segment        |   0   |   1   |   2   |   3   |
//! run            | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |
//! context rank   | 0 | 1 | 2 | 3 | 2 | 3 | 0 | 1 |
//! part           |       0       |       1       |
//! ```
//!
//! So a rank has two *parts*, or one without a ring, and each part is one run of every sequence. The rank's rows are
//! ordered by part, then by sequence. Between sublayers, sequence parallelism shards those rows again.

use std::ops::Range;

use primus_rt_collectives::{Axis, Mesh};
use primus_rt_kernels::Tensor;

use crate::error::Result;
use crate::partition::Partition;

/// One rank's place in the zigzag layout of one micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ZigzagLayout {
    pub ring: Partition,
    pub ulysses: Partition,
    /// The number of sequences in the micro-batch.
    pub sequences: usize,
    /// Tokens per run. The last runs may reach past `seq_len`, into padding that is masked and has no loss.
    pub run_length: usize,
    pub seq_len: usize,
}

impl ZigzagLayout {
    /// This rank's layout. `halo` is how many tokens a convolution looks back. Runs are at least that long, so one
    /// neighbour has them all.
    pub fn new(mesh: &Mesh, sequences: usize, seq_len: usize, halo: usize) -> Self {
        let [ring, ulysses] = [Axis::Ring, Axis::Ulysses].map(|axis| Partition::in_group(mesh.group(axis)));
        let layout = Self { ring, ulysses, sequences, run_length: 0, seq_len };
        let shortest = if layout.runs() > 1 { halo } else { 0 };
        let run_length = seq_len.div_ceil(layout.runs()).max(shortest).next_multiple_of(mesh.group(Axis::Tp).size());
        Self { run_length, ..layout }
    }

    /// The layout as another `rank` of the context group sees it, or `None` if there is no such rank.
    pub fn of_rank(self, rank: usize) -> Option<Self> {
        let ring = Partition { rank: rank / self.ulysses.of, ..self.ring };
        let ulysses = Partition { rank: rank % self.ulysses.of, ..self.ulysses };
        (ring.rank < ring.of).then_some(Self { ring, ulysses, ..self })
    }

    /// The layout after the Ulysses all-to-all, in which each run is a whole segment.
    pub fn after_ulysses(self) -> Self {
        Self { ulysses: Partition::WHOLE, run_length: self.run_length * self.ulysses.of, ..self }
    }

    /// The number of runs that a rank holds of each sequence: two with a ring, and one without.
    pub fn parts(self) -> usize {
        self.ring.of.min(2)
    }

    /// The number of runs in a sequence, over all ranks.
    pub fn runs(self) -> usize {
        self.parts() * self.ring.of * self.ulysses.of
    }

    /// The number of tokens on a rank, padding included.
    pub fn rows(self) -> usize {
        self.parts() * self.sequences * self.run_length
    }

    /// The index, within a sequence, of the run that is this rank's `part`.
    pub fn run_of(self, part: usize) -> usize {
        self.segment(self.ring.rank, part) * self.ulysses.of + self.ulysses.rank
    }

    /// The context rank that holds `run`, and which of its parts that is.
    pub fn holder(self, run: usize) -> (usize, usize) {
        let segment = run / self.ulysses.of;
        let part = segment / self.ring.of;
        (self.segment(segment, part) * self.ulysses.of + run % self.ulysses.of, part)
    }

    /// A view of one `part` of a tensor whose rows are ordered by part.
    pub fn part_of(self, tensor: &Tensor, part: usize) -> Result<Tensor> {
        let rows = tensor.height() / self.parts();
        Ok(tensor.rows(part * rows..(part + 1) * rows)?)
    }

    /// Maps this rank's `rows` to the micro-batch, skipping padding. Each item is a range of rows, counted from
    /// `rows.start`, and the range of the micro-batch's tokens that they hold.
    pub fn token_ranges(self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        (0..self.parts() * self.sequences).filter_map(move |index| {
            let first_row = index * self.run_length;
            let first_token = self.run_of(index / self.sequences) * self.run_length;
            let unpadded = self.seq_len.saturating_sub(first_token).min(self.run_length);
            let start = first_row.max(rows.start);
            let end = (first_row + unpadded).min(rows.end);
            let token = index % self.sequences * self.seq_len + first_token + start - first_row;
            (start < end).then(|| (start - rows.start..end - rows.start, token..token + end - start))
        })
    }

    /// Selects this rank's rows from `values`, which has one entry for each token of the micro-batch.
    pub fn select(self, values: &[i32], padding: i32) -> Vec<i32> {
        let mut own = vec![padding; self.rows()];
        for (rows, tokens) in self.token_ranges(0..self.rows()) {
            own[rows].copy_from_slice(&values[tokens]);
        }
        own
    }

    /// The segment that is this `part` of a ring rank. The map is its own inverse.
    fn segment(self, ring_rank: usize, part: usize) -> usize {
        if part == 0 { ring_rank } else { 2 * self.ring.of - 1 - ring_rank }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(ring: usize, ulysses: usize, run_length: usize, seq_len: usize) -> impl Iterator<Item = ZigzagLayout> {
        (0..ring * ulysses).map(move |rank| ZigzagLayout {
            ring: Partition { rank: rank / ulysses, of: ring },
            ulysses: Partition { rank: rank % ulysses, of: ulysses },
            sequences: 2,
            run_length,
            seq_len,
        })
    }

    #[test]
    fn a_ring_zigzags_and_pads_at_the_end() {
        let tokens: Vec<_> = (0..14).collect();
        let selected: Vec<_> = ranks(2, 1, 2, 7).map(|layout| layout.select(&tokens, -1)).collect();
        assert_eq!(selected, [[0, 1, 7, 8, 6, -1, 13, -1], [2, 3, 9, 10, 4, 5, 11, 12]]);
    }

    #[test]
    fn each_run_has_one_holder() {
        for (ring, ulysses) in [(1, 1), (1, 3), (2, 1), (3, 2)] {
            for (rank, layout) in ranks(ring, ulysses, 1, 12).enumerate() {
                let holds = |part| layout.holder(layout.run_of(part)) == (rank, part);
                assert!((0..layout.parts()).all(holds), "{layout:?}");
            }
        }
    }
}
