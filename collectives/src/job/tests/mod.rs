mod channel;
mod confirm;
mod placement;
mod watchdog;
mod wire;

use super::control::Occupation;
use super::pulse::Beat;
use crate::{Call, Progress};

const TRAINING: Occupation = Occupation::Training { stage: 0 };

/// The heartbeat of a rank that has `finished` collectives, and may wait in the next.
fn beat(occupation: Occupation, finished: u64, is_waiting: bool) -> Beat {
    let call = |number| Call { number, kind: "all-reduce".into(), group: "tp".into() };
    let (waiting, last) = (is_waiting.then(|| call(finished + 1)), Some(call(finished)));
    Beat { occupation, progress: Progress { started: finished + 1, finished, waiting, last }, ..Beat::default() }
}
