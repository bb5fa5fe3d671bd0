//! The centre of the control channel, a thread of rank 0. It starts the job when every rank is ready, runs the
//! watchdog, and gives the one verdict that all ranks exit with.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::process::Process;
use super::pulse::{Stopwatch, TICK};
use super::switchboard::{Door, Heard, Switchboard};
use super::watchdog::{Watchdog, name_ranks};
use super::wire::{Ending, Order, Report, Seat};
use crate::Failure;

/// After a failure, how long the other ranks have to meet the same one, so that it is reported as the job's.
const GRACE: Duration = Duration::from_secs(2);
/// The same while some have yet to connect: they could not hear a verdict.
pub(super) const GRACE_AT_START: Duration = Duration::from_secs(5);

pub(super) struct Hub {
    switchboard: Switchboard,
    watchdog: Watchdog,
    process: Process,
    timeout: Duration,
    seats: Vec<Option<Seat>>,
    ready: usize,
    /// Where each rank's parts of confirmations go, until it ends. Rank 0 keeps its own.
    parts: Vec<Option<Sender<Vec<u8>>>>,
    ended: Vec<bool>,
    /// In the order heard.
    failures: Vec<(usize, Failure)>,
    first_failure: Option<Duration>,
    /// A failure that ends the job at once.
    ending: Option<Ending>,
}

impl Hub {
    /// `parts` has a sender for each rank from 1. All ranks must connect within `timeout`.
    pub fn open(door: Door, parts: Vec<Sender<Vec<u8>>>, timeout: Duration) -> io::Result<Self> {
        let size = parts.len() + 1;
        Ok(Self {
            switchboard: Switchboard::open(door, size)?,
            watchdog: Watchdog::new(size, timeout),
            process: Process::own(),
            timeout,
            seats: vec![None; size],
            ready: 0,
            parts: [None].into_iter().chain(parts.into_iter().map(Some)).collect(),
            ended: vec![false; size],
            failures: Vec::new(),
            first_failure: None,
            ending: None,
        })
    }

    /// Returns when the job is over and every rank has hung up.
    pub fn serve(mut self) {
        let mut stopwatch = Stopwatch::start();
        let ending = self.follow(&mut stopwatch);
        let stopped = self.watchdog.stopped(stopwatch.read());
        self.switchboard.shut_door();
        self.parts.clear();
        // Rank 0 hears last, because it may then exit and take this thread with it.
        for rank in (0..self.seats.len()).rev() {
            let for_rank = ending.as_ref().map(|Ending { failure, waits, .. }| {
                let is_near = |process: &&Process| self.watchdog.host(rank) == Some(&process.host);
                let stopped = stopped.iter().filter(is_near).cloned().collect();
                Ending { failure: failure.clone(), waits: waits.clone(), stopped }
            });
            self.switchboard.tell(rank, &Order::Verdict(for_rank));
        }
        while !self.switchboard.is_deserted() && self.switchboard.listen(TICK).is_ok() {}
    }

    /// Follows the job to its end.
    fn follow(&mut self, stopwatch: &mut Stopwatch) -> Option<Ending> {
        let mut checked = Duration::ZERO;
        loop {
            let (heard, now) = (self.switchboard.listen(TICK), stopwatch.read());
            match heard {
                Ok(heard) => heard.into_iter().for_each(|heard| self.hear(heard, now)),
                Err(error) => {
                    let message = format!("the control channel cannot take {} ranks: {error}", self.seats.len());
                    return Some(Ending::of(Failure::new(format!("{message}; raise `ulimit -Hn`"), false)));
                }
            }
            if self.ending.is_some() {
                return self.ending.take();
            }
            let grace = if self.switchboard.is_complete() { GRACE } else { GRACE_AT_START };
            if !self.ended.contains(&false) || self.first_failure.is_some_and(|time| now - time > grace) {
                let failure = Failure::of_job(&self.failures, self.seats.len());
                return failure.map(|failure| Ending { waits: self.watchdog.waits(), ..Ending::of(failure) });
            }
            if self.first_failure.is_none() && now - checked >= TICK {
                checked = now;
                self.ending = self.absentees(now).or_else(|| self.watchdog.check(now));
            }
        }
    }

    fn hear(&mut self, (rank, report): Heard, now: Duration) {
        match report {
            Some(Report::Hello { process, .. }) => {
                self.watchdog.enlist(rank, process, now);
                self.switchboard.tell(rank, &Order::Welcome(self.process.clone()));
            }
            Some(Report::Beat(beat)) => {
                self.watchdog.hear(rank, beat, now);
                self.switchboard.tell(rank, &Order::Beat);
            }
            Some(Report::Ready(seat)) => {
                self.ready += usize::from(self.seats[rank].replace(seat).is_none());
                if self.ready == self.seats.len() {
                    self.start();
                }
            }
            Some(Report::Part(part)) => self.parts[rank].iter().for_each(|parts| drop(parts.send(part.to_vec()))),
            Some(Report::Answer(answer)) => {
                let order = Order::Answer(answer);
                (1..self.seats.len()).for_each(|rank| self.switchboard.tell(rank, &order));
            }
            Some(Report::Ended(failure)) => {
                (self.ended[rank], self.parts[rank]) = (true, None);
                self.watchdog.dismiss(rank);
                if let Some(failure) = failure {
                    self.first_failure.get_or_insert(now);
                    self.failures.push((rank, failure));
                }
            }
            None if self.failures.iter().any(|&(failed, _)| failed == rank) => {}
            // Launchers soon kill a job that has lost a process, so there is no time to hear the others.
            None => drop(self.ending.get_or_insert_with(|| Ending::of(self.watchdog.death_of(rank)))),
        }
    }

    fn start(&mut self) {
        let seats: Vec<&Seat> = self.seats.iter().flatten().collect();
        if let Some(message) = conflict(&seats) {
            self.ending = Some(Ending::of(Failure::new(message, true)));
            return;
        }
        // Rank 0 may be lost together with its host.
        let deputy = (1..seats.len()).find(|&rank| self.watchdog.host(rank) != self.watchdog.host(0)).unwrap_or(1);
        let order = Order::Start { lead: seats[0].clone(), deputy };
        (0..seats.len()).for_each(|rank| self.switchboard.tell(rank, &order));
    }

    fn absentees(&self, now: Duration) -> Option<Ending> {
        (now > self.timeout && !self.switchboard.is_complete()).then(|| {
            let message = format!(
                "{} of {} did not join in {} s; check that every rank started and can reach rank 0, \
                 or raise parallel.timeout_s",
                name_ranks(&self.switchboard.absent()),
                self.seats.len(),
                self.timeout.as_secs_f64()
            );
            Ending::of(Failure::new(message, false))
        })
    }
}

/// Why ranks in these seats cannot work together, if they cannot.
pub(super) fn conflict(seats: &[&Seat]) -> Option<String> {
    let on_cpu = seats.iter().position(|seat| matches!(seat, Seat::Cpu));
    let mut taken = HashMap::new();
    for (rank, seat) in seats.iter().enumerate() {
        let Seat::Gpu { uuid, host_id, .. } = seat else { continue };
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
