//! The lock that keeps a second job out of `output.dir`.
//!
//! It is a file, `.lock-N`, whose holder rewrites it every [`HEARTBEAT_INTERVAL`]. On the holder's own host, `flock`
//! tells whether the holder lives. Across hosts `flock` may be ignored or outlast a dead host, and clocks may differ,
//! so there a lock is stale if it stays the same for a [`LEASE`]. A job takes over by creating the file with the next
//! number, which only one job can.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::error::OnFile;
use crate::{Error, Event, Observer, Result, files, host};

pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
pub(super) const LEASE: Duration = Duration::from_secs(20);
/// How long a new lock file may stay empty. A job can be killed between creating it and writing it.
const FIRST_WRITE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);
const PREFIX: &str = ".lock-";

/// The job that holds a lock, as the file's first line. The second line counts the heartbeats.
#[derive(PartialEq, Serialize, Deserialize)]
struct Holder {
    host: String,
    pid: u32,
    since: SystemTime,
    /// The boot id of the Linux kernel in which the job holds a `flock` on the file, if it could take one.
    boot: Option<String>,
}

/// The lock files of ended jobs in a folder that no job is writing: the contents of each, by its number.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct StaleLocks(BTreeMap<u32, Vec<u8>>);

pub(super) struct Lock {
    path: PathBuf,
    file: File,
    holder: Holder,
}

impl StaleLocks {
    /// Lists the stale locks in `dir`, or refuses a folder that a job is writing. It changes nothing, and may wait for
    /// as long as `lease`.
    pub fn find(dir: &Path, lease: Duration, observer: &mut dyn Observer) -> Result<Self> {
        let mut found = Self::look(dir);
        for (&number, contents) in &mut found.0 {
            let path = &path_of(dir, number);
            let holder = Holder::parse(contents);
            let is_live = match holder.as_ref().map(|holder| (holder, holder.lives_here(path))) {
                // A killed process takes a moment to end.
                Some((holder, Some(_))) => {
                    let has_ended = comes_true(HEARTBEAT_INTERVAL.min(lease), || holder.lives_here(path) != Some(true));
                    *contents = files::start_of(path);
                    !has_ended
                }
                Some((Holder { host, .. }, None)) => {
                    let wait = format!("waiting up to {} s for a sign of life", lease.as_secs());
                    observer.observe(Event::Note(&format!("a job on {host} has locked {}: {wait}", dir.display())));
                    is_rewritten(path, contents, lease)
                }
                None => is_rewritten(path, contents, FIRST_WRITE),
            };
            if is_live {
                return Err(in_use(holder));
            }
        }
        Ok(found)
    }

    fn look(dir: &Path) -> Self {
        let locks = fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| {
            let number = entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?;
            Some((number, files::start_of(&path_of(dir, number))))
        });
        Self(locks.collect())
    }
}

impl Lock {
    /// Takes the lock. It refuses if any lock file has appeared or changed since `stale_locks` were found.
    pub fn take(dir: &Path, stale_locks: &StaleLocks) -> Result<Self> {
        let number = stale_locks.0.keys().last().map_or(1, |last| last.wrapping_add(1));
        let path = path_of(dir, number);
        let file = match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(in_use(Holder::parse(&files::start_of(&path))));
            }
            file => file.writing(&path)?,
        };
        let boot = file.try_lock().ok().and(host::boot());
        let holder = Holder { host: host::name(), pid: std::process::id(), since: SystemTime::now(), boot };
        let lock = Self { path, file, holder };
        lock.beat(0).inspect_err(|_| drop(fs::remove_file(&lock.path)))?;
        let mut others = StaleLocks::look(dir).0;
        others.remove(&number);
        if let Some((_, contents)) =
            others.iter().find(|(number, contents)| stale_locks.0.get(number) != Some(contents))
        {
            return Err(in_use(Holder::parse(contents)));
        }
        // A holder that was only suspended finds its file gone, and so learns that it has lost the lock.
        others.keys().map(|&dead| path_of(dir, dead)).try_for_each(|dead| fs::remove_file(&dead).writing(&dead))?;
        Ok(lock)
    }

    /// Writes a heartbeat, which shows other hosts that the holder lives. It writes in place, which a full disk allows.
    pub fn beat(&self, count: u64) -> Result<()> {
        let text = format!("{}\n{count}\n", serde_json::to_string(&self.holder).writing(&self.path)?);
        self.file.write_all_at(text.as_bytes(), 0).and_then(|()| self.file.sync_data()).writing(&self.path)
    }

    /// Whether the lock file has gone, or belongs to another job. A file that cannot be read just now is not lost.
    pub fn is_lost(&self) -> bool {
        match fs::read(&self.path) {
            Ok(contents) => Holder::parse(&contents).as_ref() != Some(&self.holder),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_lost() {
            // If this fails, the next job soon finds the lock stale.
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Holder {
    fn parse(contents: &[u8]) -> Option<Self> {
        serde_json::from_slice(contents.split(|&byte| byte == b'\n').next()?).ok()
    }

    /// Whether the holder is alive, or `None` unless it ran on this host and `flock` can tell.
    fn lives_here(&self, path: &Path) -> Option<bool> {
        (self.boot.is_some() && self.boot == host::boot() && self.host == host::name()).then_some(())?;
        match File::open(path).ok()?.try_lock_shared() {
            Ok(()) => Some(false),
            Err(TryLockError::WouldBlock) => Some(true),
            Err(TryLockError::Error(_)) => None,
        }
    }
}

/// Whether the file is rewritten `within` that time, rather than left alone or removed.
fn is_rewritten(path: &Path, contents: &[u8], within: Duration) -> bool {
    comes_true(within, || files::start_of(path) != contents) && files::exists(path)
}

fn comes_true(within: Duration, holds: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !holds() && began.elapsed() < within {
        thread::sleep(POLL);
    }
    holds()
}

fn path_of(dir: &Path, number: u32) -> PathBuf {
    dir.join(format!("{PREFIX}{number}"))
}

fn in_use(holder: Option<Holder>) -> Error {
    let who = holder.map(|Holder { host, pid, .. }| format!(" (process {pid} on {host})")).unwrap_or_default();
    Error::refused(format!("another job{who} is writing there; wait for it, or name another folder"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(dir: &Path, lease: Duration) -> Result<StaleLocks> {
        StaleLocks::find(dir, lease, &mut |_: Event| {})
    }

    /// It keeps its `flock`, as the server of a shared file system may for a dead host.
    fn held_elsewhere(dir: &Path) -> Lock {
        let mut lock = Lock::take(dir, &StaleLocks::default()).unwrap();
        lock.holder.host += "-elsewhere";
        lock.beat(0).unwrap();
        lock
    }

    #[test]
    fn of_two_jobs_that_found_a_folder_free_one_gets_it() {
        let dir = tempfile::tempdir().unwrap();
        let stale_locks = find(dir.path(), LEASE).unwrap();
        let first = Lock::take(dir.path(), &stale_locks).unwrap();
        for second in [Lock::take(dir.path(), &stale_locks).err(), find(dir.path(), POLL).err()] {
            assert!(second.unwrap().to_string().contains(&format!("process {}", std::process::id())));
        }
        assert!(!first.is_lost());
        drop(first);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    }

    #[test]
    fn a_lock_that_beats_on_another_host_keeps_a_job_out_without_flock() {
        let dir = tempfile::tempdir().unwrap();
        let lock = held_elsewhere(dir.path());
        lock.file.unlock().unwrap();
        let second = StaleLocks::find(dir.path(), LEASE, &mut |_: Event| lock.beat(1).unwrap());
        assert!(second.err().unwrap().to_string().contains("-elsewhere) is writing there"));
    }

    #[test]
    fn a_silent_lock_of_another_host_is_taken_over_and_its_holder_knows() {
        let dir = tempfile::tempdir().unwrap();
        let frozen = held_elsewhere(dir.path());
        let next = Lock::take(dir.path(), &find(dir.path(), POLL).unwrap()).unwrap();
        assert!(frozen.is_lost());
        drop(frozen);
        assert!(!next.is_lost());
    }

    #[test]
    fn a_holder_that_wakes_before_the_takeover_keeps_its_lock() {
        let dir = tempfile::tempdir().unwrap();
        let frozen = held_elsewhere(dir.path());
        let stale_locks = find(dir.path(), POLL).unwrap();
        frozen.beat(1).unwrap();
        assert!(Lock::take(dir.path(), &stale_locks).is_err() && !frozen.is_lost());
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
}
