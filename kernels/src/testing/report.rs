//! Comparing results, without stopping at the first that is wrong.

use super::Grid;

/// The error allowed in a tensor. A single element may be off by twice that, relative to the largest true value.
#[derive(Clone, Copy)]
pub(crate) struct Tolerance {
    /// The largest ratio of the error's root mean square to that of the true values.
    pub relative: f64,
    /// The least size of a true value: smaller ones are judged as if they were this large.
    pub floor: f64,
}

impl Tolerance {
    pub const fn relative(relative: f64) -> Self {
        Self { relative, floor: f64::MIN_POSITIVE }
    }
}

/// The errors and failures of one run of one case.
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
        let cols = want[0].len();
        let got = got.concat();
        let want = want.concat();
        self.bits.push((name.into(), xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&got))));

        let errors: Vec<f64> = got.iter().zip(&want).map(|(got, want)| (got - want).abs()).collect();
        let worst = (0..errors.len()).max_by(|&a, &b| errors[a].total_cmp(&errors[b])).unwrap();
        let largest = want.iter().fold(tolerance.floor, |largest, want| want.abs().max(largest));
        let overall = rms(&errors) / rms(&want).max(tolerance.floor);
        let peak = errors[worst] / largest;
        self.errors.push(format!("{name} {overall:.1e}"));
        let close = overall <= tolerance.relative && peak <= 2.0 * tolerance.relative;
        self.expect(close, || {
            let allowed = tolerance.relative;
            let got = got[worst];
            let want = want[worst];
            let at = [worst / cols, worst % cols];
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
