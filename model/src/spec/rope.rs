//! Rotary position embeddings, and the ways to stretch them over longer sequences.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

use super::stored::yes;

pub(crate) const DEFAULT_THETA: f64 = 10_000.0;

/// RoPE's options. Pair i of the first `dim` channels is rotated by `theta^(-2i / dim)` radians per token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RopeSpec {
    pub dim: usize,
    pub theta: f64,
    /// Whether a pair is two adjacent channels, rather than one channel from each half.
    pub interleaved: bool,
    pub scaling: RopeScaling,
}

/// Which of RoPE's frequencies are divided by `factor`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
#[non_exhaustive]
pub enum RopeScaling {
    /// No scaling.
    None,
    /// Linear scaling (position interpolation): every frequency.
    #[non_exhaustive]
    Linear {
        /// The factor by which the context is stretched.
        factor: f64,
    },
    /// Dynamic NTK scaling, which raises the base only for sequences beyond the model's context length. Those are
    /// refused here, so no frequency is divided.
    #[non_exhaustive]
    Dynamic {
        /// The rate at which the base grows with the length.
        factor: f64,
    },
    /// Llama 3.1's scaling. It blends linearly in the number of rotations that a pair makes over the original length.
    #[non_exhaustive]
    Llama3 {
        /// The factor by which the context is stretched.
        factor: f64,
        /// The length that the model was first trained at.
        original_length: usize,
        /// Pairs with fewer rotations than this are divided by the whole `factor`. Default: 1.
        #[serde(default = "number::<1>")]
        low_freq_factor: f64,
        /// Pairs with more rotations than this keep their frequency. Default: 4.
        #[serde(default = "number::<4>")]
        high_freq_factor: f64,
    },
    /// YaRN's scaling. It blends linearly in a pair's index, and also multiplies the rotated channels by a factor.
    #[non_exhaustive]
    Yarn {
        /// The factor by which the context is stretched.
        factor: f64,
        /// The length that the model was first trained at.
        original_length: usize,
        /// Pairs with fewer rotations than this are divided by the whole `factor`. Default: 1.
        #[serde(default = "number::<1>")]
        beta_slow: f64,
        /// Pairs with more rotations than this keep their frequency. Default: 32.
        #[serde(default = "number::<32>")]
        beta_fast: f64,
        /// Whether the blend starts and ends on whole pairs. Default: true.
        #[serde(default = "yes")]
        truncate: bool,
        /// The factor on the rotary channels of q and k. Default: `1 + 0.1 ln(factor)`.
        attention_factor: Option<f64>,
    },
}

fn number<const N: u8>() -> f64 {
    N.into()
}

impl RopeSpec {
    pub fn new(dim: usize) -> Self {
        Self { dim, theta: DEFAULT_THETA, interleaved: false, scaling: RopeScaling::None }
    }

    /// The number of rotated pairs. An odd `dim` takes one more channel, as it does in transformers.
    pub fn pairs(&self) -> usize {
        self.dim.div_ceil(2)
    }

    /// Each pair's frequency in radians per token: transformers' `inv_freq`.
    pub fn frequencies(&self) -> impl Iterator<Item = f64> {
        (0..self.pairs()).map(|pair| {
            let frequency = self.theta.powf(-2.0 * pair as f64 / self.dim as f64);
            let (factor, kept) = self.blend(pair as f64, frequency);
            let kept = kept.clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        })
    }

    /// Under dynamic scaling, the base for a sequence of `lengths` times the context length.
    pub fn dynamic_theta(&self, lengths: f64) -> Option<f64> {
        let RopeScaling::Dynamic { factor } = self.scaling else { return None };
        let dim = self.dim as f64;
        Some(self.theta * (factor * (lengths - 1.0) + 1.0).powf(dim / (dim - 2.0)))
    }

    /// YaRN's attention factor, on the rotated channels of q and k.
    pub fn magnification(&self) -> f64 {
        match self.scaling {
            RopeScaling::Yarn { factor, attention_factor, .. } => attention_factor.unwrap_or(yarn_scale(factor, 1.0)),
            _ => 1.0,
        }
    }

    /// The scaling factor, by which the slowest frequencies are divided.
    pub fn stretch(&self) -> f64 {
        self.blend(0.0, 1.0).0
    }

    /// The scaling factor, and the share of a pair's frequency that is exempt from it.
    fn blend(&self, pair: f64, frequency: f64) -> (f64, f64) {
        match self.scaling {
            RopeScaling::None => (1.0, 1.0),
            RopeScaling::Linear { factor } => (factor, 0.0),
            RopeScaling::Dynamic { factor } => (factor, 1.0),
            RopeScaling::Llama3 { factor, original_length, low_freq_factor: low, high_freq_factor: high } => {
                (factor, (original_length as f64 * frequency / TAU - low) / (high - low))
            }
            RopeScaling::Yarn { factor, original_length, beta_slow, beta_fast, truncate, .. } => {
                let dim = self.dim as f64;
                let pair_with =
                    |turns: f64| dim * (original_length as f64 / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let first = pair_with(beta_fast);
                let last = pair_with(beta_slow);
                let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let first = first.max(0.0);
                let last = last.min(dim - 1.0);
                (factor, 1.0 - (pair - first) / if last == first { 0.001 } else { last - first })
            }
        }
    }
}

/// YaRN's attention factor (`mscale`) for a context that is `factor` times as long.
pub(crate) fn yarn_scale(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}
