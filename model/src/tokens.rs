//! Which tokens of a micro-batch a rank works on.
//!
//! Context parallelism cuts each sequence into equal *runs*. A ring of n ranks makes 2n *segments*, and ring rank r
//! takes segments r and 2n − 1 − r, which evens out causal attention. Each segment has a run for each Ulysses rank.
//! So a rank has one or two *parts*, each a run of every sequence, and its rows go part by part, sequence by sequence.
//! Between sublayers, tensor parallelism cuts those rows again.

use std::ops::{Div, Range, Rem};
use std::rc::Rc;
use std::sync::Arc;

use primus_rt_collectives::Axis;
use primus_rt_kernels::ops::Sequences;
use primus_rt_kernels::{DType, Tensor};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::api::{self, ContextExchange};
use crate::error::{Error, Result};
use crate::nn::{Context, RouterTokens, SequenceMode};
use crate::partition::Partition;
use crate::statistics::ExpertLoads;
use crate::zero::ShardedParams;

/// Some sequences of one length, one after another. Each slice has an entry per token.
#[derive(Clone, Copy, Debug)]
pub struct MicroBatch<'a> {
    /// Tokens per sequence.
    pub seq_len: usize,
    /// The input ids.
    pub tokens: &'a [i32],
    /// The ids to predict, or −1 where the prediction is not counted.
    pub targets: &'a [i32],
    /// How many tokens of its own document precede each token in its sequence. Nothing is carried across a zero.
    pub positions: &'a [i32],
}

/// One rank's runs of a micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ZigzagLayout {
    pub ring: Partition,
    pub ulysses: Partition,
    pub sequences: usize,
    /// Tokens per run. ZigzagLayout may reach past `seq_len`, into padding that nothing counts or sees.
    pub length: usize,
    seq_len: usize,
}

impl ZigzagLayout {
    /// `halo` is how far a convolution looks back, which must not be past the run before.
    pub fn new(batch: &MicroBatch, shards: &ShardedParams, halo: usize) -> Result<Self> {
        let (seq_len, tokens) = (batch.seq_len, batch.tokens.len());
        let whole = tokens > 0 && tokens.is_multiple_of(seq_len);
        if !whole || batch.targets.len() != tokens || batch.positions.len() != tokens {
            return Err(Error::Misuse(
                "a micro-batch needs whole sequences, with a target and a position per token".into(),
            ));
        }
        let [ring, ulysses] = [Axis::Ring, Axis::Ulysses].map(|axis| Partition::in_group(shards.group(axis)));
        let runs = Self { ring, ulysses, sequences: tokens / seq_len, length: 0, seq_len };
        let least = if runs.count() > 1 { halo } else { 0 };
        let length = seq_len.div_ceil(runs.count()).max(least).next_multiple_of(shards.group(Axis::Tp).size());
        Ok(Self { length, ..runs })
    }

    /// Those of a rank of the context group, if it has that rank.
    pub fn of_rank(self, rank: usize) -> Option<Self> {
        let ring = Partition { rank: rank / self.ulysses.of, ..self.ring };
        let ulysses = Partition { rank: rank % self.ulysses.of, ..self.ulysses };
        (ring.rank < ring.of).then_some(Self { ring, ulysses, ..self })
    }

    pub fn parts(self) -> usize {
        self.ring.of.min(2)
    }

    /// ZigzagLayout per sequence, on all ranks.
    pub fn count(self) -> usize {
        self.parts() * self.ring.of * self.ulysses.of
    }

    /// This rank's tokens.
    pub fn rows(self) -> usize {
        self.parts() * self.sequences * self.length
    }

    /// Which segment is this `part` of a ring rank.
    pub fn segment(self, ring_rank: usize, part: usize) -> usize {
        if part == 0 { ring_rank } else { 2 * self.ring.of - 1 - ring_rank }
    }

    /// Which run is this rank's `part`.
    pub fn own(self, part: usize) -> usize {
        self.segment(self.ring.rank, part) * self.ulysses.of + self.ulysses.rank
    }

    /// Who has `run`, by rank in the context group, and as which part.
    pub fn holder(self, run: usize) -> (usize, usize) {
        let (segment, ulysses_rank) = (run / self.ulysses.of, run % self.ulysses.of);
        let part = segment / self.ring.of;
        (self.segment(segment, part) * self.ulysses.of + ulysses_rank, part)
    }

    /// The stretches of this rank's `rows` that are not padding: each as rows from the first, and as tokens of the batch.
    pub fn places(self, rows: Range<usize>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        (0..self.parts() * self.sequences).filter_map(move |index| {
            let (first_row, first_token) = (index * self.length, self.own(index / self.sequences) * self.length);
            let real = self.seq_len.saturating_sub(first_token).min(self.length);
            let (start, end) = (first_row.max(rows.start), (first_row + real).min(rows.end));
            let token = index % self.sequences * self.seq_len + first_token + start - first_row;
            (start < end).then(|| (start - rows.start..end - rows.start, token..token + end - start))
        })
    }

    /// This rank's entries of `values`, which has one per token of the batch.
    pub fn take(self, values: &[i32], padding: i32) -> Vec<i32> {
        let mut own = vec![padding; self.rows()];
        self.places(0..self.rows()).for_each(|(rows, tokens)| own[rows].copy_from_slice(&values[tokens]));
        own
    }

    /// Those of this rank's rows of the stream.
    fn owners(self, batch: &MicroBatch, loads: &ExpertLoads, shards: &ShardedParams) -> Result<RouterTokens> {
        let (device, rows) = (shards.device(), Partition::in_group(shards.group(Axis::Tp)).range(self.rows()));
        let own = |values: &[i32]| self.take(values, -1)[rows.clone()].to_vec();
        let by_token = |of: fn(usize, usize) -> usize| {
            own(&Vec::from_iter((0..batch.tokens.len()).map(|token| of(token, self.seq_len) as i32)))
        };
        let pins = || {
            let tokens = own(batch.tokens).into_iter().zip(by_token(usize::rem));
            let keys = tokens.flat_map(|(id, place)| (0..loads.experts()).map(move |expert| pin(id, place, expert)));
            Tensor::from_f32(device, DType::F32, rows.len(), loads.experts(), &Vec::from_iter(keys))
        };
        let weights = vec![loads.balancing.sequence_weight as f32; self.sequences];
        Ok(RouterTokens {
            sequences: Tensor::from_i32(device, &by_token(usize::div))?,
            factors: Tensor::from_f32(device, DType::F32, 1, self.sequences, &weights)?,
            pins: loads.pinned.then(pins).transpose()?,
        })
    }

    /// The runs that the Ulysses group has together: this ring rank's segments.
    fn joined(self) -> Self {
        Self { ulysses: Partition::WHOLE, length: self.length * self.ulysses.of, ..self }
    }
}

/// How much a token leans to an expert, if routes are pinned. Adding a score to it changes no bit.
fn pin(id: i32, place: i32, expert: usize) -> f32 {
    let hash = xxh3_64_with_seed([id, place].map(i32::to_le_bytes).as_flattened(), expert as u64);
    (hash | 1 << 32) as f32
}

/// What a rank's blocks read of a micro-batch: an entry for each row of its runs.
pub(crate) struct Tokens {
    pub ids: Vec<i32>,
    pub targets: Vec<i32>,
    pub positions: Vec<i32>,
    pub context: Context,
}

impl Tokens {
    /// Each token of padding is a document of its own. There is an `exchange` under context parallelism.
    pub fn new(
        batch: &MicroBatch,
        runs: ZigzagLayout,
        shards: &ShardedParams,
        exchange: Option<Arc<dyn ContextExchange>>,
    ) -> Result<Self> {
        let (device, positions) = (shards.device(), runs.take(batch.positions, 0));
        let owners = shards.loads().map(|loads| runs.owners(batch, loads, shards)).transpose()?;
        let (earlier, sequences) = if let Some(exchange) = exchange {
            let (joined, all) = (runs.joined(), runs.joined().take(batch.positions, 0));
            let parts = all.chunks(joined.sequences * joined.length);
            let segments = parts.map(|part| Sequences::continuing(device, joined.length, part));
            let earlier =
                SequenceMode::ContextParallel { runs, segments: segments.collect::<Result<Rc<_>, _>>()?, exchange };
            (earlier, Sequences::continuing(device, runs.length, &positions)?)
        } else {
            (SequenceMode::Local, Sequences::new(device, runs.length, &positions)?)
        };
        let context = Context { sequences, earlier, owners, tokens: Some(api::Tokens::new(runs, batch.positions)) };
        Ok(Self { ids: runs.take(batch.tokens, 0), targets: runs.take(batch.targets, -1), positions, context })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(ring: usize, ulysses: usize, length: usize, seq_len: usize) -> impl Iterator<Item = ZigzagLayout> {
        (0..ring * ulysses).map(move |rank| {
            let (ring, ulysses) =
                (Partition { rank: rank / ulysses, of: ring }, Partition { rank: rank % ulysses, of: ulysses });
            ZigzagLayout { ring, ulysses, sequences: 2, length, seq_len }
        })
    }

    #[test]
    fn a_ring_zigzags_and_pads_at_the_end() {
        let tokens: Vec<_> = (0..14).collect();
        let taken: Vec<_> = ranks(2, 1, 2, 7).map(|runs| runs.take(&tokens, -1)).collect();
        assert_eq!(taken, [[0, 1, 7, 8, 6, -1, 13, -1], [2, 3, 9, 10, 4, 5, 11, 12]]);
    }

    #[test]
    fn each_run_has_one_holder() {
        for (ring, ulysses) in [(1, 1), (1, 3), (2, 1), (3, 2)] {
            for (rank, runs) in ranks(ring, ulysses, 1, 12).enumerate() {
                assert!((0..runs.parts()).all(|part| runs.holder(runs.own(part)) == (rank, part)), "{runs:?}");
            }
        }
    }
}
