//! Timing the kernels of a stretch of work.

use std::collections::BTreeMap;

use super::Event;
use crate::Result;

/// The time that all launches of one kernel took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name, or the product's with its shape.
    pub name: String,
    /// How often it was launched.
    pub launches: usize,
    /// Their total, in milliseconds.
    pub ms: f64,
}

/// One launch.
pub(super) struct Span {
    pub name: String,
    pub start: Event,
    pub end: Event,
}

/// Totals by name, slowest first. The spans must have ended.
pub(super) fn summarise(spans: Vec<Span>) -> Result<Vec<KernelTime>> {
    let mut totals = BTreeMap::<String, (usize, f64)>::new();
    for Span { name, start, end } in spans {
        let (launches, ms) = totals.entry(name).or_default();
        *launches += 1;
        *ms += end.milliseconds_since(&start)?;
    }
    let mut times: Vec<_> =
        totals.into_iter().map(|(name, (launches, ms))| KernelTime { name, launches, ms }).collect();
    times.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    Ok(times)
}
