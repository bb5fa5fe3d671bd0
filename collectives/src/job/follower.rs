//! Follows the control channel for one rank: sends its heartbeats, watches rank 0's, and winds a failed job up.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::hub::GRACE_AT_START;
use super::process::Process;
use super::pulse::{self, Pulse, Stopwatch, TICK};
use super::watchdog::{self, name_wait};
use super::wire::{Ending, Order, Report, Seat};
use crate::backend::Session;
use crate::{Failure, Progress};

/// How long a failed rank waits for the verdict before it speaks for itself.
const PATIENCE: Duration = GRACE_AT_START.saturating_add(Duration::from_secs(2));
/// How long a rank's work has to wind up after the job has failed.
const WIND_UP: Duration = Duration::from_secs(3);
/// How long the rank that reports a sudden failure looks for the collective that it then waits in.
const LOOK: Duration = Duration::from_millis(500);
/// How long the deputy has to report that rank 0 is lost. It may notice a heartbeat later than the others.
const LINGER: Duration = Duration::from_secs(2);

pub(super) enum Event {
    /// This rank's work has ended.
    Returned(Option<Failure>),
    Heard(Order),
    /// The hub could not be opened or found.
    Unreachable(Failure),
    /// The hub's connection closed.
    Closed,
}

/// A failed job, as one of its ranks sees it.
pub(super) struct Verdict {
    pub ending: Ending,
    pub role: Role,
}

/// Launchers kill a job when one rank exits, so the others stay until the speaker has had its say.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Speaker,
    AwaitsRank0,
    AwaitsDeputy,
}

pub(super) struct Follower {
    rank: usize,
    timeout: Duration,
    inbox: Receiver<Event>,
    reports: Sender<Report>,
    pulse: Pulse,
    /// Rank 0's process, once it has answered.
    hub: Option<Process>,
    deputy: usize,
    has_returned: bool,
    /// This rank's own failure, and when it came.
    failed: Option<(Failure, Instant)>,
}

impl Follower {
    pub fn new(rank: usize, timeout: Duration, inbox: Receiver<Event>, reports: Sender<Report>, pulse: Pulse) -> Self {
        Self { rank, timeout, inbox, reports, pulse, hub: None, deputy: 1, has_returned: false, failed: None }
    }

    /// Waits for the end of the job. Dropping `start` frees work that still waits to join.
    pub fn verdict(&mut self, start: Sender<Seat>) -> Option<Verdict> {
        let (mut stopwatch, mut heard, mut next_beat) = (Stopwatch::start(), Duration::ZERO, Duration::ZERO);
        loop {
            let (event, now) = (self.inbox.recv_timeout(TICK).ok(), stopwatch.read());
            if let Some(Event::Heard(_)) = event {
                heard = now;
            }
            match event {
                Some(Event::Returned(failure)) => {
                    (self.has_returned, self.failed) = (true, failure.clone().map(|own| (own, Instant::now())));
                    let _ = self.reports.send(Report::Ended(failure));
                }
                Some(Event::Heard(Order::Welcome(hub))) => self.hub = Some(hub),
                Some(Event::Heard(Order::Start { lead, deputy })) => {
                    self.deputy = deputy;
                    let _ = start.send(lead);
                }
                Some(Event::Heard(Order::Verdict(ending))) => {
                    let role = if self.rank == 0 { Role::Speaker } else { Role::AwaitsRank0 };
                    return ending.map(|ending| Verdict { ending, role });
                }
                Some(Event::Closed) => return Some(self.without_rank_0(watchdog::death(self.hub.as_ref()), None)),
                Some(Event::Unreachable(failure)) => return Some(self.alone(failure)),
                Some(Event::Heard(Order::Beat | Order::Answer(_))) | None => {}
            }
            if let Some((failure, _)) = self.failed.as_ref().filter(|(_, time)| time.elapsed() > PATIENCE) {
                return Some(self.alone(failure.clone()));
            }
            let Some(hub) = &self.hub else { continue };
            if now - heard > self.timeout && self.rank != 0 {
                return Some(self.without_rank_0(watchdog::silence(hub, self.timeout, ""), Some(hub.clone())));
            }
            if now >= next_beat {
                next_beat = now + pulse::interval(self.timeout);
                let _ = self.reports.send(Report::Beat(self.pulse.beat()));
            }
        }
    }

    fn without_rank_0(&self, failure: Failure, stopped: Option<Process>) -> Verdict {
        let role = if [0, self.deputy].contains(&self.rank) { Role::Speaker } else { Role::AwaitsDeputy };
        Verdict { ending: Ending { stopped: stopped.into_iter().collect(), ..Ending::of(failure.on(0)) }, role }
    }

    /// This rank cannot reach the others. A failure of its own work matters more than that.
    fn alone(&self, failure: Failure) -> Verdict {
        let failure = self.failed.as_ref().map_or(failure, |(own, _)| own.clone());
        Verdict { ending: Ending::of(failure.on(self.rank)), role: Role::Speaker }
    }

    /// The collective that this rank waits in, or soon comes to.
    pub fn own_wait(&self) -> Option<String> {
        let deadline = Instant::now() + LOOK;
        loop {
            let Progress { waiting, last, .. } = self.pulse.beat().progress;
            if let Some(call) = waiting {
                return Some(name_wait(&[self.rank], &call.to_string()));
            }
            if self.has_returned || Instant::now() > deadline {
                return last.map(|call| format!("the last collective of rank {} was the {call}", self.rank));
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Aborts the collectives, and gives the work a moment to record that it failed.
    pub fn wind_up(mut self, session: Option<Arc<dyn Session>>, mut role: Role) {
        if let Some(session) = session {
            // An abort can hang too.
            let _ = thread::Builder::new().name("abort".into()).spawn(move || session.abort());
        }
        let deadline = Instant::now() + if role == Role::AwaitsRank0 { WIND_UP + LINGER } else { WIND_UP };
        if role == Role::AwaitsDeputy {
            thread::sleep(LINGER);
        }
        while !self.has_returned || role == Role::AwaitsRank0 {
            match self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Returned(_)) => self.has_returned = true,
                Ok(Event::Closed) => role = Role::Speaker,
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }
}
