//! The built-in pipeline schedules: 1F1B, interleaved 1F1B and zero bubble.

use std::ops::Range;
use std::sync::Arc;

use primus_rt_model::api::Result;
use primus_rt_model::{Named, Recompute};

use super::{Action, Pipeline, Schedule, Work};

/// A built-in value of `parallel.schedule`. Below, there are `p` ranks, `v` chunks on each, and a rank takes `F`, `B`
/// and `W` for a micro-batch's forward, its inputs' gradient and its weights'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheduleKind {
    /// 1F1B: a rank idles for `(p − 1)(F + B + W)` of a step.
    OneForwardOneBackward,
    /// Interleaved 1F1B: a rank idles for `(p − 1)(F + B + W) / v`, given `p` micro-batches or more.
    Interleaved,
    /// ZB-H1: a rank idles for `(p − 1)(F + B − W)`, given `p` micro-batches or more and no recompute.
    ZeroBubble,
}

impl ScheduleKind {
    /// All built-in schedules, the default first.
    pub(crate) const ALL: [Self; 3] = [Self::OneForwardOneBackward, Self::Interleaved, Self::ZeroBubble];

    /// The value of `parallel.schedule`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::OneForwardOneBackward => "1f1b",
            Self::Interleaved => "interleaved",
            Self::ZeroBubble => "zero-bubble",
        }
    }
}

impl From<ScheduleKind> for Named<dyn Schedule> {
    fn from(kind: ScheduleKind) -> Self {
        Self { name: kind.name().into(), value: Arc::new(kind) }
    }
}

impl Schedule for ScheduleKind {
    fn actions(&self, pipeline: &Pipeline, micro_batches: usize) -> Result<Vec<Action>> {
        let of_rank = |rank| {
            let actions = alternate(rank, pipeline.ranks, pipeline.virtual_stages, micro_batches);
            let delay = weight_delay(rank, pipeline.recompute);
            if *self == Self::ZeroBubble && rank > 0 { defer_weights(&actions, delay) } else { actions }
        };
        Ok((0..pipeline.ranks).flat_map(of_rank).collect())
    }
}

/// A rank's 1F1B order: enough forwards to fill the pipeline, then one forward and one backward in turn, then the
/// remaining backwards.
fn alternate(rank: usize, ranks: usize, chunks_per_rank: usize, micro_batches: usize) -> Vec<Action> {
    let groups = groups(micro_batches, ranks);
    let order = |work, chunks: &[usize]| {
        let of_chunk = |group: &Range<usize>, chunk| group.clone().map(move |micro| Action { work, chunk, micro });
        groups.iter().flat_map(|group| chunks.iter().flat_map(move |&chunk| of_chunk(group, chunk))).collect::<Vec<_>>()
    };
    let mut chunks: Vec<_> = (0..chunks_per_rank).map(|turn| turn * ranks + rank).collect();
    let mut forwards = order(Work::Forward, &chunks).into_iter();
    chunks.reverse();

    let later_ranks = ranks - 1 - rank;
    let warm_up = match chunks_per_rank {
        1 => later_ranks,
        _ => 2 * later_ranks + (chunks_per_rank - 1) * groups.first().map_or(0, Range::len),
    };
    let mut actions: Vec<_> = forwards.by_ref().take(warm_up).collect();
    for backward in order(Work::Backward, &chunks) {
        actions.extend(forwards.next());
        actions.push(backward);
    }
    actions
}

/// The groups of micro-batches that a chunk takes before the rank turns to its next chunk, larger groups first.
///
/// A group of fewer than `ranks` would end before its first came round again, so a remainder is shared among the rest.
fn groups(micro_batches: usize, ranks: usize) -> Vec<Range<usize>> {
    let count = (micro_batches / ranks).max(1);
    let start = |group: usize| group * (micro_batches / count) + group.min(micro_batches % count);
    (0..count).map(|group| start(group)..start(group + 1)).collect()
}

/// How many weight passes `rank` can put off without taking more memory than the first rank.
///
/// It holds `rank` forward passes fewer. But a weight pass keeps each GEMM's input and output gradient, about as much as
/// a forward pass without recompute, and recompute cannot shrink those.
fn weight_delay(rank: usize, recompute: Recompute) -> usize {
    match recompute {
        Recompute::None => rank,
        Recompute::Selective => 2 * rank / 3,
        _ => 0,
    }
}

/// Splits each backward pass, and runs its weight-gradient half `delay` backward passes later.
fn defer_weights(actions: &[Action], delay: usize) -> Vec<Action> {
    let backwards = actions.iter().filter(|action| action.work == Work::Backward);
    let weights = backwards.map(|&action| Some(Action { work: Work::BackwardWeights, ..action }));
    let mut weights = std::iter::repeat_n(None, delay).chain(weights);
    let mut split = Vec::new();
    for &action in actions {
        if action.work == Work::Backward {
            split.push(Action { work: Work::BackwardInputs, ..action });
            split.extend(weights.next().flatten());
        } else {
            split.push(action);
        }
    }
    split.extend(weights.flatten());
    split
}
