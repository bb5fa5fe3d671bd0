//! Pipeline schedules: which rank holds each chunk of the model, and the order in which it works on them.
//!
//! A [`Schedule`] lists computations alone. [`Schedule::program`] adds the transfers between ranks, and checks that
//! they cannot deadlock. Nothing here touches a device, and a run without a pipeline is one rank with one chunk.

mod balance;
mod builtin;
mod program;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

pub(crate) use self::balance::balance;
pub(crate) use self::builtin::{ScheduleKind, round_robin};
pub(crate) use self::program::{Exchange, Instruction};
use crate::{Error, Result};

/// What an [`Action`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Forward,
    Backward,
    /// The half of a backward pass that the chunk before waits for.
    BackwardInputs,
    /// The other half, which nothing waits for.
    BackwardWeights,
}

impl Work {
    /// Its time in units of a forward, as matrix products have it.
    fn usual_duration(self) -> u64 {
        if self == Self::Backward { 2 } else { 1 }
    }
}

/// One chunk's work on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Action {
    pub work: Work,
    pub chunk: usize,
    pub micro: usize,
}

/// A tensor that goes from a chunk to its neighbour, `to`: an output, or the gradient of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Message {
    to: usize,
    is_gradient: bool,
    pub micro: usize,
}

impl Action {
    /// What it needs from another of the model's `chunks`.
    pub fn input(self, chunks: usize) -> Option<Message> {
        let message = |is_gradient| Message { to: self.chunk, is_gradient, micro: self.micro };
        match self.work {
            Work::Forward => (self.chunk > 0).then(|| message(false)),
            Work::Backward | Work::BackwardInputs => (self.chunk + 1 < chunks).then(|| message(true)),
            Work::BackwardWeights => None,
        }
    }

    /// What it makes for another of the model's `chunks`.
    pub fn output(self, chunks: usize) -> Option<Message> {
        let message = |to, is_gradient| Message { to, is_gradient, micro: self.micro };
        match self.work {
            Work::Forward => (self.chunk + 1 < chunks).then(|| message(self.chunk + 1, false)),
            Work::Backward | Work::BackwardInputs => self.chunk.checked_sub(1).map(|to| message(to, true)),
            Work::BackwardWeights => None,
        }
    }
}

/// The computations of one step.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    /// The rank of each chunk, in the model's order.
    holders: Vec<usize>,
    /// Each rank's actions, in its order.
    actions: Vec<Vec<Action>>,
}

impl Schedule {
    /// Checks that each chunk's holder, and no other rank, takes each micro-batch forward and then backward, once.
    pub fn new(holders: Vec<usize>, actions: Vec<Vec<Action>>, micro_batches: usize) -> Result<Self> {
        let mut done = vec![Vec::new(); holders.len() * micro_batches];
        for (rank, action) in with_ranks(&actions) {
            if holders.get(action.chunk) != Some(&rank) || action.micro >= micro_batches {
                return Err(faulty(format!("rank {rank} has no such chunk or micro-batch as in {action:?}")));
            }
            done[action.chunk * micro_batches + action.micro].push(action.work);
        }
        for (index, works) in done.iter().enumerate() {
            use Work::{Backward, BackwardInputs, BackwardWeights, Forward};
            if !matches!(works[..], [Forward, Backward] | [Forward, BackwardInputs, BackwardWeights]) {
                let (chunk, micro) = (index / micro_batches, index % micro_batches);
                return Err(faulty(format!("chunk {chunk} takes micro-batch {micro} through {works:?}")));
            }
        }
        Ok(Self { holders, actions })
    }

    /// The same order without the backward passes.
    pub fn forwards(&self) -> Self {
        self.only(|action| action.work == Work::Forward)
    }

    /// The same order for some of the micro-batches.
    pub fn of_micro_batches(&self, keep: impl Fn(usize) -> bool) -> Self {
        self.only(|action| keep(action.micro))
    }

    /// The share of a step for which a rank waits, if all chunks cost the same.
    pub fn idle_share(&self) -> Result<f64> {
        let step = self.end_times(Work::usual_duration)?.into_iter().flatten().max().unwrap_or(1);
        let work: u64 = self.actions.iter().flatten().map(|action| action.work.usual_duration()).sum();
        Ok(1.0 - work as f64 / (step * self.actions.len() as u64) as f64)
    }

    fn only(&self, keep: impl Fn(&Action) -> bool) -> Self {
        let actions = self.actions.iter().map(|actions| actions.iter().copied().filter(&keep).collect()).collect();
        Self { holders: self.holders.clone(), actions }
    }

    /// When each action ends, if it starts as soon as its rank and its input are ready, and transfers take no time.
    fn end_times(&self, duration: impl Fn(Work) -> u64) -> Result<Vec<Vec<u64>>> {
        let (chunks, mut sent_at) = (self.holders.len(), HashMap::new());
        let mut ends = vec![Vec::new(); self.actions.len()];
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for (actions, ends) in self.actions.iter().zip(&mut ends) {
                while let Some(action) = actions.get(ends.len())
                    && let Some(arrival) = action.input(chunks).map_or(Some(0), |input| sent_at.remove(&input))
                {
                    let end = arrival.max(ends.last().copied().unwrap_or(0)) + duration(action.work);
                    sent_at.extend(action.output(chunks).map(|output| (output, end)));
                    ends.push(end);
                    has_moved = true;
                }
            }
        }
        let stuck = self.actions.iter().zip(&ends).map(|(actions, ends)| actions.get(ends.len()));
        deadlock(stuck).map_or(Ok(ends), Err)
    }
}

/// A rank's `sequences`, cut into runs of `micro_batch`. The last may be shorter.
pub(crate) fn micro_batches(sequences: usize, micro_batch: usize) -> Vec<Range<usize>> {
    (0..sequences).step_by(micro_batch).map(|first| first..sequences.min(first + micro_batch)).collect()
}

fn with_ranks<T>(lists: &[Vec<T>]) -> impl Iterator<Item = (usize, &T)> {
    lists.iter().enumerate().flat_map(|(rank, list)| list.iter().map(move |item| (rank, item)))
}

/// The error for ranks that cannot go on, given what each has left to do next.
fn deadlock(next: impl Iterator<Item = Option<impl std::fmt::Debug>>) -> Option<Error> {
    let waits: Vec<_> =
        next.enumerate().filter_map(|(rank, next)| Some(format!("rank {rank} in {:?}", next?))).collect();
    (!waits.is_empty()).then(|| faulty(format!("it would deadlock, with {}", waits.join(", "))))
}

fn faulty(problem: String) -> Error {
    Error::refused(format!("the pipeline's schedule cannot run: {problem}"))
}
