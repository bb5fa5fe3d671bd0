//! Comparing results, without stopping at the first that is wrong.

use super::Grid;

/// The error allowed in a tensor. Its worst element may be off by twice that, relative to its largest.
#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    /// The error's root mean square over that of the true values.
    pub relative: f64,
    /// True values that are smaller than this are judged as if they were this large.
    pub floor: f64,
}

impl Tolerance {
    pub const fn relative(relative: f64) -> Self {
        Self { relative, floor: f64::MIN_POSITIVE }
    }
}

/// What one run of one case found.
#[derive(Default)]
pub(crate) struct Report {
    pub errors: Vec<String>,
    pub failures: Vec<String>,
    /// A hash of each result.
    bits: Vec<(String, u64)>,
}

impl Report {
    pub fn compare(&mut self, name: &str, got: &Grid, want: &Grid, tolerance: Tolerance) {
        assert!(got.iter().map(Vec::len).eq(want.iter().map(Vec::len)), "{name} has the wrong shape");
        let (cols, got, want) = (want[0].len(), got.concat(), want.concat());
        self.bits.push((name.into(), xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&got))));

        let errors: Vec<f64> = got.iter().zip(&want).map(|(got, want)| (got - want).abs()).collect();
        let worst = (0..errors.len()).max_by(|&a, &b| errors[a].total_cmp(&errors[b])).unwrap();
        let largest = want.iter().fold(tolerance.floor, |largest, want| want.abs().max(largest));
        let (overall, peak) = (rms(&errors) / rms(&want).max(tolerance.floor), errors[worst] / largest);
        self.errors.push(format!("{name} {overall:.1e}"));
        let close = overall <= tolerance.relative && peak <= 2.0 * tolerance.relative;
        self.expect(close, || {
            let (allowed, got, want, at) = (tolerance.relative, got[worst], want[worst], [worst / cols, worst % cols]);
            format!(
                "{name} errs by {overall:.1e} (peak {peak:.1e}) of {allowed:.0e}; {at:?} is {got:.4e}, not {want:.4e}"
            )
        });
    }

    pub fn expect(&mut self, holds: bool, failure: impl FnOnce() -> String) {
        if !holds {
            self.failures.push(failure());
        }
    }

    pub fn expect_same_bits(&mut self, again: &Self) {
        let changed = self.bits.iter().filter(|result| !again.bits.contains(result));
        self.failures.extend(changed.map(|(name, _)| format!("{name} differs between two runs")));
    }
}

fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}
