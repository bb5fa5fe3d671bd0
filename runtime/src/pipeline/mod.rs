//! Pipeline schedules: which rank holds each chunk of the model, and the order in which it works on them. A chunk is a
//! range of units, and a unit is the embedding, a layer or the LM head.
//!
//! A [`Schedule`] lists computations alone. `ResolvedSchedule::program` adds the transfers between ranks, and checks
//! that they cannot deadlock. The executor then runs that program on the device. A run without pipeline parallelism is
//! one rank with one chunk.

mod analysis;
mod balance;
mod builtin_schedules;
mod executor;
mod p2p;
mod program;
mod schedule;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use primus_rt_model::Named;

pub use self::analysis::HeldPasses;
pub use self::balance::balance;
pub use self::builtin_schedules::ScheduleKind;
pub(crate) use self::executor::{Executor, span};
pub(crate) use self::program::{Instruction, P2pBatch};
pub use self::schedule::{Action, Pipeline, Schedule, Work};
use crate::{Error, Result};

impl Work {
    /// The time of this work in multiples of a forward pass, going by its GEMMs' FLOPs.
    fn usual_duration(self) -> u64 {
        if self == Self::Backward { 2 } else { 1 }
    }
}

/// A tensor that goes from a chunk to its neighbour, `to`: an output, or the gradient of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Message {
    to: usize,
    pub is_gradient: bool,
    pub micro: usize,
}

impl Action {
    /// The message that this action needs from another of the model's `chunks`.
    pub(crate) fn input(self, chunks: usize) -> Option<Message> {
        let message = |is_gradient| Message { to: self.chunk, is_gradient, micro: self.micro };
        match self.work {
            Work::Forward => (self.chunk > 0).then(|| message(false)),
            Work::Backward | Work::BackwardInputs => (self.chunk + 1 < chunks).then(|| message(true)),
            Work::BackwardWeights => None,
        }
    }

    /// The message that this action makes for another of the model's `chunks`.
    pub(crate) fn output(self, chunks: usize) -> Option<Message> {
        let message = |to, is_gradient| Message { to, is_gradient, micro: self.micro };
        match self.work {
            Work::Forward => (self.chunk + 1 < chunks).then(|| message(self.chunk + 1, false)),
            Work::Backward | Work::BackwardInputs => self.chunk.checked_sub(1).map(|to| message(to, true)),
            Work::BackwardWeights => None,
        }
    }
}

/// A schedule applied to one step's micro-batches: each rank's actions, checked to be complete.
#[derive(Clone, Debug)]
pub struct ResolvedSchedule {
    /// The schedule's name, for errors.
    name: Arc<str>,
    /// The rank of each chunk, in the model's order.
    holders: Vec<usize>,
    /// Each rank's actions, in its order.
    actions: Vec<Vec<Action>>,
    /// Whether transfers start only between [rounds](Self::in_rounds).
    is_in_rounds: bool,
}

/// The rank of each chunk, if `schedule` takes this pipeline and gives each of its ranks a chunk.
pub(crate) fn checked_placement(schedule: &Named<dyn Schedule>, pipeline: &Pipeline) -> Result<Vec<usize>> {
    schedule.value.check(pipeline).map_err(|error| Error::from(error).about(&key(&schedule.name)))?;
    let holders = schedule.value.placement(pipeline);
    let ranks = pipeline.ranks;
    let used: BTreeSet<_> = holders.iter().copied().collect();
    if !used.into_iter().eq(0..ranks) {
        let way_out = format!("its placement must use each rank from 0 to {} and no other", ranks - 1);
        return Err(faulty(&schedule.name, format!("it puts chunks on the ranks {holders:?}; {way_out}")));
    }
    Ok(holders)
}

impl ResolvedSchedule {
    /// Lists the schedule's actions, and checks that each chunk takes each micro-batch forward and then backward, once.
    pub(crate) fn new(schedule: &Named<dyn Schedule>, pipeline: &Pipeline, micro_batches: usize) -> Result<Self> {
        let name = schedule.name.clone();
        let holders = checked_placement(schedule, pipeline)?;
        let all =
            schedule.value.actions(pipeline, micro_batches).map_err(|error| Error::from(error).about(&key(&name)))?;
        let mut actions = vec![Vec::new(); pipeline.ranks];
        let chunks = holders.len();
        let mut done = vec![Vec::new(); chunks * micro_batches];
        for action in all {
            if action.chunk >= chunks || action.micro >= micro_batches {
                let sizes = format!("{chunks} chunks and {micro_batches} micro-batches");
                return Err(faulty(&name, format!("it lists {action:?}, but the step has only {sizes}")));
            }
            done[action.chunk * micro_batches + action.micro].push(action.work);
            actions[holders[action.chunk]].push(action);
        }
        for (index, works) in done.iter().enumerate() {
            use Work::{Backward, BackwardInputs, BackwardWeights, Forward};
            if !matches!(works[..], [Forward, Backward] | [Forward, BackwardInputs, BackwardWeights]) {
                let chunk = index / micro_batches;
                let micro = index % micro_batches;
                let way_out = "list Forward and then Backward, or Forward, BackwardInputs and BackwardWeights";
                let problem = format!("chunk {chunk} takes micro-batch {micro} through {works:?}; {way_out}");
                return Err(faulty(&name, problem));
            }
        }
        Ok(Self { name, holders, actions, is_in_rounds: false })
    }

    /// A shorter schedule with the same peak memory, for a dry run: enough micro-batches to reach the steady state, and
    /// the last one.
    pub(crate) fn shortened(&self) -> Self {
        let enough =
            self.actions.iter().map(|actions| most_in_flight(actions) + 1).fold(4 * self.actions.len() - 2, usize::max);
        let last = self.actions.iter().flatten().map(|action| action.micro).max();
        self.of_micro_batches(|micro| micro < enough || Some(micro) == last)
    }

    /// This schedule with all transfers between rounds, each of which is one action, or a forward and then a backward.
    ///
    /// If a rank's collectives share one queue, a transfer holds up those of both its ends until both have started it.
    /// Interleaved ranks are seldom between actions at the same time, but they have the slack to keep in step by rounds.
    pub(crate) fn in_rounds(self) -> Self {
        Self { is_in_rounds: true, ..self }
    }

    /// This schedule without the backward passes.
    pub(crate) fn forwards(&self) -> Self {
        self.only(|action| action.work == Work::Forward)
    }

    /// This schedule for some of the micro-batches.
    pub(crate) fn of_micro_batches(&self, keep: impl Fn(usize) -> bool) -> Self {
        self.only(|action| keep(action.micro))
    }

    /// The pipeline bubble: the share of a step for which a rank waits, if all chunks cost the same.
    pub(crate) fn idle_share(&self) -> Result<f64> {
        self.idle_share_at([1; 3])
    }

    fn only(&self, keep: impl Fn(&Action) -> bool) -> Self {
        let actions = self.actions.iter().map(|actions| actions.iter().copied().filter(&keep).collect()).collect();
        Self { name: self.name.clone(), holders: self.holders.clone(), actions, ..*self }
    }

    /// The time at which each action ends, if it starts as soon as its rank and its input are ready, and transfers take
    /// no time.
    fn end_times(&self, duration: impl Fn(Work) -> u64) -> Result<Vec<Vec<u64>>> {
        self.simulate(|work, last, arrival| last.map_or(arrival, |(_, end)| arrival.max(end)) + duration(work))
    }

    /// The [round](Self::in_rounds) of each action. A message arrives at the end of the round that makes it.
    fn rounds(&self) -> Result<Vec<Vec<u64>>> {
        self.simulate(|work, last, arrival| match last {
            Some((Work::Forward, round)) if work == Work::Backward && arrival < round => round,
            _ => last.map_or(arrival, |(_, round)| arrival.max(round)) + 1,
        })
    }

    /// The end of each action. `end_of` is given its work, the work and the end of the rank's last action, and the time
    /// at which its input arrives.
    fn simulate(&self, end_of: impl Fn(Work, Option<(Work, u64)>, u64) -> u64) -> Result<Vec<Vec<u64>>> {
        let chunks = self.holders.len();
        let mut sent_at = HashMap::new();
        let mut ends = vec![Vec::<u64>::new(); self.actions.len()];
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for (actions, ends) in self.actions.iter().zip(&mut ends) {
                while let Some(action) = actions.get(ends.len())
                    && let Some(arrival) = action.input(chunks).map_or(Some(0), |input| sent_at.remove(&input))
                {
                    let last = ends.last().map(|&end| (actions[ends.len() - 1].work, end));
                    let end = end_of(action.work, last, arrival);
                    sent_at.extend(action.output(chunks).map(|output| (output, end)));
                    ends.push(end);
                    has_moved = true;
                }
            }
        }
        let stuck = self.actions.iter().zip(&ends).map(|(actions, ends)| actions.get(ends.len()));
        deadlock(&self.name, stuck).map_or(Ok(ends), Err)
    }
}

/// Splits a rank's `sequences` into micro-batches of `micro_batch`. The last may be shorter.
pub(crate) fn micro_batches(sequences: usize, micro_batch: usize) -> Vec<Range<usize>> {
    (0..sequences).step_by(micro_batch).map(|first| first..sequences.min(first + micro_batch)).collect()
}

/// The most micro-batches that a rank has in flight at once.
fn most_in_flight(actions: &[Action]) -> usize {
    let ends: HashMap<_, _> = actions.iter().enumerate().map(|(index, action)| (action.micro, index)).collect();
    let mut begun = BTreeSet::new();
    let counts = actions.iter().enumerate().map(|(index, action)| {
        begun.insert(action.micro);
        let count = begun.len();
        if ends[&action.micro] == index {
            begun.remove(&action.micro);
        }
        count
    });
    counts.max().unwrap_or(0)
}

/// The error for ranks that cannot go on, given what each has left to do next.
fn deadlock(name: &str, next: impl Iterator<Item = Option<impl std::fmt::Debug>>) -> Option<Error> {
    let waits: Vec<_> =
        next.enumerate().filter_map(|(rank, next)| Some(format!("rank {rank} in {:?}", next?))).collect();
    let way_out = "list each action after those that make its input";
    (!waits.is_empty()).then(|| faulty(name, format!("it would deadlock, with {}; {way_out}", waits.join(", "))))
}

fn faulty(name: &str, problem: String) -> Error {
    Error::refused(problem).about(&key(name))
}

fn key(name: &str) -> String {
    format!("parallel.schedule = {name:?}")
}
