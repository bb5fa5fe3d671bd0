//! When a rank's clock asks for a checkpoint or a stop. The ranks act if any of them asks.

use std::time::{Duration, Instant};

use crate::checkpoint::STATES;
use crate::session::Session;

/// Bytes per second that a rank is taken to write, until a save has been timed.
const ASSUMED_WRITE_SPEED: f64 = 500e6;

pub(crate) struct Clock {
    started: Instant,
    limit: Option<Duration>,
    interval: Option<Duration>,
    /// When training went on after it.
    pub last_save: Instant,
    /// How long the last of each took.
    pub step: Duration,
    pub evaluation: Duration,
    pub save: Duration,
}

impl Clock {
    pub fn new(session: &Session, started: Instant) -> Self {
        let Session { config, inputs, mesh, .. } = session;
        let writers = mesh.world().size() / mesh.layout().replicas;
        let shard_bytes = inputs.model.parameter_count() * (STATES.len() * size_of::<f32>()) as u64 / writers as u64;
        Self {
            started,
            limit: config.train.time_limit,
            interval: config.checkpoint.interval,
            last_save: Instant::now(),
            step: Duration::ZERO,
            evaluation: Duration::ZERO,
            save: Duration::from_secs_f64(shard_bytes as f64 / ASSUMED_WRITE_SPEED),
        }
    }

    /// Whether to save after the step that is about to start.
    pub fn save_is_due(&self) -> bool {
        self.interval.is_some_and(|interval| self.last_save.elapsed() + self.step >= interval)
    }

    /// Whether to stop after the step that is about to start, since there may be no time for another, the rest
    /// of a save in flight, and a last save.
    pub fn time_is_up(&self, with_evaluation: bool) -> bool {
        let evaluation = if with_evaluation { self.evaluation } else { Duration::ZERO };
        let margin = 3 * self.step + evaluation + 2 * self.save + Duration::from_millis(200);
        self.limit.is_some_and(|limit| self.started.elapsed() + margin >= limit)
    }
}
