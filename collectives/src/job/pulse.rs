//! A rank's heartbeat, and the thread that samples what it tells.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use primus_rt_kernels::Gpu;
use serde::{Deserialize, Serialize};

use super::control::{Control, Occupation};
use crate::{Monitor, Progress, lock};

const SAMPLE_EVERY: Duration = Duration::from_millis(10);
/// The longest that a loop which reads a [`Stopwatch`] may wait.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// How often ranks send a heartbeat, in a job with this timeout.
pub(super) fn interval(timeout: Duration) -> Duration {
    (timeout / 5).min(Duration::from_secs(1))
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Beat {
    pub occupation: Occupation,
    pub progress: Progress,
    /// How long it has trained, and how much of that it has spent in collectives.
    pub trained_ms: u64,
    pub waited_ms: u64,
}

/// A rank's latest heartbeat. Reading it never waits for the device.
#[derive(Clone)]
pub(super) struct Pulse {
    control: Control,
    sampled: Arc<Mutex<Beat>>,
    gpu: Arc<Mutex<Option<Gpu>>>,
}

impl Pulse {
    pub fn new(control: Control) -> Self {
        Self { control, sampled: Arc::default(), gpu: Arc::default() }
    }

    pub fn beat(&self) -> Beat {
        let is_compiling = lock(&self.gpu).as_ref().is_some_and(Gpu::is_compiling);
        let occupation = if is_compiling { Occupation::Busy("compiling".into()) } else { self.control.occupation() };
        Beat { occupation, ..lock(&self.sampled).clone() }
    }

    /// Samples `monitor` for as long as this pulse or a clone lives.
    pub fn follow(&self, monitor: Monitor, gpu: Option<&Gpu>) -> io::Result<()> {
        *lock(&self.gpu) = gpu.cloned();
        let (control, sampled) = (self.control.clone(), Arc::downgrade(&self.sampled));
        thread::Builder::new().name("pulse".into()).spawn(move || sample(&monitor, &control, &sampled)).map(drop)
    }
}

fn sample(monitor: &Monitor, control: &Control, sampled: &Weak<Mutex<Beat>>) {
    let (mut trained, mut waited, mut before) = (Duration::ZERO, Duration::ZERO, Instant::now());
    while let Some(sampled) = sampled.upgrade() {
        thread::sleep(SAMPLE_EVERY);
        let (progress, now) = (monitor.progress(), Instant::now());
        if let Occupation::Training { .. } = control.occupation() {
            trained += now - before;
            // A long gap is time in which this process did not run, which the others have waited through.
            waited += if progress.waiting.is_some() { (now - before).min(2 * SAMPLE_EVERY) } else { Duration::ZERO };
        }
        before = now;
        let (trained_ms, waited_ms) = (trained.as_millis() as u64, waited.as_millis() as u64);
        *lock(&sampled) = Beat { progress, trained_ms, waited_ms, ..Beat::default() };
    }
}

/// Counts only the time in which its thread runs, so a job that is suspended as a whole has lost nobody on waking.
pub(super) struct Stopwatch {
    read_at: Instant,
    total: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { read_at: Instant::now(), total: Duration::ZERO }
    }

    pub fn read(&mut self) -> Duration {
        let now = Instant::now();
        (self.total, self.read_at) = (self.total + (now - self.read_at).min(6 * TICK), now);
        self.total
    }
}
