//! Judges a job by its heartbeats. It is given the time, and touches neither a clock nor a socket.

use std::collections::BTreeMap;
use std::time::Duration;

use super::control::Occupation;
use super::pace::Pace;
use super::process::Process;
use super::pulse::{self, Beat};
use super::wire::Ending;
use crate::{Call, Failure};

/// Added to the timeout where no training rank waits for another: then all may just be slow.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(600);
/// The most ranks, or collectives, that a message lists.
const MOST_LISTED: usize = 8;

pub(super) struct Watchdog {
    timeout: Duration,
    members: Vec<Option<Member>>,
    /// When a rank last finished a collective, or else was busy.
    moved: Duration,
    excused: Duration,
    warned: Duration,
    pace: Pace,
}

struct Member {
    process: Process,
    beat: Beat,
    heard: Duration,
    /// When it was first heard to be in its present collective, or out of any.
    since: Duration,
}

impl Member {
    /// What it may take any time over. A rank that waits for another has no excuse of its own.
    fn excuse(&self) -> Option<&str> {
        match &self.beat.occupation {
            Occupation::Busy(doing) if self.waits_in().is_none() => Some(doing),
            _ => None,
        }
    }

    fn waits_in(&self) -> Option<&Call> {
        self.beat.progress.waiting.as_ref()
    }
}

impl Watchdog {
    pub fn new(size: usize, timeout: Duration) -> Self {
        let (members, start) = ((0..size).map(|_| None).collect(), Duration::ZERO);
        Self { timeout, members, moved: start, excused: start, warned: start, pace: Pace::default() }
    }

    pub fn enlist(&mut self, rank: usize, process: Process, now: Duration) {
        self.members[rank] = Some(Member { process, beat: Beat::default(), heard: now, since: now });
    }

    pub fn hear(&mut self, rank: usize, beat: Beat, now: Duration) {
        let Some(member) = &mut self.members[rank] else { return };
        member.heard = now;
        if member.beat.occupation == Occupation::Done {
            return;
        }
        if beat.progress.finished != member.beat.progress.finished {
            self.moved = now;
        }
        if beat.progress.waiting.as_ref() != member.waits_in() {
            member.since = now;
        }
        member.beat = beat;
    }

    /// The rank's work has ended.
    pub fn dismiss(&mut self, rank: usize) {
        if let Some(Member { beat, .. }) = &mut self.members[rank] {
            (beat.occupation, beat.progress.waiting) = (Occupation::Done, None);
        }
    }

    pub fn host(&self, rank: usize) -> Option<&String> {
        self.members[rank].as_ref().map(|member| &member.process.host)
    }

    /// Why the job must end, if it must. Ranks that only hold it up are logged.
    pub fn check(&mut self, now: Duration) -> Option<Ending> {
        let beats = self.members.iter().flatten().map(|member| &member.beat);
        if let Some(warning) = self.pace.check(beats, self.members.len(), now) {
            tracing::warn!("{warning}");
        }
        self.silence(now).or_else(|| self.stall(now))
    }

    pub fn death_of(&self, rank: usize) -> Failure {
        self.members[rank].as_ref().map_or_else(|| death(None), |member| death(Some(&member.process))).on(rank)
    }

    /// The processes that may be unable to hear a verdict.
    pub fn stopped(&self, now: Duration) -> Vec<Process> {
        self.unheard(now).map(|(_, member)| member.process.clone()).collect()
    }

    /// Which ranks wait in which collectives, if any do.
    pub fn waits(&self) -> Option<String> {
        let mut calls: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (rank, call) in self.each().filter_map(|(rank, member)| Some((rank, member.waits_in()?))) {
            calls.entry(call.to_string()).or_default().push(rank);
        }
        let waits: Vec<String> = calls.iter().take(MOST_LISTED).map(|(call, ranks)| name_wait(ranks, call)).collect();
        (!waits.is_empty()).then(|| waits.join("; "))
    }

    fn each(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.members.iter().enumerate().filter_map(|(rank, member)| Some((rank, member.as_ref()?)))
    }

    /// The ranks that have missed a few heartbeats. Ranks that stop together were last heard up to one apart.
    fn unheard(&self, now: Duration) -> impl Iterator<Item = (usize, &Member)> {
        self.each().filter(move |(_, member)| now - member.heard > 3 * pulse::interval(self.timeout))
    }

    fn silence(&mut self, now: Duration) -> Option<Ending> {
        let (rank, first) = self.each().find(|(_, member)| now - member.heard > self.timeout)?;
        let ranks: Vec<usize> = self.unheard(now).map(|(rank, _)| rank).collect();
        let failure = silence(&first.process, self.timeout, &others(&ranks, rank, "Also silent")).on(rank);
        ranks.into_iter().for_each(|rank| self.dismiss(rank));
        Some(Ending { waits: self.waits(), ..Ending::of(failure) })
    }

    fn stall(&mut self, now: Duration) -> Option<Ending> {
        let busy = self.each().find_map(|(rank, member)| Some((rank, member.excuse()?)));
        if let Some((rank, doing)) = busy {
            if now - self.moved.max(self.warned) > self.timeout.max(BENEFIT_OF_DOUBT) {
                let seconds = (now - self.moved).as_secs();
                tracing::warn!("rank {rank} is still {doing}, and no collective has finished for {seconds} s");
                self.warned = now;
            }
            self.excused = now;
            return None;
        }
        let quiet = now - self.moved.max(self.excused);
        let is_kept_waiting = |Member { beat, since, .. }: &Member| {
            beat.progress.waiting.is_some()
                && matches!(beat.occupation, Occupation::Training { .. })
                && now - *since > self.timeout
        };
        let is_stuck = quiet > self.timeout && self.each().any(|(_, member)| is_kept_waiting(member));
        (is_stuck || quiet > self.timeout + BENEFIT_OF_DOUBT)
            .then(|| Ending { waits: self.waits(), ..Ending::of(self.blame(quiet.as_secs())) })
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

/// The failure of a rank whose connection closed without a word.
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

pub(super) fn name_wait(ranks: &[usize], call: &str) -> String {
    format!("{} {} in the {call}", name_ranks(ranks), if ranks.len() == 1 { "waits" } else { "wait" })
}

pub(super) fn name_ranks(ranks: &[usize]) -> String {
    let list = |ranks: &[usize]| ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks {
        [] => "no rank".into(),
        [rank] => format!("rank {rank}"),
        [first @ .., last] if ranks.len() <= MOST_LISTED => format!("ranks {} and {last}", list(first)),
        _ => format!("ranks {} and {} more", list(&ranks[..MOST_LISTED]), ranks.len() - MOST_LISTED),
    }
}
