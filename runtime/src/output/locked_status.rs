//! A running job's lock and `status.json`. Writing either takes an `fsync`, so other threads than the training one do
//! it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use super::lock::{HEARTBEAT_INTERVAL, Lock, StaleLocks};
use super::{CONFIG, METRICS, Phase, STATUS, Status};
use crate::checkpoint::IoProgress;
use crate::{Error, Result, files};

/// A job's lock on `output.dir`, and the status that it writes there only while it holds that lock.
pub(crate) struct LockedStatus {
    dir: PathBuf,
    lock: Mutex<Lock>,
    has_lost_lock: AtomicBool,
    /// The version of `run.toml` that this job wrote. Every job replaces that file, so it shows whether another has
    /// been here.
    config: OnceLock<FileVersion>,
    step: AtomicU64,
    /// The status as last written. Holding the mutex also keeps two threads from writing at once.
    status: Mutex<Status>,
}

/// A file's inode and the time of its last change.
type FileVersion = (u64, SystemTime);

/// The thread that keeps rewriting the lock and the status, until this value is dropped.
pub(super) struct Heartbeat(Option<(Sender<()>, JoinHandle<()>)>);

impl LockedStatus {
    pub(super) fn new(dir: &Path, lock: Lock, step: u64, is_saved: bool) -> Self {
        Self {
            dir: dir.to_owned(),
            lock: Mutex::new(lock),
            has_lost_lock: AtomicBool::new(false),
            config: OnceLock::new(),
            step: step.into(),
            status: Mutex::new(Status { state: Phase::Running, step, saved_step: is_saved.then_some(step) }),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Notes that the folder's `run.toml` is the one that this job has written.
    pub(super) fn note_config(&self) {
        if let Some(version) = self.config_version() {
            self.config.get_or_init(|| version);
        }
    }

    fn config_version(&self) -> Option<FileVersion> {
        let metadata = File::open(self.dir.join(CONFIG)).ok()?.metadata().ok()?;
        Some((metadata.ino(), metadata.modified().ok()?))
    }

    /// Notes the step for the next status. It touches no file, and fails if the lock is known to be lost.
    pub(super) fn reach(&self, step: u64) -> Result<()> {
        self.step.store(step, Relaxed);
        self.fail_if_lost()
    }

    fn fail_if_lost(&self) -> Result<()> {
        if !self.has_lost_lock.load(Relaxed) {
            return Ok(());
        }
        Err(Error::failed(format!(
            "output.dir = {:?}: this job has lost its lock, and writes no more; the folder was moved or removed, or \
             another job took it over while this one was frozen",
            self.dir
        )))
    }

    /// Fails unless the folder is still this job's. A lock that was removed is taken again if no other job has come.
    pub fn check_lock(&self) -> Result<()> {
        self.fail_if_lost()?;
        let mut lock = self.lock();
        if lock.is_lost() {
            let is_untouched = self.config_version().is_some_and(|version| self.config.get() == Some(&version));
            match is_untouched.then(|| Lock::take(&self.dir, &StaleLocks::default())) {
                Some(Ok(new)) => *lock = new,
                // A fault of the file system is no other job. The next check tries again.
                Some(Err(error)) if !error.is_refusal() => {}
                _ => self.has_lost_lock.store(true, Relaxed),
            }
        }
        self.fail_if_lost()
    }

    fn lock(&self) -> MutexGuard<'_, Lock> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Flushes the metrics to the disk. A missing file is no error, since moving it away must not cost a checkpoint.
    pub fn sync_metrics(&self, progress: &IoProgress) -> Result<()> {
        let path = &self.dir.join(METRICS);
        progress.report(path)?;
        if files::exists(path) { files::sync(path) } else { Ok(()) }
    }

    pub fn set_state(&self, state: Phase, progress: &IoProgress) -> Result<()> {
        progress.report(&self.dir.join(STATUS))?;
        self.update(|status| status.state = state)
    }

    pub fn set_saved(&self, step: u64, progress: &IoProgress) -> Result<()> {
        progress.report(&self.dir.join(STATUS))?;
        self.update(|status| status.saved_step = Some(step))
    }

    /// Writes `status.json`, with the step that was last reached.
    pub(super) fn write_status(&self) -> Result<()> {
        self.update(|_| {})
    }

    fn update(&self, change: impl FnOnce(&mut Status)) -> Result<()> {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        self.check_lock()?;
        status.step = self.step.load(Relaxed);
        change(&mut status);
        status.write(&self.dir)
    }
}

impl Heartbeat {
    pub fn start(locked_status: Arc<LockedStatus>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let mut shown = locked_status.step.load(Relaxed);
        let keep = move || {
            for beat in (1..).take_while(|_| stopped.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout))
            {
                // A file system that falters is tried again. If it stays broken, the metrics or a save say so.
                let _ = locked_status.check_lock().and_then(|()| locked_status.lock().beat(beat));
                let step = locked_status.step.load(Relaxed);
                if step != shown && locked_status.write_status().is_ok() {
                    shown = step;
                }
            }
        };
        let thread = thread::Builder::new().name("status".into()).spawn(keep).map_err(Error::no_thread)?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
