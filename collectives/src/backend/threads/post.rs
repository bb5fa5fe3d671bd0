//! Messages between threads. One lock guards them all, so a deadlock is seen the moment that it forms.

use std::mem;
use std::sync::{Condvar, Mutex, PoisonError};

use crate::backend::Label;
use crate::{Error, Result, lock};

pub(super) struct Post {
    /// Whether a sender waits until its letters are received.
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

/// One rank's part.
#[derive(Default)]
struct Desk {
    life: Life,
    /// Letters that the rank has not asked for yet, oldest first.
    inbox: Vec<Letter>,
    /// The batch that it is in, or was in last.
    label: Label,
    wanted: Vec<Wanted>,
    received: Vec<Vec<u8>>,
    /// The ranks that have yet to take its letters, if it waits for that.
    readers: Vec<usize>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Life {
    #[default]
    Running,
    Succeeded,
    Failed,
    /// It needed a rank that had failed.
    Aborted,
}

struct Letter {
    source: usize,
    label: Label,
    bytes: Vec<u8>,
}

struct Wanted {
    source: usize,
    length: usize,
    /// Its place in `received`.
    slot: usize,
}

impl Desk {
    fn waits(&self) -> bool {
        !(self.wanted.is_empty() && self.readers.is_empty())
    }

    fn sources(&self) -> impl Iterator<Item = usize> {
        self.wanted.iter().map(|wanted| wanted.source)
    }

    fn has_failed(&self) -> bool {
        matches!(self.life, Life::Failed | Life::Aborted)
    }

    fn describe(&self, rank: usize) -> String {
        if self.life != Life::Running {
            return format!("rank {rank} has ended");
        }
        let needs = [("send to", self.readers.clone()), ("receive from", self.sources().collect())];
        let needs =
            needs.iter().filter(|(_, peers)| !peers.is_empty()).map(|(verb, peers)| format!("{verb} {peers:?}"));
        format!("rank {rank} waits in {} to {}", self.label, needs.collect::<Vec<_>>().join(" and "))
    }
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
        let mut state = lock(&self.state);
        let desk = &mut state.desks[rank];
        if desk.life != Life::Running {
            return Err(Error::Aborted);
        }
        desk.label = label;
        desk.wanted =
            incoming.iter().zip(0..).map(|(&(source, length), slot)| Wanted { source, length, slot }).collect();
        desk.received = vec![Vec::new(); incoming.len()];
        desk.readers = outgoing.iter().filter(|_| self.strict).map(|&(reader, _)| reader).collect();
        for letter in mem::take(&mut desk.inbox) {
            self.deliver(&mut state, rank, letter);
        }
        for (reader, bytes) in outgoing {
            self.deliver(&mut state, reader, Letter { source: rank, label, bytes });
        }
        loop {
            if let Some(fault) = &state.fault {
                return Err(Error::Misuse(fault.clone()));
            } else if !state.desks[rank].waits() {
                return Ok(mem::take(&mut state.desks[rank].received));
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
        let (desk, source) = (&mut state.desks[reader], letter.source);
        let index = desk.sources().position(|wanted| wanted == source).filter(|_| desk.label.axis == letter.label.axis);
        let Some(index) = index else { return desk.inbox.push(letter) };
        let Wanted { length, slot, .. } = desk.wanted.remove(index);
        if (desk.label, length) != (letter.label, letter.bytes.len()) {
            let sent = format!("rank {source} sent {} bytes in {}", letter.bytes.len(), letter.label);
            let expected = format!("rank {reader} expects {length} in {}", desk.label);
            return self.fail(state, format!("the ranks are in different collectives: {sent}, and {expected}"));
        }
        desk.received[slot] = letter.bytes;
        let readers = &mut state.desks[source].readers;
        if let Some(index) = readers.iter().position(|&awaited| awaited == reader) {
            readers.remove(index);
        }
        for rank in [reader, source].into_iter().filter(|&rank| !state.desks[rank].waits()) {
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
        let desk = &self.desks[rank];
        desk.sources().chain(desk.readers.iter().copied()).any(|peer| self.desks[peer].has_failed())
            || (self.is_at_a_standstill() && self.desks.iter().any(Desk::has_failed))
    }

    fn is_at_a_standstill(&self) -> bool {
        self.desks.iter().all(|desk| desk.life != Life::Running || desk.waits())
    }
}
