//! A `flock` on the manifest, which keeps a training job from removing a checkpoint that another process reads.
//!
//! On a file system without `flock`, both sides go on unlocked.

use std::fs::{File, TryLockError};
use std::path::Path;

use super::manifest::FILE;
use crate::Result;
use crate::error::OnFile;

/// A reader's shared lock, held until it is released or dropped.
pub(super) struct ReadLock(File);

/// The exclusive lock of a job that is about to remove the checkpoint, held until it is dropped.
pub(super) struct RemovalLock {
    _manifest: File,
}

impl ReadLock {
    /// Takes the lock, after waiting for any removal that is under way. `None` if the manifest cannot be opened or
    /// locked.
    pub fn take(folder: &Path) -> Option<Self> {
        let manifest = File::open(folder.join(FILE)).ok()?;
        manifest.lock_shared().ok()?;
        Some(Self(manifest))
    }

    pub fn release(&self) {
        // If this fails, the checkpoint only stays longer.
        let _ = self.0.unlock();
    }
}

impl RemovalLock {
    /// Takes the lock, or returns `None` while the checkpoint has a reader.
    pub fn try_take(folder: &Path) -> Result<Option<Self>> {
        let path = &folder.join(FILE);
        // NFS gives an exclusive lock only on a file that is open for writing.
        let manifest = File::options().write(true).open(path).or_else(|_| File::open(path)).reading(path)?;
        Ok(match manifest.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Ok(()) | Err(TryLockError::Error(_)) => Some(Self { _manifest: manifest }),
        })
    }
}
