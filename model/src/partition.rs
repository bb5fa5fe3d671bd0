//! One rank's share of something that a group of ranks divides: heads, channels, experts or tokens.

use std::ops::Range;

use primus_rt_collectives::Group;

/// Rank number `rank` in a group of `of` ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Partition {
    pub rank: usize,
    pub of: usize,
}

impl Partition {
    /// The only rank of a group of one, which holds everything.
    pub const WHOLE: Self = Self { rank: 0, of: 1 };

    pub fn in_group(group: &Group) -> Self {
        Self { rank: group.rank(), of: group.size() }
    }

    /// This rank's range of `count` items. The ranks' ranges differ in length by at most one.
    pub fn range(self, count: usize) -> Range<usize> {
        count * self.rank / self.of..count * (self.rank + 1) / self.of
    }

    /// This rank's place when `heads` are sharded into gcd(heads, ranks) equal pieces. If the pieces are fewer than the
    /// ranks, neighbouring ranks replicate one.
    pub fn of_heads(self, heads: usize) -> Self {
        let pieces = gcd(heads, self.of);
        Self { rank: self.rank / (self.of / pieces), of: pieces }
    }

    /// The key/value heads, out of `shared`, that this rank's query heads read.
    ///
    /// Each entry serves equally many query heads, so a head may be listed twice, and by several ranks.
    pub fn heads_read(self, shared: usize) -> Vec<usize> {
        let repeats = self.of / gcd(shared, self.of);
        self.range(shared * repeats).map(|entry| entry / repeats).collect()
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reader_finds_its_own_head_in_the_piece_that_its_rank_holds() {
        let readers = 12;
        let divisors = [1, 2, 3, 4, 6, 12];
        for (shared, of) in divisors.into_iter().flat_map(|shared| divisors.map(|of| (shared, of))) {
            for share in (0..of).map(|rank| Partition { rank, of }) {
                let own = share.range(readers);
                let reads = share.heads_read(shared);
                for (index, reader) in own.clone().enumerate() {
                    assert_eq!(reads[index / (own.len() / reads.len())], reader / (readers / shared), "{share:?}");
                }
                assert!(reads.iter().all(|head| share.of_heads(shared).range(shared).contains(head)), "{share:?}");
            }
        }
    }
}
