//! When the wall clock calls for a checkpoint or a stop. All ranks act if any rank's clock says so.

use std::time::{Duration, Instant};

use crate::setup::Session;

/// The bytes per second that a rank, and a whole file system, are assumed to write until a save has been timed.
const RANK_SPEED: f64 = 500e6;
const FILE_SYSTEM_SPEED: f64 = 4e9;
/// The wait after a failed save, which doubles with each failure in a row up to [`LONGEST_RETRY_WAIT`].
const FIRST_RETRY_WAIT: Duration = Duration::from_secs(1);
const LONGEST_RETRY_WAIT: Duration = Duration::from_secs(300);
/// The least time for which a job that has to end keeps trying to save.
const LEAST_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Clock {
    started: Instant,
    limit: Option<Duration>,
    interval: Option<Duration>,
    /// When training went on after the last save.
    pub last_save: Instant,
    /// When the last save was complete, or else the first step began.
    last_checkpoint: Instant,
    /// When to save again, since the last save has failed.
    pub next_attempt: Option<Instant>,
    retry_wait: Duration,
    /// Whether a save that was due has been put off.
    pub owes_save: bool,
    /// How long the last step took.
    pub step: Duration,
    /// How long the last evaluation took.
    pub evaluation: Duration,
    /// How long the last save took.
    save: Duration,
}

impl Clock {
    pub fn new(session: &Session, started: Instant) -> Self {
        let Session { config, inputs, mesh, .. } = session;
        let writers = mesh.world().size() / mesh.layout().replicas;
        // The weights, and each of the optimizer's states.
        let states = 1 + config.optimizer.options.algorithm.states().len() as u64;
        Self {
            started,
            limit: config.train.time_limit,
            interval: config.checkpoint.interval,
            last_save: Instant::now(),
            last_checkpoint: Instant::now(),
            next_attempt: None,
            retry_wait: FIRST_RETRY_WAIT,
            owes_save: false,
            step: Duration::ZERO,
            evaluation: Duration::ZERO,
            save: assumed_save(states * inputs.model.parameter_count(), writers),
        }
    }

    /// Whether to save after the step that is about to start.
    pub fn save_is_due(&self) -> bool {
        self.interval.is_some_and(|interval| self.last_save.elapsed() + self.step >= interval)
            || self.next_attempt.is_some_and(|time| Instant::now() >= time)
    }

    pub fn note_saved(&mut self, took: Duration) {
        self.save = took;
        self.last_checkpoint = Instant::now();
        self.retry_wait = FIRST_RETRY_WAIT;
    }

    pub fn note_failed_save(&mut self) {
        self.next_attempt = Some(Instant::now() + self.retry_wait);
        self.retry_wait = (2 * self.retry_wait).min(LONGEST_RETRY_WAIT);
    }

    /// How long a job that has to end keeps trying to save: as long as its unsaved steps would take again, up to
    /// `timeout`.
    pub fn patience(&self, timeout: Duration) -> Duration {
        self.last_checkpoint.elapsed().max(LEAST_PATIENCE).min(timeout)
    }

    /// Whether to stop after the step that is about to start, since there may be no time for another step, the rest of
    /// a save in flight, and a last save.
    pub fn time_is_up(&self, with_evaluation: bool) -> bool {
        let evaluation = if with_evaluation { self.evaluation } else { Duration::ZERO };
        let margin = 3 * self.step + evaluation + 2 * self.save + Duration::from_millis(200);
        self.limit.is_some_and(|limit| self.started.elapsed() + margin >= limit)
    }
}

fn assumed_save(values: u64, writers: usize) -> Duration {
    let bytes = values as f64 * size_of::<f32>() as f64;
    Duration::from_secs_f64(bytes / FILE_SYSTEM_SPEED.min(writers as f64 * RANK_SPEED))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_ranks_do_not_make_the_file_system_faster() {
        assert_eq!([1, 4, 4096].map(|writers| assumed_save(3_000_000_000, writers).as_secs()), [24, 6, 3]);
    }
}
