//! One metric of a run, downsampled to a bounded size however long the run is.

use serde::{Serialize, Serializer};

/// The most spans in a series: about the width of a plot, in pixels. It must be even.
const MOST_SPANS: usize = 1024;

/// A metric's values, summarized in spans of equal length. The length doubles when there are too many spans.
#[derive(Default, Serialize)]
pub(super) struct Series {
    spans: Vec<Span>,
    /// The newest value that is not null.
    last: Option<f64>,
    #[serde(skip)]
    doublings: u32,
}

/// A summary of the values of consecutive steps.
#[derive(Clone, Copy)]
struct Span {
    first_step: u64,
    last_step: u64,
    values: u64,
    nulls: u64,
    /// The mean. Like `low` and `high`, it means nothing if `values` is 0.
    mean: f64,
    low: f64,
    high: f64,
    step_of_high: u64,
}

impl Series {
    pub fn push(&mut self, step: u64, value: Option<f64>) {
        self.last = value.or(self.last);
        let span = Span::of(step, value);
        let is_open = |last: &&mut Span| last.values + last.nulls < 1 << self.doublings;
        if let Some(last) = self.spans.last_mut().filter(is_open) {
            *last = last.join(span);
            return;
        }
        if self.spans.len() == MOST_SPANS {
            self.spans = self.spans.as_chunks().0.iter().map(|&[first, second]| first.join(second)).collect();
            self.doublings += 1;
        }
        self.spans.push(span);
    }
}

impl Span {
    fn of(step: u64, value: Option<f64>) -> Self {
        Self {
            first_step: step,
            last_step: step,
            values: value.is_some().into(),
            nulls: value.is_none().into(),
            mean: value.unwrap_or(0.0),
            low: value.unwrap_or(f64::INFINITY),
            high: value.unwrap_or(f64::NEG_INFINITY),
            step_of_high: step,
        }
    }

    fn join(self, next: Self) -> Self {
        let values = self.values + next.values;
        let share = next.values as f64 / values.max(1) as f64;
        let higher = if next.high > self.high { next } else { self };
        Self {
            first_step: self.first_step,
            last_step: next.last_step,
            values,
            nulls: self.nulls + next.nulls,
            mean: self.mean * (1.0 - share) + next.mean * share,
            low: self.low.min(next.low),
            ..higher
        }
    }
}

/// Writes a span as a list, in the order in which `runs.js` unpacks it. Six digits are more than a plot shows.
impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let short = |value: f64| format!("{value:.5e}").parse::<f64>().ok().filter(|_| self.values > 0);
        let Self { first_step, last_step, nulls, step_of_high, .. } = *self;
        (first_step, last_step, nulls, short(self.mean), short(self.low), short(self.high), step_of_high)
            .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_keeps_every_step_and_both_extremes() {
        for steps in [3, 1024, 1025, 2049, 100_003] {
            let mut series = Series::default();
            let spike = steps / 2 + 1;
            let value = |step| (step > 1).then_some(if step == spike { 99.0 } else { 1.0 / step as f64 });
            (1..=steps).for_each(|step| series.push(step, value(step)));
            let spans = &series.spans;
            assert!((steps.min(513)..=1024).contains(&(spans.len() as u64)), "{steps} steps");
            assert!(spans.is_sorted_by(|span, next| span.last_step + 1 == next.first_step));
            for span in spans.iter().filter(|span| span.values > 0) {
                let values: Vec<_> = (span.first_step..=span.last_step).filter_map(value).collect();
                assert!((span.mean - values.iter().sum::<f64>() / values.len() as f64).abs() < 1e-12);
            }
            let whole = spans.iter().copied().reduce(Span::join).unwrap();
            assert_eq!((whole.last_step, whole.nulls, whole.step_of_high), (steps, 1, spike));
            assert_eq!((whole.low, whole.high), (1.0 / steps as f64, 99.0));
        }
    }
}
