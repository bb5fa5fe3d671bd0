//! How far a rank's collectives have come, for another thread to see.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::backend::{InFlight, Label};
use crate::{Result, lock};

/// One collective of a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Call {
    /// The collective's number among all of the rank's collectives, from 1.
    pub number: u64,
    /// The operation, such as `all-reduce`.
    pub kind: String,
    /// The [name](crate::Group::name) of the collective's group.
    pub group: String,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.kind, self.group)
    }
}

/// A rank's progress through its collectives. A GPU's host runs ahead, so it may have started many that its device has
/// yet to reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The number of collectives that the host has started.
    pub started: u64,
    /// The number of collectives that have ended, counting from the first and with no gap.
    pub finished: u64,
    /// The next collective, if the rank has reached it and so waits for its peers.
    pub waiting: Option<Call>,
    /// The last finished collective.
    pub last: Option<Call>,
}

/// A view of one rank's collectives, for any thread. Cheap to clone.
#[derive(Clone, Default)]
pub struct Monitor(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    started: u64,
    last: Option<Entry>,
    /// The collectives in order, from the oldest that is not known to have ended.
    open: VecDeque<Entry>,
}

#[derive(Clone)]
struct Entry {
    number: u64,
    label: Label,
    state: State,
}

#[derive(Clone)]
enum State {
    /// The host is in the call.
    Starting,
    Queued(Arc<dyn InFlight>),
    Ended,
}

impl Entry {
    fn call(&self) -> Call {
        Call { number: self.number, kind: self.label.kind.into(), group: self.label.group().into() }
    }

    fn is_due(&self) -> bool {
        if let State::Queued(in_flight) = &self.state { in_flight.is_due() } else { true }
    }

    fn has_ended(&self) -> bool {
        match &self.state {
            State::Starting => false,
            State::Queued(in_flight) => in_flight.has_ended(),
            State::Ended => true,
        }
    }
}

impl Monitor {
    /// The rank's current progress. On a GPU this queries the driver, which does not wait for the device.
    pub fn progress(&self) -> Progress {
        let waiting = self.oldest_open().filter(Entry::is_due).map(|entry| entry.call());
        let log = lock(&self.0);
        let last = log.last.as_ref().map(Entry::call);
        Progress { started: log.started, finished: last.as_ref().map_or(0, |call| call.number), waiting, last }
    }

    /// Logs the collective that `start` starts.
    pub(crate) fn follow(
        &self,
        label: Label,
        start: impl FnOnce() -> Result<Option<Arc<dyn InFlight>>>,
    ) -> Result<Option<Arc<dyn InFlight>>> {
        let number = {
            let log = &mut *lock(&self.0);
            log.started += 1;
            log.open.push_back(Entry { number: log.started, label, state: State::Starting });
            log.started
        };
        let started = start();
        if let Some(entry) = lock(&self.0).open.iter_mut().rfind(|entry| entry.number == number) {
            entry.state = started.as_ref().ok().cloned().flatten().map_or(State::Ended, State::Queued);
        }
        self.oldest_open();
        started
    }

    /// The oldest collective that has not ended. Those before it are forgotten. The driver is never asked under the
    /// lock, so that one thread cannot hold up the other.
    fn oldest_open(&self) -> Option<Entry> {
        loop {
            let oldest = lock(&self.0).open.front().cloned()?;
            if !oldest.has_ended() {
                return Some(oldest);
            }
            let mut log = lock(&self.0);
            if log.open.pop_front_if(|entry| entry.number == oldest.number).is_some() {
                log.last = Some(Entry { state: State::Ended, ..oldest });
            }
        }
    }
}
