//! A rank's heartbeat, and the thread that samples the rank's progress for it.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use primus_rt_kernels::Gpu;
use serde::{Deserialize, Serialize};

use super::handle::{Activity, Control};
use crate::{Monitor, Progress, lock};

const SAMPLE_EVERY: Duration = Duration::from_millis(10);
/// The longest that a loop which reads a [`Stopwatch`] may wait.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// How often ranks send a heartbeat, in a job with this timeout.
pub(super) fn interval(timeout: Duration) -> Duration {
    (timeout / 5).min(Duration::from_secs(1))
}

/// What a rank sends in each heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RankStatus {
    pub activity: Activity,
    pub progress: Progress,
    /// The milliseconds for which the rank has trained.
    pub trained_ms: u64,
    /// The part of `trained_ms` that the rank spent in collectives.
    pub waited_ms: u64,
}

/// The source of a rank's latest status. Reading it never waits for the device.
#[derive(Clone)]
pub(super) struct Heartbeat {
    control: Control,
    sampled: Arc<Mutex<RankStatus>>,
    sampler: Arc<Mutex<Option<Sampler>>>,
}

struct Sampler {
    gpu: Option<Gpu>,
    thread: JoinHandle<()>,
    /// Dropping this sender ends the thread.
    running: Sender<()>,
}

impl Heartbeat {
    pub fn new(control: Control) -> Self {
        Self { control, sampled: Arc::default(), sampler: Arc::default() }
    }

    pub fn status(&self) -> RankStatus {
        let is_compiling = lock(&self.sampler).iter().flat_map(|sampler| &sampler.gpu).any(Gpu::is_compiling);
        let activity = if is_compiling { Activity::Busy("compiling".into()) } else { self.control.activity() };
        let mut status = RankStatus { activity, ..lock(&self.sampled).clone() };
        status.progress.waiting = status.progress.waiting.or_else(|| self.control.waiting());
        status
    }

    /// Samples `monitor` until [`Self::stop`], or until this heartbeat and its clones are gone.
    pub fn start_sampling(&self, monitor: Monitor, gpu: Option<&Gpu>) -> io::Result<()> {
        let control = self.control.clone();
        let sampled = self.sampled.clone();
        let (running, ended) = mpsc::channel();
        let work = move || sample(&monitor, &control, &sampled, &ended);
        let thread = thread::Builder::new().name("heartbeat".into()).spawn(work)?;
        *lock(&self.sampler) = Some(Sampler { gpu: gpu.cloned(), thread, running });
        Ok(())
    }

    /// Stops the sampling thread, which calls the GPU's driver, and waits until it has ended.
    pub fn stop(&self) {
        let Some(Sampler { thread, running, .. }) = lock(&self.sampler).take() else { return };
        drop(running);
        let _ = thread.join();
    }
}

fn sample(monitor: &Monitor, control: &Control, sampled: &Mutex<RankStatus>, ended: &Receiver<()>) {
    let mut trained = Duration::ZERO;
    let mut waited = Duration::ZERO;
    let mut before = Instant::now();
    while ended.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
        let progress = monitor.progress();
        let now = Instant::now();
        if let Activity::Training { .. } = control.activity() {
            trained += now - before;
            // A long gap is time in which this process did not run, which the others have waited through.
            waited += if progress.waiting.is_some() { (now - before).min(2 * SAMPLE_EVERY) } else { Duration::ZERO };
        }
        before = now;
        let trained_ms = trained.as_millis() as u64;
        let waited_ms = waited.as_millis() as u64;
        *lock(sampled) = RankStatus { progress, trained_ms, waited_ms, ..RankStatus::default() };
    }
}

/// A clock that counts only the time in which its thread runs, so that a suspended job does not time out.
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
        self.total += (now - self.read_at).min(6 * TICK);
        self.read_at = now;
        self.total
    }
}
