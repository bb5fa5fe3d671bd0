//! The job's coordinator, a thread of rank 0. It starts the job when every rank is ready, runs the watchdog, and
//! decides the one outcome that all ranks exit with.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::heartbeat::{Stopwatch, TICK};
use super::names::name_ranks;
use super::process::Process;
use super::rendezvous::Listener;
use super::server::{ControlServer, Received};
use super::watchdog::Watchdog;
use super::wire::{ClientMessage, DeviceInfo, FailureReport, ServerMessage};
use crate::Failure;

/// The grace period after a failure. If all ranks hit the same one in that time, it is reported as the whole job's.
const GRACE: Duration = Duration::from_secs(2);
/// The grace period while some ranks have yet to connect, and so could not be told the outcome.
pub(super) const GRACE_AT_START: Duration = Duration::from_secs(5);

/// The state of all ranks, as rank 0 knows it.
pub(super) struct Coordinator {
    server: ControlServer,
    watchdog: Watchdog,
    process: Process,
    timeout: Duration,
    devices: Vec<Option<DeviceInfo>>,
    ready: usize,
    /// The queue for each rank's inputs to a confirmation, until that rank ends. Rank 0 keeps its own input.
    parts: Vec<Option<Sender<Vec<u8>>>>,
    ended: Vec<bool>,
    /// The ranks' failures, in the order of their arrival.
    failures: Vec<(usize, Failure)>,
    first_failure: Option<Duration>,
    /// A failure that ends the job at once.
    failure_report: Option<FailureReport>,
}

impl Coordinator {
    /// Starts to accept ranks, which must connect within `timeout`. `parts` has a sender for each rank from 1.
    pub fn open(listener: Listener, parts: Vec<Sender<Vec<u8>>>, timeout: Duration) -> io::Result<Self> {
        let size = parts.len() + 1;
        Ok(Self {
            server: ControlServer::open(listener, size)?,
            watchdog: Watchdog::new(size, timeout),
            process: Process::own(),
            timeout,
            devices: vec![None; size],
            ready: 0,
            parts: [None].into_iter().chain(parts.into_iter().map(Some)).collect(),
            ended: vec![false; size],
            failures: Vec::new(),
            first_failure: None,
            failure_report: None,
        })
    }

    /// Coordinates the job, and returns when it is over and every rank has disconnected.
    pub fn serve(mut self) {
        let mut stopwatch = Stopwatch::start();
        let failure_report = self.follow(&mut stopwatch);
        let stopped = self.watchdog.stopped(stopwatch.read());
        self.server.close_listener();
        self.parts.clear();
        // Rank 0 is told last, because it may then exit and take this thread with it.
        for rank in (0..self.devices.len()).rev() {
            let for_rank = failure_report.as_ref().map(|FailureReport { failure, waits, .. }| {
                let is_near = |process: &&Process| self.watchdog.host(rank) == Some(&process.host);
                let stopped = stopped.iter().filter(is_near).cloned().collect();
                FailureReport { failure: failure.clone(), waits: waits.clone(), stopped }
            });
            self.server.send(rank, &ServerMessage::JobEnded(for_rank));
        }
        while !self.server.is_empty() && self.server.poll(TICK).is_ok() {}
    }

    /// Handles messages until the job ends, and returns its failure, if any.
    fn follow(&mut self, stopwatch: &mut Stopwatch) -> Option<FailureReport> {
        let mut checked = Duration::ZERO;
        loop {
            let heard = self.server.poll(TICK);
            let now = stopwatch.read();
            match heard {
                Ok(heard) => heard.into_iter().for_each(|heard| self.receive(heard, now)),
                Err(error) => {
                    let message = format!("the control channel cannot take {} ranks: {error}", self.devices.len());
                    return Some(FailureReport::of(Failure::new(format!("{message}; raise `ulimit -Hn`"), false)));
                }
            }
            if self.failure_report.is_some() {
                return self.failure_report.take();
            }
            let grace = if self.server.is_complete() { GRACE } else { GRACE_AT_START };
            if !self.ended.contains(&false) || self.first_failure.is_some_and(|time| now - time > grace) {
                let failure = Failure::of_job(&self.failures, self.devices.len());
                return failure
                    .map(|failure| FailureReport { waits: self.watchdog.waits(), ..FailureReport::of(failure) });
            }
            if self.first_failure.is_none() && now - checked >= TICK {
                checked = now;
                self.failure_report = self.join_timeout(now).or_else(|| self.watchdog.check(now));
            }
        }
    }

    fn receive(&mut self, (rank, message): Received, now: Duration) {
        match message {
            Some(ClientMessage::Hello { process, .. }) => {
                self.watchdog.register(rank, process, now);
                self.server.send(rank, &ServerMessage::Welcome(self.process.clone()));
            }
            Some(ClientMessage::Heartbeat(status)) => {
                self.watchdog.receive(rank, status, now);
                self.server.send(rank, &ServerMessage::HeartbeatAck);
            }
            Some(ClientMessage::Ready(device)) => {
                self.ready += usize::from(self.devices[rank].replace(device).is_none());
                if self.ready == self.devices.len() {
                    self.start();
                }
            }
            Some(ClientMessage::Part(part)) => {
                self.parts[rank].iter().for_each(|parts| drop(parts.send(part.to_vec())))
            }
            Some(ClientMessage::Answer(answer)) => {
                let message = ServerMessage::Answer(answer);
                (1..self.devices.len()).for_each(|rank| self.server.send(rank, &message));
            }
            Some(ClientMessage::Ended(failure)) => {
                self.ended[rank] = true;
                self.parts[rank] = None;
                self.watchdog.mark_done(rank);
                if let Some(failure) = failure {
                    self.first_failure.get_or_insert(now);
                    self.failures.push((rank, failure));
                }
            }
            None if self.failures.iter().any(|&(failed, _)| failed == rank) => {}
            // Launchers soon kill a job that has lost a process, so there is no time to hear the others.
            None => drop(self.failure_report.get_or_insert_with(|| FailureReport::of(self.watchdog.death_of(rank)))),
        }
    }

    fn start(&mut self) {
        let devices: Vec<&DeviceInfo> = self.devices.iter().flatten().collect();
        if let Some(message) = conflict(&devices) {
            self.failure_report = Some(FailureReport::of(Failure::new(message, true)));
            return;
        }
        // Rank 0 may be lost together with its host.
        let backup_reporter =
            (1..devices.len()).find(|&rank| self.watchdog.host(rank) != self.watchdog.host(0)).unwrap_or(1);
        let message = ServerMessage::Start { rank_0: devices[0].clone(), backup_reporter };
        (0..devices.len()).for_each(|rank| self.server.send(rank, &message));
    }

    fn join_timeout(&self, now: Duration) -> Option<FailureReport> {
        (now > self.timeout && !self.server.is_complete()).then(|| {
            let message = format!(
                "{} of {} did not join in {} s; check that every rank started and can reach rank 0, \
                 or raise parallel.timeout_s",
                name_ranks(&self.server.absent()),
                self.devices.len(),
                self.timeout.as_secs_f64()
            );
            FailureReport::of(Failure::new(message, false))
        })
    }
}

/// Why ranks on these devices cannot work together, if they cannot.
pub(super) fn conflict(devices: &[&DeviceInfo]) -> Option<String> {
    let on_cpu = devices.iter().position(|device| matches!(device, DeviceInfo::Cpu));
    let mut taken = HashMap::new();
    for (rank, device) in devices.iter().enumerate() {
        let DeviceInfo::Gpu { uuid, host_id, .. } = device else { continue };
        if let Some(other) = on_cpu {
            return Some(format!(
                "rank {rank} has a GPU and rank {other} has none; give every rank a GPU, or set train.device = \"cpu\""
            ));
        }
        if let Some(other) = taken.insert((uuid, host_id), rank) {
            return Some(format!(
                "ranks {other} and {rank} would share one GPU; start no more ranks on a host than it has GPUs, and \
                 check CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES. To share one in a test, give each rank its own \
                 NCCL_HOSTID"
            ));
        }
    }
    None
}
