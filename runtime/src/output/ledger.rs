//! The lock and the status of a running job. Both take a sync to write, so the training thread leaves that to others.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use super::lock::{BEAT, Lock};
use super::{METRICS, Phase, Status};
use crate::{Error, Result, files};

pub(crate) struct Ledger {
    dir: PathBuf,
    lock: Lock,
    has_lost_lock: AtomicBool,
    step: AtomicU64,
    /// As last written. Holding it also keeps two threads from writing at once.
    status: Mutex<Status>,
}

/// The thread that keeps a ledger's files fresh, until this is dropped.
pub(super) struct Keeper(Option<(Sender<()>, JoinHandle<()>)>);

impl Ledger {
    pub(super) fn new(dir: &Path, lock: Lock, step: u64, is_saved: bool) -> Self {
        let status = Mutex::new(Status { state: Phase::Running, step, saved_step: is_saved.then_some(step) });
        Self { dir: dir.to_owned(), lock, has_lost_lock: AtomicBool::new(false), step: step.into(), status }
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

    /// Fails unless the folder is still this job's.
    pub fn check_lock(&self) -> Result<()> {
        self.has_lost_lock.fetch_or(self.lock.is_lost(), Relaxed);
        self.fail_if_lost()
    }

    /// Makes the metrics so far outlast a power cut. A file that has been moved away must not cost a checkpoint.
    pub fn sync_metrics(&self) -> Result<()> {
        let path = &self.dir.join(METRICS);
        if files::exists(path) { files::sync(path) } else { Ok(()) }
    }

    pub fn set_state(&self, state: Phase) -> Result<()> {
        self.update(|status| status.state = state)
    }

    pub fn set_saved(&self, step: u64) -> Result<()> {
        self.update(|status| status.saved_step = Some(step))
    }

    fn update(&self, change: impl FnOnce(&mut Status)) -> Result<()> {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        self.check_lock()?;
        status.step = self.step.load(Relaxed);
        change(&mut status);
        status.write(&self.dir)
    }
}

impl Keeper {
    pub fn start(ledger: Arc<Ledger>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let mut shown = ledger.step.load(Relaxed);
        let keep = move || {
            for beat in (1..).take_while(|_| stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout)) {
                // A file system that falters is tried again. If it stays broken, the metrics or a save say so.
                let _ = ledger.check_lock().and_then(|()| ledger.lock.beat(beat));
                let step = ledger.step.load(Relaxed);
                if step != shown && ledger.update(|_| {}).is_ok() {
                    shown = step;
                }
            }
        };
        let thread = thread::Builder::new().name("status".into()).spawn(keep).map_err(Error::no_thread)?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
