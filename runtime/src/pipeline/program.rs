//! A rank's program: its actions, with the point-to-point transfers between pipeline stages.

use std::collections::{BTreeMap, HashMap};

use super::{Action, Message, ResolvedSchedule, Work, deadlock};
use crate::Result;

/// One entry of a rank's program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Instruction {
    /// Runs one pass. `last` marks the chunk's last action of the step, after which its gradients can be reduced. It
    /// also marks an input-gradient half that only weight-gradient halves follow.
    Compute { action: Action, last: bool },
    /// Starts transfers. Only the action that reads a message has to wait for it.
    P2pBatch(P2pBatch),
}

impl Instruction {
    /// The transfers that this starts, if any.
    pub(super) fn batch(&self) -> Option<&P2pBatch> {
        match self {
            Self::P2pBatch(batch) => Some(batch),
            Self::Compute { .. } => None,
        }
    }
}

/// One batch of transfers, each with the rank at its other end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct P2pBatch {
    pub sends: Vec<(usize, Message)>,
    pub receives: Vec<(usize, Message)>,
}

impl ResolvedSchedule {
    /// The program of `rank` for one step. It fails, on every rank alike, if any rank could deadlock.
    pub(crate) fn program(&self, rank: usize) -> Result<Vec<Instruction>> {
        let mut programs = self.programs()?;
        check_deadlock(&self.name, &programs)?;
        Ok(programs.swap_remove(rank))
    }

    /// Simulates the step with equal chunks, and has both ends start each transfer at the time when its message is
    /// made, or at the end of that [round](Self::in_rounds).
    ///
    /// So all ranks share one order of transfers, and those of one moment make one batch. A receiver that is busy at
    /// that moment starts the transfer before its action, which then overlaps it.
    pub(super) fn programs(&self) -> Result<Vec<Vec<Instruction>>> {
        let ends = if self.is_in_rounds { self.rounds()? } else { self.end_times(Work::usual_duration)? };
        let mut exchanges = vec![BTreeMap::<u64, P2pBatch>::new(); ends.len()];
        for (sender, (actions, ends)) in self.actions.iter().zip(&ends).enumerate() {
            for (action, &time) in actions.iter().zip(ends) {
                let Some(message) = action.output(self.holders.len()) else { continue };
                let receiver = self.holders[message.to];
                if receiver != sender {
                    exchanges[sender].entry(time).or_default().sends.push((receiver, message));
                    exchanges[receiver].entry(time).or_default().receives.push((sender, message));
                }
            }
        }
        let ranks = self.actions.iter().zip(&ends).zip(exchanges);
        Ok(ranks.map(|((actions, ends), exchanges)| merge(actions, ends, exchanges)).collect())
    }
}

/// One rank's actions and exchanges, in the order of the times at which they end.
fn merge(actions: &[Action], ends: &[u64], exchanges: BTreeMap<u64, P2pBatch>) -> Vec<Instruction> {
    let mut lasts = HashMap::new();
    for &action in actions {
        let [of_all, but_weights] = lasts.entry(action.chunk).or_insert([action; 2]);
        *of_all = action;
        if action.work != Work::BackwardWeights {
            *but_weights = action;
        }
    }
    let is_last = |action: Action| lasts[&action.chunk][usize::from(action.work == Work::BackwardInputs)] == action;
    let computes = actions.iter().map(|&action| Instruction::Compute { action, last: is_last(action) });
    let exchanges = exchanges.into_iter().map(|(time, exchange)| (time, Instruction::P2pBatch(exchange)));
    let mut timed: Vec<_> = ends.iter().copied().zip(computes).chain(exchanges).collect();
    // The sort is stable, so a message is made before it is sent.
    timed.sort_by_key(|&(time, _)| time);
    timed.into_iter().map(|(_, instruction)| instruction).collect()
}

/// Runs the programs under the worst that a transport may do: nothing is buffered, and a batch blocks its rank until
/// each of its peers is in a batch that mirrors it and can end too.
pub(super) fn check_deadlock(name: &str, programs: &[Vec<Instruction>]) -> Result<()> {
    let mut queues: Vec<_> =
        programs.iter().map(|program| program.iter().filter_map(Instruction::batch).peekable()).collect();
    loop {
        let current: Vec<_> = queues.iter_mut().map(|queue| queue.peek().copied()).collect();
        let ending = ending_batches(&current);
        if ending.iter().all(Option::is_none) {
            return deadlock(name, current.into_iter()).map_or(Ok(()), Err);
        }
        for (queue, exchange) in queues.iter_mut().zip(ending) {
            queue.next_if(|_| exchange.is_some());
        }
    }
}

/// Those of the ranks' `current` batches that can end.
pub(super) fn ending_batches<'a>(current: &[Option<&'a P2pBatch>]) -> Vec<Option<&'a P2pBatch>> {
    let mut ending = current.to_vec();
    while let Some(blocked) = (0..ending.len()).find(|&rank| is_blocked(rank, &ending)) {
        ending[blocked] = None;
    }
    ending
}

/// Whether `rank` has a batch with a transfer that its peer's batch lacks.
fn is_blocked(rank: usize, batches: &[Option<&P2pBatch>]) -> bool {
    batches[rank].is_some_and(|P2pBatch { sends, receives }| {
        sends.iter().any(|&(peer, message)| !batches[peer].is_some_and(|its| its.receives.contains(&(rank, message))))
            || receives
                .iter()
                .any(|&(peer, message)| !batches[peer].is_some_and(|its| its.sends.contains(&(rank, message))))
    })
}
