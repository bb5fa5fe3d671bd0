//! Interleaves sources by weight, with no randomness.

use serde::{Deserialize, Serialize};

/// A source's weight, and how many samples it has given since the mix began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Share {
    pub weight: u64,
    pub drawn: u64,
}

/// Whole numbers in the proportions of `weights`, so that the order of a mix involves no rounding.
pub(super) fn whole_weights(weights: &[f64]) -> Vec<u64> {
    const SCALE: f64 = (1u64 << 40) as f64;
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| (weight / total * SCALE).round() as u64).collect()
}

/// Picks the source of the next sample, by Balinski and Young's quota method: of the sources that are not yet ahead
/// of their share, the one whose next sample is due first. No count is ever a whole sample away from its share.
pub(super) fn draw(shares: &mut [Share]) -> usize {
    let total: u128 = shares.iter().map(|share| u128::from(share.weight)).sum();
    let slot = shares.iter().map(|share| u128::from(share.drawn)).sum::<u128>() + 1;
    let counts = shares.iter().map(|share| (u128::from(share.drawn), u128::from(share.weight)));
    let source = counts
        .enumerate()
        .filter(|(_, (drawn, weight))| drawn * total < weight * slot)
        .min_by(|(_, (drawn_a, weight_a)), (_, (drawn_b, weight_b))| {
            ((drawn_a + 1) * weight_b).cmp(&((drawn_b + 1) * weight_a))
        })
        .map_or(0, |(source, _)| source);
    shares[source].drawn = shares[source].drawn.wrapping_add(1);
    source
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::random;

    #[test]
    fn every_prefix_is_within_one_sample_of_the_weights() {
        for seed in 0..200 {
            // Weights of very different sizes, some of them zero.
            let weight = |source| random(seed, source) % (1 << (random(seed, source + 100) % 12));
            let mut shares: Vec<_> = (0..=seed % 12).map(|source| Share { weight: weight(source), drawn: 0 }).collect();
            shares[0].weight += 1;
            let total: u64 = shares.iter().map(|share| share.weight).sum();
            for samples in 1..=total + 50 {
                draw(&mut shares);
                let near = |share: &Share| (share.drawn * total).abs_diff(share.weight * samples) < total;
                assert!(shares.iter().all(near), "after {samples} samples: {shares:?}");
            }
        }
    }
}
