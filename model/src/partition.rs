//! One of several equal takers of heads, channels or tokens.

use std::ops::Range;

use primus_rt_collectives::Group;

/// Number `rank` among `of`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Partition {
    pub rank: usize,
    pub of: usize,
}

impl Partition {
    pub const WHOLE: Self = Self { rank: 0, of: 1 };

    pub fn in_group(group: &Group) -> Self {
        Self { rank: group.rank(), of: group.size() }
    }

    /// Its part of `count` things. Parts differ by at most one.
    pub fn range(self, count: usize) -> Range<usize> {
        count * self.rank / self.of..count * (self.rank + 1) / self.of
    }

    /// The finest cut of `heads` into equal pieces that each taker needs just one of. Neighbours may take the same.
    pub fn of_heads(self, heads: usize) -> Self {
        let pieces = gcd(heads, self.of);
        Self { rank: self.rank / (self.of / pieces), of: pieces }
    }

    /// Which of some `shared` heads this share of their readers reads, as query heads do key heads.
    ///
    /// Equally many readers go with each entry, so a head may be listed twice, and by several takers.
    pub fn reads(self, shared: usize) -> Vec<usize> {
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
        let (readers, divisors) = (12, [1, 2, 3, 4, 6, 12]);
        for (shared, of) in divisors.into_iter().flat_map(|shared| divisors.map(|of| (shared, of))) {
            for share in (0..of).map(|rank| Partition { rank, of }) {
                let (own, reads) = (share.range(readers), share.reads(shared));
                for (index, reader) in own.clone().enumerate() {
                    assert_eq!(reads[index / (own.len() / reads.len())], reader / (readers / shared), "{share:?}");
                }
                assert!(reads.iter().all(|head| share.of_heads(shared).range(shared).contains(head)), "{share:?}");
            }
        }
    }
}
