//! Sampling a token from logits.

use primus_rt_runtime::{Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A pseudo-random number in [0, 1) for the token at `index`.
pub(super) fn uniform(seed: u64, index: usize) -> f64 {
    (xxh3_64_with_seed(&(index as u64).to_le_bytes(), seed) >> 11) as f64 / (1u64 << 53) as f64
}

/// The token at the quantile `uniform` of the softmax; at temperature 0, the first of the likeliest.
pub(super) fn choose(logits: &[f32], temperature: f64, uniform: f64) -> Result<i32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let likeliest = logits.iter().position(|&logit| logit == largest);
    let Some(likeliest) = likeliest.filter(|_| logits.iter().all(|logit| logit.is_finite())) else {
        return Err(Error::failed("the model's logits are not finite; use an earlier checkpoint"));
    };
    if temperature == 0.0 {
        return Ok(likeliest as i32);
    }
    let weights = logits.iter().map(|&logit| (f64::from(logit - largest) / temperature).exp());
    let mut left = uniform * weights.clone().sum::<f64>();
    let reached = |weight| {
        left -= weight;
        left < 0.0
    };
    Ok(weights.clone().position(reached).unwrap_or(likeliest) as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_come_as_often_as_the_softmax_says() {
        // At temperature 2 the weights are 1, 2, 0 and 5.
        let logits = [1.0f32, 4.0, 1e-30, 25.0].map(f32::ln);
        let mut counts = [0.0f64; 4];
        (0..8000).for_each(|index| counts[choose(&logits, 2.0, uniform(7, index)).unwrap() as usize] += 1.0);
        assert!(
            counts.iter().zip([1e3, 2e3, 0.0, 5e3]).all(|(got, want)| (got - want).abs() <= 0.1 * want),
            "{counts:?}"
        );
    }

    #[test]
    fn greedy_takes_the_first_of_the_likeliest() {
        assert_eq!(choose(&[0.0, 3.0, 3.0], 0.0, 0.9), Ok(1));
        assert_eq!(choose(&[0.0, 3.0, 2.9], 1e-300, 0.9), Ok(1));
        assert!(choose(&[0.0, f32::NAN], 0.0, 0.9).is_err());
    }
}
