//! Functions of one f32 with no branch or call, so that loops over them vectorize. All propagate NaN.

/// 2⁻⁶⁰, below which a factor counts as zero. Multiplying by less could give subnormals, which are slow on many CPUs.
pub(crate) const NEGLIGIBLE: f32 = 1.0 / (1u64 << 60) as f32;

/// `x`, or zero if its magnitude is below `least`.
#[inline(always)]
pub(crate) fn flush(x: f32, least: f32) -> f32 {
    if x.abs() < least { 0.0 } else { x }
}

/// `eˣ` for x ≤ 0, or zero where that is [`NEGLIGIBLE`].
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Adding this constant rounds an f32 to an integer, and leaves that integer plus 127 in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let x = if x < -64.0 { -64.0 } else { x };
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let twos = rounded - ROUNDER;
    let rest = x - twos * LN_2[0] - twos * LN_2[1];
    let series = polynomial(rest, [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    flush(series * f32::from_bits(rounded.to_bits() << 23), NEGLIGIBLE)
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// The derivative of [`sigmoid`].
#[inline(always)]
pub(crate) fn sigmoid_slope(x: f32) -> f32 {
    let small = exp(-x.abs());
    small / ((1.0 + small) * (1.0 + small))
}

/// `ln(1 + eˣ)`.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    // ln(1 + y) = 2 artanh(y / (2 + y)), whose argument is at most a third.
    let small = exp(-x.abs());
    let ratio = small / (2.0 + small);
    let series = polynomial(ratio * ratio, [1.0, 1.0 / 3.0, 1.0 / 5.0, 1.0 / 7.0, 1.0 / 9.0, 1.0 / 11.0, 1.0 / 13.0]);
    (if x < 0.0 { 0.0 } else { x }) + 2.0 * ratio * series
}

#[inline(always)]
pub(crate) fn relu(x: f32) -> f32 {
    if x <= 0.0 { 0.0 } else { x }
}

/// The density of the standard normal distribution.
#[inline(always)]
pub(crate) fn normal_density(x: f32) -> f32 {
    0.398_942_3 * exp(-0.5 * x * x)
}

/// The standard normal distribution function, within 7.5e-8 by formula 26.2.17 of Abramowitz and Stegun.
#[inline(always)]
pub(crate) fn normal_distribution(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series = polynomial(t, [0.0, 0.319_381_53, -0.356_563_78, 1.781_477_9, -1.821_255_9, 1.330_274_5]);
    let tail = normal_density(x) * series;
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Evaluates a polynomial whose `coefficients` start with the constant term.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    coefficients[..N - 1].iter().rfold(coefficients[N - 1], |sum, coefficient| sum * x + coefficient)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    #[test]
    fn functions_are_within_a_few_roundings() {
        for x in (-4000..=4000).map(|step| step as f32 / 100.0) {
            let exact = f64::from(x);
            let logistic = testing::sigmoid(x.into());
            for (name, got, want) in [
                ("exp", exp(-x.abs()), (-exact.abs()).exp()),
                ("sigmoid", sigmoid(x), logistic),
                ("sigmoid_slope", sigmoid_slope(x), logistic * testing::sigmoid(-exact)),
                ("softplus", softplus(x), exact.exp().ln_1p()),
            ] {
                assert!((f64::from(got) / want - 1.0).abs() < 5e-7, "{name} at {x} is {got}, not {want}");
            }
        }
    }

    #[test]
    fn infinities_saturate_and_nan_is_passed_on() {
        let functions = [exp, sigmoid, sigmoid_slope, softplus];
        assert_eq!(functions.map(|function| function(f32::NEG_INFINITY)), [0.0; 4]);
        assert_eq!([sigmoid(f32::INFINITY), softplus(f32::INFINITY)], [1.0, f32::INFINITY]);
        assert!(functions.iter().all(|function| function(f32::NAN).is_nan()));
    }
}
