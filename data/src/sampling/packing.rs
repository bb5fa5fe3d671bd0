//! Packs whole conversations into samples. Checkpoints rely on the result: it never changes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use crate::random::random;

/// The seed of the order among conversations of one length, which keeps a file's neighbours out of one sample.
const TIE_KEY: u64 = 3;

/// The conversations of each sample, as ranges of a corpus's tokens.
pub(crate) struct Packing {
    seq_len: usize,
    /// The conversations, sample after sample.
    conversations: Vec<Range<u64>>,
    /// Where each sample starts in `conversations`, and where the last one ends.
    edges: Vec<usize>,
}

impl Packing {
    /// Packs by best fit decreasing: longest first, each conversation joins the fullest sample that has room for it.
    /// None is longer than `seq_len`. The samples follow the order that their longest conversations have in the corpus.
    pub fn new(mut conversations: Vec<Range<u64>>, seq_len: usize) -> Self {
        conversations
            .sort_unstable_by_key(|tokens| (Reverse(tokens.end - tokens.start), random(TIE_KEY, tokens.start)));
        // A sample is known by where its longest conversation starts. This holds the room and that name of each.
        let mut samples = BTreeSet::<(u64, u64)>::new();
        let mut placed = Vec::with_capacity(conversations.len());
        for tokens in conversations {
            let len = tokens.end - tokens.start;
            let (room, sample) = samples.range((len, 0)..).next().copied().unwrap_or((seq_len as u64, tokens.start));
            samples.remove(&(room, sample));
            samples.insert((room - len, sample));
            placed.push((sample, tokens));
        }
        placed.sort_unstable_by_key(|(sample, tokens)| (*sample, tokens.start));
        let is_edge = |&at: &usize| at == 0 || at == placed.len() || placed[at - 1].0 != placed[at].0;
        let edges = (0..=placed.len()).filter(is_edge).collect();
        Self { seq_len, conversations: placed.into_iter().map(|(_, tokens)| tokens).collect(), edges }
    }

    pub fn samples(&self) -> u64 {
        self.edges.len() as u64 - 1
    }

    /// The number of positions in all samples, padding included.
    pub fn positions(&self) -> u64 {
        self.samples() * self.seq_len as u64
    }

    /// The number of tokens in all samples, without the padding.
    pub fn tokens(&self) -> u64 {
        self.conversations.iter().map(|tokens| tokens.end - tokens.start).sum()
    }

    /// The conversation that comes first in the corpus.
    pub fn first(&self) -> Option<Range<u64>> {
        self.conversations.iter().min_by_key(|tokens| tokens.start).cloned()
    }

    /// The conversations of the sample that holds `position`, which wraps at the last sample's end.
    pub fn sample_at(&self, position: u64) -> &[Range<u64>] {
        let sample = (position / self.seq_len as u64 % self.samples()) as usize;
        &self.conversations[self.edges[sample]..self.edges[sample + 1]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pack(lengths: impl IntoIterator<Item = u64>, seq_len: usize) -> Packing {
        let place = |end: &mut u64, len| Some(std::mem::replace(end, *end + len)..*end);
        Packing::new(lengths.into_iter().scan(0, place).collect(), seq_len)
    }

    #[test]
    fn the_packing_that_checkpoints_rely_on_stays() {
        let packing = pack([3, 7, 2, 10, 5, 3, 4], 10);
        let starts = |sample: u64| packing.sample_at(10 * sample).iter().map(|tokens| tokens.start).collect::<Vec<_>>();
        assert_eq!([0, 1, 2, 3, 4].map(starts), [vec![0, 3], vec![12], vec![22, 30], vec![10, 27], vec![0, 3]]);
    }

    #[test]
    fn lengths_like_real_chats_fill_97_percent_and_each_comes_once() {
        for (median, sigma, seq_len) in [(60.0, 0.6, 512), (350.0, 1.0, 2048), (1100.0, 0.5, 4096), (900.0, 1.2, 2048)]
        {
            // A log-normal length, from the sum of twelve uniform numbers.
            let normal = |row| (0..12).map(|term| random(row, term) as f64 / u64::MAX as f64).sum::<f64>() - 6.0;
            let lengths = (0..3000).map(|row| ((median * f64::exp(sigma * normal(row))) as u64).clamp(8, seq_len));
            let packing = pack(lengths, seq_len as usize);
            let fill = packing.tokens() as f64 / packing.positions() as f64;
            assert!(fill >= 0.97, "{fill} with a median of {median}");

            let samples: Vec<_> = (0..packing.samples()).map(|sample| packing.sample_at(sample * seq_len)).collect();
            assert!(samples.iter().all(|sample| sample.iter().map(|one| one.end - one.start).sum::<u64>() <= seq_len));
            let mut all = samples.concat();
            all.sort_by_key(|tokens| tokens.start);
            assert!(all.len() == 3000 && all.windows(2).all(|pair| pair[0].end == pair[1].start));
        }
    }
}
