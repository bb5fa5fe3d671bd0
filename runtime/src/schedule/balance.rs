//! Cutting a model into chunks of about equal cost.

use std::ops::Range;

/// The best way found to cut some first blocks into some chunks. Less is better, field by field.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cut {
    dearest: u128,
    squares: u128,
    /// Where its last chunk starts. Of equal cuts, the one that spares the early ranks wins: they hold most activations.
    last_start: usize,
}

/// `count` runs of blocks, none empty, of which the dearest is as cheap as it can be, and the others are even.
///
/// There must be at least `count` blocks.
pub(crate) fn balance(costs: &[f64], count: usize) -> Vec<Range<usize>> {
    let mut before = vec![0];
    costs.iter().for_each(|&cost| before.push(before[before.len() - 1] + cost as u128));
    let extend = |cut: Cut, blocks: Range<usize>| {
        let cost = before[blocks.end] - before[blocks.start];
        Cut { dearest: cut.dearest.max(cost), squares: cut.squares + cost * cost, last_start: blocks.start }
    };

    // best[c][s] cuts the first `c + 1 + s` blocks into `c + 1` chunks.
    let spare = costs.len() - count;
    let mut best = vec![Vec::from_iter((0..=spare).map(|s| extend(Cut::default(), 0..1 + s)))];
    for c in 1..count {
        let options = |s| best[c - 1][..=s].iter().zip(c..).map(move |(&cut, start)| extend(cut, start..c + 1 + s));
        let row = (0..=spare).filter_map(|s| options(s).min()).collect();
        best.push(row);
    }

    let (mut chunks, mut end) = (Vec::new(), costs.len());
    for (c, row) in best.iter().enumerate().rev() {
        let start = row[end - c - 1].last_start;
        chunks.push(start..std::mem::replace(&mut end, start));
    }
    chunks.reverse();
    chunks
}
