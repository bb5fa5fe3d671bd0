//! The watchdog, which finds silent and hung ranks from their heartbeats. It reads neither a clock nor a socket.

use std::collections::BTreeMap;
use std::time::Duration;

use super::handle::Activity;
use super::heartbeat::{self, RankStatus};
use super::names::{MAX_LISTED, name_ranks, name_wait};
use super::process::Process;
use super::straggler::StragglerDetector;
use super::wire::FailureReport;
use crate::{Call, Failure};

/// The time added to the timeout where no training rank waits for another, since all may just be slow.
const EXTRA_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Watchdog {
    timeout: Duration,
    members: Vec<Option<Member>>,
    /// When any rank last finished a collective.
    moved: Duration,
    /// When any rank was last busy with work that may take any time.
    last_busy: Duration,
    warned: Duration,
    stragglers: StragglerDetector,
}

struct Member {
    process: Process,
    status: RankStatus,
    heard: Duration,
    /// When the rank first reported being in its present collective, or in none.
    since: Duration,
}

impl Member {
    /// The name of the untimed work that this rank is busy with. A rank that waits for another has none.
    fn busy_with(&self) -> Option<&str> {
        match &self.status.activity {
            Activity::Busy(doing) if self.waits_in().is_none() => Some(doing),
            _ => None,
        }
    }

    fn waits_in(&self) -> Option<&Call> {
        self.status.progress.waiting.as_ref()
    }
}

impl Watchdog {
    pub fn new(size: usize, timeout: Duration) -> Self {
        let members = (0..size).map(|_| None).collect();
        let start = Duration::ZERO;
        Self {
            timeout,
            members,
            moved: start,
            last_busy: start,
            warned: start,
            stragglers: StragglerDetector::default(),
        }
    }

    pub fn register(&mut self, rank: usize, process: Process, now: Duration) {
        self.members[rank] = Some(Member { process, status: RankStatus::default(), heard: now, since: now });
    }

    pub fn receive(&mut self, rank: usize, status: RankStatus, now: Duration) {
        let Some(member) = &mut self.members[rank] else { return };
        member.heard = now;
        if member.status.activity == Activity::Done {
            return;
        }
        if status.progress.finished != member.status.progress.finished {
            self.moved = now;
        }
        if status.progress.waiting.as_ref() != member.waits_in() {
            member.since = now;
        }
        member.status = status;
    }

    /// Notes that the rank's work has ended.
    pub fn mark_done(&mut self, rank: usize) {
        if let Some(Member { status, .. }) = &mut self.members[rank] {
            status.activity = Activity::Done;
            status.progress.waiting = None;
        }
    }

    pub fn host(&self, rank: usize) -> Option<&String> {
        self.members[rank].as_ref().map(|member| &member.process.host)
    }

    /// Why the job must end, if it must. Stragglers are only logged.
    pub fn check(&mut self, now: Duration) -> Option<FailureReport> {
        let statuses = self.members.iter().flatten().map(|member| &member.status);
        if let Some(warning) = self.stragglers.check(statuses, self.members.len(), now) {
            tracing::warn!("{warning}");
        }
        self.silence(now).or_else(|| self.stall(now))
    }

    pub fn death_of(&self, rank: usize) -> Failure {
        self.members[rank].as_ref().map_or_else(|| death(None), |member| death(Some(&member.process))).on(rank)
    }

    /// The processes that have missed heartbeats, and so may be unable to receive the outcome.
    pub fn stopped(&self, now: Duration) -> Vec<Process> {
        self.unheard(now).map(|(_, member)| member.process.clone()).collect()
    }

    /// Which ranks wait in which collectives, if any do.
    pub fn waits(&self) -> Option<String> {
        let mut calls: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (rank, call) in self.each().filter_map(|(rank, member)| Some((rank, member.waits_in()?))) {
            calls.entry(call.to_string()).or_default().push(rank);
        }
        let waits: Vec<String> = calls.iter().take(MAX_LISTED).map(|(call, ranks)| name_wait(ranks, call)).collect();
        (!waits.is_empty()).then(|| waits.join("; "))
    }

    fn each(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.members.iter().enumerate().filter_map(|(rank, member)| Some((rank, member.as_ref()?)))
    }

    /// The ranks that have missed a few heartbeats. Ranks that stop together were last heard up to one heartbeat apart.
    fn unheard(&self, now: Duration) -> impl Iterator<Item = (usize, &Member)> {
        self.each().filter(move |(_, member)| now - member.heard > 3 * heartbeat::interval(self.timeout))
    }

    fn silence(&mut self, now: Duration) -> Option<FailureReport> {
        let (rank, first) = self.each().find(|(_, member)| now - member.heard > self.timeout)?;
        let ranks: Vec<usize> = self.unheard(now).map(|(rank, _)| rank).collect();
        let failure = silence(&first.process, self.timeout, &others(&ranks, rank, "Also silent")).on(rank);
        ranks.into_iter().for_each(|rank| self.mark_done(rank));
        Some(FailureReport { waits: self.waits(), ..FailureReport::of(failure) })
    }

    fn stall(&mut self, now: Duration) -> Option<FailureReport> {
        let busy = self.each().find_map(|(rank, member)| Some((rank, member.busy_with()?)));
        if let Some((rank, doing)) = busy {
            if now - self.moved.max(self.warned) > self.timeout.max(EXTRA_TIMEOUT) {
                let seconds = (now - self.moved).as_secs();
                tracing::warn!("rank {rank} is still {doing}, and no collective has finished for {seconds} s");
                self.warned = now;
            }
            self.last_busy = now;
            return None;
        }
        let quiet = now - self.moved.max(self.last_busy);
        let is_kept_waiting = |Member { status, since, .. }: &Member| {
            status.progress.waiting.is_some()
                && matches!(status.activity, Activity::Training { .. })
                && now - *since > self.timeout
        };
        let is_stuck = quiet > self.timeout && self.each().any(|(_, member)| is_kept_waiting(member));
        (is_stuck || quiet > self.timeout + EXTRA_TIMEOUT)
            .then(|| FailureReport { waits: self.waits(), ..FailureReport::of(self.blame(quiet.as_secs())) })
    }

    fn blame(&self, seconds: u64) -> Failure {
        let late: Vec<_> = self.each().filter(|(_, member)| member.waits_in().is_none()).collect();
        let fail = |message: String| Failure::new(message, false);
        match late[..] {
            [] => fail(format!(
                "every rank has waited {seconds} s in a collective; check the network and the GPUs, \
                 or raise parallel.timeout_s"
            )),
            _ if late.len() == self.members.len() => fail(format!(
                "no rank has reached a collective for {seconds} s; check the file system, the network and the GPUs, \
                 or raise parallel.timeout_s"
            )),
            [(rank, Member { process, .. }), ..] => fail(format!(
                "it has kept the others waiting for {seconds} s: {process} hangs, \
                 or needs a longer parallel.timeout_s{}",
                others(&late.iter().map(|&(rank, _)| rank).collect::<Vec<_>>(), rank, "Also late")
            ))
            .on(rank),
        }
    }
}

/// The failure of a rank whose connection closed without a message.
pub(super) fn death(process: Option<&Process>) -> Failure {
    let process = process.map_or_else(|| "it".into(), Process::to_string);
    Failure::new(
        format!("its process ended without a message: {process} was killed, ran out of memory or crashed"),
        false,
    )
}

pub(super) fn silence(process: &Process, timeout: Duration, more: &str) -> Failure {
    let message = format!(
        "no heartbeat in parallel.timeout_s = {}: {process} is stopped, or that host is down or off the network{more}",
        timeout.as_secs_f64()
    );
    Failure::new(message, false)
}

/// A sentence that names the `ranks` other than `named`, if there are any.
fn others(ranks: &[usize], named: usize, label: &str) -> String {
    let others: Vec<usize> = ranks.iter().copied().filter(|&rank| rank != named).collect();
    if others.is_empty() { String::new() } else { format!(". {label}: {}", name_ranks(&others)) }
}
