//! Random numbers as a function of a key and an index. Checkpoints rely on these values: they never change.

/// Output `index` of the SplitMix64 generator that `key` seeds.
pub(crate) fn random(key: u64, index: u64) -> u64 {
    let mut z = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The image of `index` under the pseudo-random permutation of `0..len` that `key` selects.
///
/// A Feistel network permutes the next even power of two, and is applied again until the result falls below `len`.
pub(crate) fn permute(index: u64, len: u64, key: u64) -> u64 {
    const ROUNDS: u64 = 8;
    // Narrower halves would reach only a few of the permutations of a short list.
    const MIN_HALF_BITS: u32 = 3;
    let half_bits = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(MIN_HALF_BITS);
    let mask = (1 << half_bits) - 1;
    let mut value = index;
    loop {
        let mut left = value >> half_bits;
        let mut right = value & mask;
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (random(random(key, round), right) & mask));
        }
        value = left << half_bits | right;
        if value < len {
            return value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_is_splitmix64() {
        assert_eq!([random(0, 0), random(0, 1)], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn a_permutation_is_a_bijection() {
        for len in (1..70).chain([255, 256, 257, 1000, 4097]) {
            let mut values: Vec<u64> = (0..len).map(|index| permute(index, len, len)).collect();
            values.sort_unstable();
            assert!(values.into_iter().eq(0..len), "length {len}");
        }
    }

    #[test]
    fn every_item_is_as_likely_in_every_place() {
        let mut counts = [[0u32; 5]; 5];
        for key in 0..10_000 {
            (0..5).for_each(|index| counts[index][permute(index as u64, 5, key) as usize] += 1);
        }
        // Five standard deviations of 40.
        assert!(counts.as_flattened().iter().all(|count| count.abs_diff(2000) < 200), "{counts:?}");
    }

    #[test]
    fn neighbours_scatter_over_a_huge_range() {
        let len = 1_000_000_000_000;
        let mut tenths = [0u32; 10];
        (0..10_000).for_each(|index| tenths[(permute(index, len, 7) / (len / 10)) as usize] += 1);
        assert!(tenths.iter().all(|count| count.abs_diff(1000) < 150), "{tenths:?}");
    }
}
