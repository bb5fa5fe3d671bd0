//! Assigns units to pipeline chunks so as to minimize the slowest chunk's FLOPs, the LM head included.

use std::ops::Range;

/// The best split found of the first few units into a few chunks. Smaller is better, compared field by field.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cut {
    /// The cost of the slowest chunk.
    slowest: u128,
    /// The sum of the chunks' squared costs, which is least where they are even.
    squares: u128,
    /// The first unit of the last chunk. A tie goes to the split that spares the early ranks, which hold most
    /// activations.
    last_start: usize,
}

/// Splits the units into `count` ranges, none empty, so that the slowest costs as little as it can and the rest are
/// even.
///
/// There must be at least `count` units.
pub fn balance(costs: &[f64], count: usize) -> Vec<Range<usize>> {
    let mut before = vec![0];
    costs.iter().for_each(|&cost| before.push(before[before.len() - 1] + cost as u128));
    let extend = |cut: Cut, units: Range<usize>| {
        let cost = before[units.end] - before[units.start];
        Cut { slowest: cut.slowest.max(cost), squares: cut.squares + cost * cost, last_start: units.start }
    };

    // best[c][s] splits the first `c + 1 + s` units into `c + 1` chunks.
    let spare = costs.len() - count;
    let mut best = vec![Vec::from_iter((0..=spare).map(|s| extend(Cut::default(), 0..1 + s)))];
    for c in 1..count {
        let options = |s| best[c - 1][..=s].iter().zip(c..).map(move |(&cut, start)| extend(cut, start..c + 1 + s));
        let row = (0..=spare).filter_map(|s| options(s).min()).collect();
        best.push(row);
    }

    let mut chunks = Vec::new();
    let mut end = costs.len();
    for (c, row) in best.iter().enumerate().rev() {
        let start = row[end - c - 1].last_start;
        chunks.push(start..std::mem::replace(&mut end, start));
    }
    chunks.reverse();
    chunks
}
