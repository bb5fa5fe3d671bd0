//! A rank's heartbeat, and the thread that samples what it tells.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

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
    sampler: Arc<Mutex<Option<Sampler>>>,
}

struct Sampler {
    gpu: Option<Gpu>,
    thread: JoinHandle<()>,
    /// Dropping it ends the thread.
    running: Sender<()>,
}

impl Pulse {
    pub fn new(control: Control) -> Self {
        Self { control, sampled: Arc::default(), sampler: Arc::default() }
    }

    pub fn beat(&self) -> Beat {
        let is_compiling = lock(&self.sampler).iter().flat_map(|sampler| &sampler.gpu).any(Gpu::is_compiling);
        let occupation = if is_compiling { Occupation::Busy("compiling".into()) } else { self.control.occupation() };
        let mut beat = Beat { occupation, ..lock(&self.sampled).clone() };
        beat.progress.waiting = beat.progress.waiting.or_else(|| self.control.waiting());
        beat
    }

    /// Samples `monitor` until [`Self::stop`], or until this pulse and its clones are gone.
    pub fn follow(&self, monitor: Monitor, gpu: Option<&Gpu>) -> io::Result<()> {
        let (control, sampled, (running, ended)) = (self.control.clone(), self.sampled.clone(), mpsc::channel());
        let work = move || sample(&monitor, &control, &sampled, &ended);
        let thread = thread::Builder::new().name("pulse".into()).spawn(work)?;
        *lock(&self.sampler) = Some(Sampler { gpu: gpu.cloned(), thread, running });
        Ok(())
    }

    /// Returns when the sampling thread, which calls the GPU's driver, has ended.
    pub fn stop(&self) {
        let Some(Sampler { thread, running, .. }) = lock(&self.sampler).take() else { return };
        drop(running);
        let _ = thread.join();
    }
}

fn sample(monitor: &Monitor, control: &Control, sampled: &Mutex<Beat>, ended: &Receiver<()>) {
    let (mut trained, mut waited, mut before) = (Duration::ZERO, Duration::ZERO, Instant::now());
    while ended.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
        let (progress, now) = (monitor.progress(), Instant::now());
        if let Occupation::Training { .. } = control.occupation() {
            trained += now - before;
            // A long gap is time in which this process did not run, which the others have waited through.
            waited += if progress.waiting.is_some() { (now - before).min(2 * SAMPLE_EVERY) } else { Duration::ZERO };
        }
        before = now;
        let (trained_ms, waited_ms) = (trained.as_millis() as u64, waited.as_millis() as u64);
        *lock(sampled) = Beat { progress, trained_ms, waited_ms, ..Beat::default() };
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
