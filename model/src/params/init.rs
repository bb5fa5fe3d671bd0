//! Initial values: a function of the seed, the tensor's name and the element's index, so every layout gets the same.
//!
//! A checkpoint stores only the seed of tensors that were frozen at these values, so they must never change.

use std::collections::BTreeMap;
use std::f32::consts::TAU;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Region;

/// The distribution of a parameter's initial values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Init {
    Constant(f32),
    /// A normal distribution around zero, with this standard deviation.
    Normal(f32),
    /// A uniform distribution around zero, up to this magnitude.
    Uniform(f32),
    /// `exp(x)` is uniform in this range.
    LogOfUniform([f32; 2]),
    /// `softplus(x)` is log-uniform in this range.
    InverseSoftplusOfLogUniform([f32; 2]),
}

/// The weights that a model starts with for one seed, from [`Model::random_weights`](crate::Model::random_weights).
pub struct RandomWeights {
    pub(crate) seed: u64,
    pub(crate) inits: BTreeMap<String, Init>,
}

impl RandomWeights {
    /// The values of `region`, unless the model has no such tensor.
    pub fn read(&self, region: &Region) -> Option<Vec<f32>> {
        self.inits.get(&region.name).map(|init| init.values(self.seed, region))
    }
}

impl Init {
    /// The initial values of `region`, row by row.
    pub fn values(self, seed: u64, region: &Region) -> Vec<f32> {
        let key = xxh3_64_with_seed(region.name.as_bytes(), seed);
        region.tabulate(|first, row| {
            for (index, value) in (first as u64..).zip(row) {
                *value = self.draw(split_mix(key, index));
            }
        })
    }

    fn draw(self, bits: u64) -> f32 {
        let u = open_unit(bits as u32);
        let v = open_unit((bits >> 32) as u32);
        match self {
            Self::Constant(value) => value,
            Self::Normal(deviation) => deviation * (-2.0 * u.ln()).sqrt() * (TAU * v).cos(),
            Self::Uniform(bound) => bound * (2.0 * u - 1.0),
            Self::LogOfUniform([low, high]) => (low + u * (high - low)).ln(),
            Self::InverseSoftplusOfLogUniform([low, high]) => (low * (high / low).powf(u)).exp_m1().ln(),
        }
    }
}

/// Output number `index` of the SplitMix64 generator that starts at `key`.
fn split_mix(key: u64, index: u64) -> u64 {
    let mut x = key.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// A uniform number in (0, 1), never at either end, so that its logarithm is finite.
fn open_unit(bits: u32) -> f32 {
    ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(name: &str) -> Region {
        Region::whole(name, &[200, 500])
    }

    fn mean(values: impl ExactSizeIterator<Item = f32>) -> f64 {
        let count = values.len();
        values.map(f64::from).sum::<f64>() / count as f64
    }

    #[test]
    fn normal_values_have_the_moments_of_a_normal() {
        let values = Init::Normal(0.02).values(0, &whole("w"));
        let moment = |power| mean(values.iter().map(|x| (x / 0.02).powi(power)));
        assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.02 && (moment(4) - 3.0).abs() < 0.1);
    }

    #[test]
    fn gates_start_in_their_ranges() {
        let rates: Vec<_> = Init::LogOfUniform([0.0, 16.0]).values(0, &whole("a")).iter().map(|x| x.exp()).collect();
        assert!(rates.iter().all(|&rate| rate > 0.0 && rate < 16.001));
        assert!((mean(rates.into_iter()) - 8.0).abs() < 0.05);

        let biases = Init::InverseSoftplusOfLogUniform([1e-3, 1e-1]).values(0, &whole("dt"));
        let exponents: Vec<_> = biases.iter().map(|x| x.exp().ln_1p().log10()).collect();
        assert!(exponents.iter().all(|exponent| (-3.001..-0.999).contains(exponent)));
        assert!((mean(exponents.into_iter()) + 2.0).abs() < 0.01);
    }

    #[test]
    fn a_value_depends_on_seed_name_and_index_alone() {
        let init = Init::Normal(1.0);
        let all = init.values(7, &whole("w"));
        let part = init.values(7, &Region { rows: 3..5, columns: 10..12, ..whole("w") });
        assert_eq!(part, [all[1510], all[1511], all[2010], all[2011]]);
        assert_ne!(all[0], init.values(8, &whole("w"))[0]);
        assert_ne!(all[0], init.values(7, &whole("v"))[0]);
    }
}
