//! A time limit for file operations that hang, which never applies to slow ones that advance.
//!
//! A blocked system call cannot be cancelled. So the work runs on a thread of its own, which is left behind if it
//! hangs.

use std::panic;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use crate::{Error, Result};

/// The number of waits that make up the timeout, so that a suspension of the whole process uses up only one.
const WAITS: u32 = 10;
/// The longest timeout for cleaning up after a failure, when the file system may already be known to hang.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs a rank's file operations, and gives up on them after `timeout` without progress.
#[derive(Clone, Copy)]
pub(crate) struct IoWatchdog {
    pub rank: usize,
    pub timeout: Duration,
}

/// How watched work tells its [`IoWatchdog`] that it advances.
pub(crate) struct IoProgress(Sender<PathBuf>);

impl IoProgress {
    /// Reports that the work is about to touch `path`. It fails once the watchdog has given up, which ends the work.
    pub fn report(&self, path: &Path) -> Result<()> {
        self.0.send(path.to_owned()).map_err(|_| Error::failed("the write has timed out"))
    }
}

impl IoWatchdog {
    /// The same watchdog, with a timeout that suits best-effort work after a failure.
    pub fn for_cleanup(self) -> Self {
        Self { timeout: self.timeout.min(CLEANUP_TIMEOUT), ..self }
    }

    /// Returns the result of `work`, which begins with the file at `path`, or an error that names the file it hangs on.
    pub fn run<T: Send + 'static>(
        self,
        path: &Path,
        work: impl FnOnce(&IoProgress) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, reports) = mpsc::channel();
        let worker = thread::Builder::new().name("file writer".into()).spawn(move || work(&IoProgress(sender)));
        let worker = worker.map_err(Error::no_thread)?;
        let mut path = path.to_owned();
        let mut idle_waits = 0;
        while idle_waits < WAITS {
            match reports.recv_timeout(self.timeout / WAITS) {
                Ok(next) => {
                    path = next;
                    idle_waits = 0;
                }
                Err(RecvTimeoutError::Timeout) => idle_waits += 1,
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
                }
            }
        }
        Err(Error::failed(format!(
            "rank {} has made no progress on {} in parallel.timeout_s = {}; check that file system, or raise the timeout",
            self.rank,
            path.display(),
            self.timeout.as_secs_f64()
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_hangs_is_named_and_goes_no_further() {
        let (wake, woken) = mpsc::channel();
        let (tell, told) = mpsc::channel();
        let watchdog = IoWatchdog { rank: 3, timeout: Duration::from_secs(1) };
        let hung = watchdog.run(Path::new("first"), move |progress| {
            progress.report(Path::new("second")).unwrap();
            woken.recv().unwrap();
            tell.send(progress.report(Path::new("third"))).unwrap();
        });
        assert!(hung.unwrap_err().to_string().starts_with("rank 3 has made no progress on second"));
        wake.send(()).unwrap();
        assert!(told.recv().unwrap().is_err());
    }

    #[test]
    fn work_that_advances_may_outlast_the_timeout() {
        let watchdog = IoWatchdog { rank: 0, timeout: Duration::from_secs(1) };
        let slow = watchdog.run(Path::new("shard"), |progress| {
            (0..100).try_for_each(|_| {
                thread::sleep(Duration::from_millis(20));
                progress.report(Path::new("shard"))
            })
        });
        assert_eq!(slow, Ok(Ok(())));
    }
}
