//! A rank's side of the control channel: it sends heartbeats, watches rank 0's, and shuts a failed job down.

use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::coordinator::GRACE_AT_START;
use super::heartbeat::{self, Heartbeat, Stopwatch, TICK};
use super::names::name_wait;
use super::process::Process;
use super::watchdog;
use super::wire::{ClientMessage, DeviceInfo, FailureReport, ServerMessage};
use crate::backend::Session;
use crate::{Failure, Progress};

/// How long a failed rank waits for the job's outcome before it reports its own failure.
const OUTCOME_TIMEOUT: Duration = GRACE_AT_START.saturating_add(Duration::from_secs(2));
/// How long a rank's work has to return after the job has failed.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// How long the rank that reports a sudden failure waits to see which collective it gets stuck in.
const COLLECTIVE_LOOKUP: Duration = Duration::from_millis(500);
/// How long the backup reporter has to report that rank 0 is lost. It may notice a heartbeat later than the others.
const BACKUP_REPORT_TIME: Duration = Duration::from_secs(2);

/// What the client learns from the rank's work and from its connection.
pub(super) enum Event {
    /// This rank's work has ended.
    Returned(Option<Failure>),
    Received(ServerMessage),
    /// The coordinator could not be opened or found.
    Unreachable(Failure),
    /// The coordinator's connection closed.
    Closed,
}

/// A failed job, as one of its ranks sees it.
pub(super) struct FailedJob {
    pub failure_report: FailureReport,
    pub role: Role,
}

/// Whether this rank prints the job's failure, or waits for the rank that does.
///
/// Launchers kill a job when one rank exits, so the others must not exit before the reporter has printed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Reporter,
    AwaitsRank0,
    AwaitsBackupReporter,
}

/// The loop that follows the control channel on every rank, while the rank's work runs on another thread.
pub(super) struct ControlClient {
    rank: usize,
    timeout: Duration,
    inbox: Receiver<Event>,
    outgoing: Sender<ClientMessage>,
    heartbeat: Heartbeat,
    /// Rank 0's process, once it has answered.
    coordinator: Option<Process>,
    /// The rank that reports the failure if rank 0 is lost.
    backup_reporter: usize,
    has_returned: bool,
    /// This rank's own failure, and when it came.
    failed: Option<(Failure, Instant)>,
}

impl ControlClient {
    pub fn new(
        rank: usize,
        timeout: Duration,
        inbox: Receiver<Event>,
        outgoing: Sender<ClientMessage>,
        heartbeat: Heartbeat,
    ) -> Self {
        Self {
            rank,
            timeout,
            inbox,
            outgoing,
            heartbeat,
            coordinator: None,
            backup_reporter: 1,
            has_returned: false,
            failed: None,
        }
    }

    /// Waits for the job to end, and returns its failure, if any.
    ///
    /// `start` gets rank 0's device when all ranks are ready. Dropping it frees work that still waits to join. Once
    /// the work has a `session`, a fault of that counts as this rank's failure, since the work would wait for ever.
    pub fn await_outcome(
        &mut self,
        start: Sender<DeviceInfo>,
        session: &OnceLock<Arc<dyn Session>>,
    ) -> Option<FailedJob> {
        let mut stopwatch = Stopwatch::start();
        let mut heard = Duration::ZERO;
        let mut next_heartbeat = Duration::ZERO;
        loop {
            let event = self.inbox.recv_timeout(TICK).ok();
            let now = stopwatch.read();
            if let Some(Event::Received(_)) = event {
                heard = now;
            }
            match event {
                Some(Event::Returned(failure)) => {
                    self.has_returned = true;
                    self.end(failure);
                }
                Some(Event::Received(ServerMessage::Welcome(coordinator))) => self.coordinator = Some(coordinator),
                Some(Event::Received(ServerMessage::Start { rank_0, backup_reporter })) => {
                    self.backup_reporter = backup_reporter;
                    let _ = start.send(rank_0);
                }
                Some(Event::Received(ServerMessage::JobEnded(failure_report))) => {
                    let role = if self.rank == 0 { Role::Reporter } else { Role::AwaitsRank0 };
                    return failure_report.map(|failure_report| FailedJob { failure_report, role });
                }
                Some(Event::Closed) => {
                    return Some(self.without_rank_0(watchdog::death(self.coordinator.as_ref()), None));
                }
                Some(Event::Unreachable(failure)) => return Some(self.alone(failure)),
                Some(Event::Received(ServerMessage::HeartbeatAck | ServerMessage::Answer(_))) | None => {}
            }
            if let Some(fault) = session.get().filter(|_| !self.has_returned).and_then(|session| session.fault()) {
                self.end(Some(network_failure(&fault)));
            }
            if let Some((failure, _)) = self.failed.as_ref().filter(|(_, time)| time.elapsed() > OUTCOME_TIMEOUT) {
                return Some(self.alone(failure.clone()));
            }
            let Some(coordinator) = &self.coordinator else { continue };
            if now - heard > self.timeout && self.rank != 0 {
                return Some(
                    self.without_rank_0(watchdog::silence(coordinator, self.timeout, ""), Some(coordinator.clone())),
                );
            }
            if now >= next_heartbeat {
                next_heartbeat = now + heartbeat::interval(self.timeout);
                let _ = self.outgoing.send(ClientMessage::Heartbeat(self.heartbeat.status()));
            }
        }
    }

    /// Tells the coordinator how this rank has ended, unless it has failed before.
    fn end(&mut self, failure: Option<Failure>) {
        if self.failed.is_none() {
            self.failed = failure.clone().map(|own| (own, Instant::now()));
            let _ = self.outgoing.send(ClientMessage::Ended(failure));
        }
    }

    fn without_rank_0(&self, failure: Failure, stopped: Option<Process>) -> FailedJob {
        let role =
            if [0, self.backup_reporter].contains(&self.rank) { Role::Reporter } else { Role::AwaitsBackupReporter };
        FailedJob {
            failure_report: FailureReport {
                stopped: stopped.into_iter().collect(),
                ..FailureReport::of(failure.on(0))
            },
            role,
        }
    }

    /// The outcome for a rank that cannot reach the others. It is the failure of the rank's own work, if there is one.
    fn alone(&self, failure: Failure) -> FailedJob {
        let failure = self.failed.as_ref().map_or(failure, |(own, _)| own.clone());
        FailedJob { failure_report: FailureReport::of(failure.on(self.rank)), role: Role::Reporter }
    }

    /// The collective that this rank is waiting in, or reaches within [`COLLECTIVE_LOOKUP`].
    pub fn own_wait(&self) -> Option<String> {
        let deadline = Instant::now() + COLLECTIVE_LOOKUP;
        loop {
            let Progress { waiting, last, .. } = self.heartbeat.status().progress;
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
    pub fn shut_down(mut self, session: Option<Arc<dyn Session>>, mut role: Role) {
        if let Some(session) = session {
            // An abort can hang too.
            let _ = thread::Builder::new().name("abort".into()).spawn(move || session.abort());
        }
        let deadline = Instant::now()
            + if role == Role::AwaitsRank0 { SHUTDOWN_GRACE + BACKUP_REPORT_TIME } else { SHUTDOWN_GRACE };
        if role == Role::AwaitsBackupReporter {
            thread::sleep(BACKUP_REPORT_TIME);
        }
        while !self.has_returned || role == Role::AwaitsRank0 {
            match self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Returned(_)) => self.has_returned = true,
                Ok(Event::Closed) => role = Role::Reporter,
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }
}

fn network_failure(fault: &str) -> Failure {
    let host = Process::own().host;
    Failure::new(format!("a link of {host} has failed, with {fault}. Check that host's network, and its peer's"), false)
}
