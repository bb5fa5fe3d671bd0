use std::time::Duration;

use super::{TRAINING, status};
use crate::control::handle::Activity;
use crate::control::heartbeat::RankStatus;
use crate::control::process::Process;
use crate::control::straggler::StragglerDetector;
use crate::control::watchdog::Watchdog;

/// The second in which a job of three ranks and a timeout of 5 s ends, and why, if it does so within an hour.
fn outcome(beat_of: impl Fn(usize, u64) -> Option<RankStatus>) -> Option<(u64, String)> {
    let mut watchdog = Watchdog::new(3, Duration::from_secs(5));
    (0..3).for_each(|rank| watchdog.register(rank, Process::find(0), Duration::ZERO));
    (0..3600).find_map(|second| {
        let now = Duration::from_secs(second);
        for rank in 0..3 {
            beat_of(rank, second).into_iter().for_each(|status| watchdog.receive(rank, status, now));
        }
        let failure_report = watchdog.check(now)?;
        Some((second, format!("{} / {}", failure_report.failure, failure_report.waits.unwrap_or_default())))
    })
}

/// All train for ten seconds. Then rank 1 is heard as `one`, or not at all, and the others as `others`.
fn after_ten_seconds(one: Option<(Activity, bool)>, others: (Activity, bool)) -> Option<(u64, String)> {
    outcome(|rank, second| match (rank, second) {
        (_, ..10) => Some(status(TRAINING, second, false)),
        (1, _) => one.clone().map(|(activity, is_waiting)| status(activity, 10, is_waiting)),
        _ => Some(status(others.0.clone(), 10, others.1)),
    })
}

#[test]
fn each_way_to_hang_ends_the_job_in_its_time() {
    let works = || (TRAINING, false);
    let waits = || (TRAINING, true);
    let loads = |is_waiting| (Activity::Busy("loading".into()), is_waiting);
    let warms = |is_waiting| (Activity::WarmingUp, is_waiting);
    let others_wait = "/ ranks 0 and 2 wait in the all-reduce on tp";
    let cases = [
        ("stopped", None, waits(), 15, "rank 1: no heartbeat", others_wait),
        ("stopped while all load", None, loads(false), 15, "rank 1: no heartbeat", "/ "),
        ("hung", Some(works()), waits(), 16, "rank 1: it has kept the others waiting for 6 s", others_wait),
        ("hung while the others save", Some(works()), loads(true), 616, "rank 1: it has kept", others_wait),
        (
            "deadlock",
            Some(waits()),
            waits(),
            16,
            "every rank has waited 6 s",
            "0, 1 and 2 wait in the all-reduce on tp",
        ),
        ("deadlock while loading", Some(loads(true)), loads(true), 616, "every rank has waited", "on tp"),
        ("first step", Some(warms(false)), warms(true), 616, "rank 1: it has kept", others_wait),
        ("all hung", Some(works()), works(), 616, "no rank has reached a collective", "/ "),
    ];
    for (what, one, others, expected, start, end) in cases {
        let (second, message) = after_ten_seconds(one, others).expect(what);
        assert!(
            second == expected && message.starts_with(start) && message.ends_with(end),
            "{what}: {second} {message}"
        );
    }
}

#[test]
fn long_work_is_no_failure() {
    for doing in ["loading", "compiling", "saving"] {
        assert_eq!(after_ten_seconds(Some((Activity::Busy(doing.into()), false)), (TRAINING, true)), None);
    }
    // Steps of a minute, and a pipeline whose last stage waits while the others work.
    assert_eq!(outcome(|_, second| Some(status(TRAINING, second / 60, second % 60 == 59))), None);
    assert_eq!(outcome(|rank, second| Some(status(TRAINING, if rank == 2 { 0 } else { second }, rank == 2))), None);
    // A rank that has saved for a minute gets the whole timeout afterwards.
    let saver = |second| if second % 64 < 60 { Activity::Busy("saving".into()) } else { TRAINING };
    let beat_of = |rank, second| status(if rank == 0 { saver(second) } else { TRAINING }, second / 64, rank != 0);
    assert_eq!(outcome(|rank, second| Some(beat_of(rank, second))), None);
}

/// The warnings of two minutes, in which each of four ranks is of a stage, and waits so many milliseconds a second.
fn warnings(stages: [usize; 4], waits: impl Fn(usize, u64) -> u64) -> Vec<String> {
    let mut stragglers = StragglerDetector::default();
    let mut statuses = vec![RankStatus::default(); 4];
    let check = |second: u64| {
        for (rank, old) in statuses.iter_mut().enumerate() {
            let trained_ms = second * 1000;
            let waited_ms = old.waited_ms + waits(rank, second);
            *old = RankStatus {
                trained_ms,
                waited_ms,
                ..status(Activity::Training { stage: stages[rank] }, second, false)
            };
        }
        stragglers.check(statuses.iter(), 4, Duration::from_secs(second))
    };
    (1..120).filter_map(check).collect()
}

#[test]
fn only_a_rank_that_is_always_slow_is_reported_and_only_once() {
    let slow = warnings([0; 4], |rank, _| if rank == 2 { 50 } else { 400 });
    assert!(
        matches!(&slow[..], [one] if one.starts_with("rank 2 is always slow, working 95% ") && one.contains("60%"))
    );
    let by_turns = warnings([0; 4], |rank, second| if rank as u64 == second / 10 % 4 { 50 } else { 400 });
    let heavier_stage = warnings([0, 0, 1, 1], |rank, _| if rank < 2 { 400 } else { 50 });
    assert!(by_turns.is_empty() && heavier_stage.is_empty(), "{by_turns:?} {heavier_stage:?}");
}
