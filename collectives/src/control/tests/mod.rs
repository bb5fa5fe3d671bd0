mod channel;
mod confirm;
mod devices;
mod watchdog;
mod wire;

use super::handle::Activity;
use super::heartbeat::RankStatus;
use crate::{Call, Progress};

const TRAINING: Activity = Activity::Training { stage: 0 };

/// The heartbeat of a rank that has `finished` collectives, and may wait in the next.
fn status(activity: Activity, finished: u64, is_waiting: bool) -> RankStatus {
    let call = |number| Call { number, kind: "all-reduce".into(), group: "tp".into() };
    let waiting = is_waiting.then(|| call(finished + 1));
    let last = Some(call(finished));
    RankStatus {
        activity,
        progress: Progress { started: finished + 1, finished, waiting, last },
        ..RankStatus::default()
    }
}
