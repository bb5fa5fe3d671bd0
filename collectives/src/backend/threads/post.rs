//! Messages between threads. One lock guards them all, so a deadlock is seen the moment that it forms.

use std::collections::BTreeSet;
use std::mem;
use std::sync::{Condvar, Mutex, PoisonError};

use super::desk::{Batch, Desk, Letter, Life, Wanted};
use crate::backend::Label;
use crate::{Error, Result, lock};

pub(super) struct Post {
    /// Whether batches must mirror each other, and end together with all that they are linked to.
    strict: bool,
    state: Mutex<State>,
    /// One for each rank.
    bells: Vec<Condvar>,
}

struct State {
    desks: Vec<Desk>,
    /// A deadlock or a mismatch, which ends every collective from then on.
    fault: Option<String>,
}

impl Post {
    pub fn new(size: usize, strict: bool) -> Self {
        let state = State { desks: (0..size).map(|_| Desk::default()).collect(), fault: None };
        Self { strict, state: Mutex::new(state), bells: (0..size).map(|_| Condvar::new()).collect() }
    }

    /// [`Transport::swap`](crate::backend::host::Transport::swap) for `rank`.
    pub fn swap(
        &self,
        rank: usize,
        label: Label,
        outgoing: Vec<(usize, Vec<u8>)>,
        incoming: &[(usize, usize)],
    ) -> Result<Vec<Vec<u8>>> {
        let (batch, mut state) = (Batch::new(label, &outgoing, incoming, self.strict), lock(&self.state));
        let desk = &mut state.desks[rank];
        if desk.life != Life::Running {
            return Err(Error::Aborted);
        }
        (desk.waits, desk.batch) = (true, batch);
        for letter in mem::take(&mut desk.inbox) {
            self.deliver(&mut state, rank, letter);
        }
        for (reader, bytes) in outgoing {
            let mirror = state.desks[rank].batch.links.get(&reader).map(|&[sends, receives]| [receives, sends]);
            self.deliver(&mut state, reader, Letter { source: rank, label, mirror, bytes });
            self.release(&mut state, reader);
        }
        self.release(&mut state, rank);
        loop {
            if let Some(fault) = &state.fault {
                return Err(Error::Misuse(fault.clone()));
            } else if !state.desks[rank].waits {
                return Ok(mem::take(&mut state.desks[rank].batch.received));
            } else if state.is_stranded(rank) {
                state.desks[rank].life = Life::Aborted;
                self.ring_all();
                return Err(Error::Aborted);
            } else if state.is_at_a_standstill() {
                let ranks: Vec<String> = state.desks.iter().zip(0..).map(|(desk, rank)| desk.describe(rank)).collect();
                self.fail(&mut state, format!("deadlock: {}", ranks.join("; ")));
            } else {
                state = self.bells[rank].wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    /// Gives `letter` to the batch that `reader` is in, if that wants one from its source and group, and else keeps it.
    fn deliver(&self, state: &mut State, reader: usize, letter: Letter) {
        let Desk { inbox, batch, .. } = &mut state.desks[reader];
        let index = batch.sources().position(|source| source == letter.source);
        let Some(index) = index.filter(|_| batch.label.axis == letter.label.axis) else { return inbox.push(letter) };
        let Wanted { length, slot, .. } = batch.wanted.remove(index);
        if let Some(fault) = batch.mismatch(reader, length, &letter) {
            return self.fail(state, fault);
        }
        batch.received[slot] = letter.bytes;
        let readers = &mut state.desks[letter.source].batch.readers;
        if let Some(index) = readers.iter().position(|&awaited| awaited == reader) {
            readers.remove(index);
        }
    }

    /// Ends the batch of `rank` and all that are linked to it, however far, if they have all been served.
    fn release(&self, state: &mut State, rank: usize) {
        let (mut linked, mut unseen) = (BTreeSet::from([rank]), vec![rank]);
        while let Some(desk) = unseen.pop().map(|rank| &state.desks[rank]) {
            if !(desk.waits && desk.batch.is_served()) {
                return;
            }
            unseen.extend(desk.batch.links.keys().filter(|&&peer| linked.insert(peer)));
        }
        for rank in linked {
            state.desks[rank].waits = false;
            self.bells[rank].notify_one();
        }
    }

    fn fail(&self, state: &mut State, fault: String) {
        state.fault.get_or_insert(fault);
        self.ring_all();
    }

    fn ring_all(&self) {
        self.bells.iter().for_each(Condvar::notify_one);
    }

    /// `rank` has ended, even if its groups live on.
    pub fn leave(&self, rank: usize, succeeded: bool) {
        let life = &mut lock(&self.state).desks[rank].life;
        if *life == Life::Running {
            *life = if succeeded { Life::Succeeded } else { Life::Failed };
        }
        self.ring_all();
    }

    /// Whether a failure of `rank` is only the effect of another's.
    pub fn was_aborted(&self, rank: usize) -> bool {
        lock(&self.state).desks[rank].life == Life::Aborted
    }
}

impl State {
    /// Whether a failure keeps `rank` waiting. Other ranks go on, since they may be about to fail in the same way.
    fn is_stranded(&self, rank: usize) -> bool {
        let batch = &self.desks[rank].batch;
        batch.sources().chain(batch.links.keys().copied()).any(|peer| self.desks[peer].has_failed())
            || (self.is_at_a_standstill() && self.desks.iter().any(Desk::has_failed))
    }

    fn is_at_a_standstill(&self) -> bool {
        self.desks.iter().all(|desk| desk.life != Life::Running || desk.waits)
    }
}
