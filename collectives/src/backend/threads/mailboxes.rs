//! Messages between threads. One lock guards them all, so a deadlock is seen the moment that it forms.

use std::collections::BTreeSet;
use std::mem;
use std::sync::{Condvar, Mutex, PoisonError};

use super::mailbox::{Batch, Mailbox, Message, PostedReceive, RankState};
use crate::backend::Label;
use crate::{Error, Result, lock};

/// The mailboxes of all ranks of a job.
pub(crate) struct Mailboxes {
    /// Strict mode: nothing is buffered, so batches must mirror each other, and all that are connected end together.
    strict: bool,
    state: Mutex<State>,
    /// The condition variable that each rank blocks on.
    wakeups: Vec<Condvar>,
}

struct State {
    mailboxes: Vec<Mailbox>,
    /// A deadlock or a mismatch, which ends every collective from then on.
    fault: Option<String>,
}

impl Mailboxes {
    pub fn new(size: usize, strict: bool) -> Self {
        let state = State { mailboxes: (0..size).map(|_| Mailbox::default()).collect(), fault: None };
        Self { strict, state: Mutex::new(state), wakeups: (0..size).map(|_| Condvar::new()).collect() }
    }

    /// [`Transport::swap`](crate::backend::host::Transport::swap) for `rank`.
    pub fn swap(
        &self,
        rank: usize,
        label: Label,
        outgoing: Vec<(usize, Vec<u8>)>,
        incoming: &[(usize, usize)],
    ) -> Result<Vec<Vec<u8>>> {
        let batch = Batch::new(label, &outgoing, incoming, self.strict);
        let mut state = lock(&self.state);
        let mailbox = &mut state.mailboxes[rank];
        if mailbox.rank_state != RankState::Running {
            return Err(Error::Aborted);
        }
        mailbox.waits = true;
        mailbox.batch = batch;
        for message in mem::take(&mut mailbox.inbox) {
            self.deliver(&mut state, rank, message);
        }
        for (receiver, bytes) in outgoing {
            let mirror = state.mailboxes[rank].batch.links.get(&receiver).map(|&[sends, receives]| [receives, sends]);
            self.deliver(&mut state, receiver, Message { source: rank, label, mirror, bytes });
            self.release(&mut state, receiver);
        }
        self.release(&mut state, rank);
        loop {
            if let Some(fault) = &state.fault {
                return Err(Error::Misuse(fault.clone()));
            } else if !state.mailboxes[rank].waits {
                return Ok(mem::take(&mut state.mailboxes[rank].batch.received));
            } else if state.waits_for_failed_rank(rank) {
                state.mailboxes[rank].rank_state = RankState::Aborted;
                self.wake_all();
                return Err(Error::Aborted);
            } else if state.all_wait() {
                let ranks: Vec<String> =
                    state.mailboxes.iter().zip(0..).map(|(mailbox, rank)| mailbox.describe(rank)).collect();
                self.fail(&mut state, format!("deadlock: {}", ranks.join("; ")));
            } else {
                state = self.wakeups[rank].wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    /// Gives `message` to the batch of `receiver`, if that expects one from its source and group, or else queues it.
    fn deliver(&self, state: &mut State, receiver: usize, message: Message) {
        let Mailbox { inbox, batch, .. } = &mut state.mailboxes[receiver];
        let index = batch.sources().position(|source| source == message.source);
        let Some(index) = index.filter(|_| batch.label.axis == message.label.axis) else { return inbox.push(message) };
        let PostedReceive { length, slot, .. } = batch.posted.remove(index);
        if let Some(fault) = batch.mismatch(receiver, length, &message) {
            return self.fail(state, fault);
        }
        batch.received[slot] = message.bytes;
        let receivers = &mut state.mailboxes[message.source].batch.receivers;
        if let Some(index) = receivers.iter().position(|&awaited| awaited == receiver) {
            receivers.remove(index);
        }
    }

    /// Ends the batch of `rank` and every batch connected to it, directly or not, once all their messages have arrived.
    fn release(&self, state: &mut State, rank: usize) {
        let mut linked = BTreeSet::from([rank]);
        let mut unseen = vec![rank];
        while let Some(mailbox) = unseen.pop().map(|rank| &state.mailboxes[rank]) {
            if !(mailbox.waits && mailbox.batch.is_served()) {
                return;
            }
            unseen.extend(mailbox.batch.links.keys().filter(|&&peer| linked.insert(peer)));
        }
        for rank in linked {
            state.mailboxes[rank].waits = false;
            self.wakeups[rank].notify_one();
        }
    }

    fn fail(&self, state: &mut State, fault: String) {
        state.fault.get_or_insert(fault);
        self.wake_all();
    }

    fn wake_all(&self) {
        self.wakeups.iter().for_each(Condvar::notify_one);
    }

    /// Notes that `rank` has ended, even if its groups live on.
    pub fn leave(&self, rank: usize, succeeded: bool) {
        let rank_state = &mut lock(&self.state).mailboxes[rank].rank_state;
        if *rank_state == RankState::Running {
            *rank_state = if succeeded { RankState::Succeeded } else { RankState::Failed };
        }
        self.wake_all();
    }

    /// Whether a failure of `rank` is only the effect of another's.
    pub fn was_aborted(&self, rank: usize) -> bool {
        lock(&self.state).mailboxes[rank].rank_state == RankState::Aborted
    }
}

impl State {
    /// Whether `rank` waits for a rank that has failed. Other ranks go on, since they may be about to fail in the same
    /// way.
    fn waits_for_failed_rank(&self, rank: usize) -> bool {
        let batch = &self.mailboxes[rank].batch;
        batch.sources().chain(batch.links.keys().copied()).any(|peer| self.mailboxes[peer].has_failed())
            || (self.all_wait() && self.mailboxes.iter().any(Mailbox::has_failed))
    }

    fn all_wait(&self) -> bool {
        self.mailboxes.iter().all(|mailbox| mailbox.rank_state != RankState::Running || mailbox.waits)
    }
}
