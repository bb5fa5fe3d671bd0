//! Reads bytes of a token file, and notices when another process has changed it.
//!
//! Files with a name are read with `pread`. A memory map would turn a truncated file into SIGBUS.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use memmap2::Mmap;

use crate::error::refused;
use crate::{Error, Result};

/// Bytes that can be read at any offset.
pub(super) trait ReadAt {
    fn read_at(&self, range: Range<u64>) -> io::Result<Vec<u8>>;
}

impl<T: Deref<Target = [u8]>> ReadAt for T {
    fn read_at(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let bytes = self.get(range.start as usize..range.end as usize);
        bytes.map(<[u8]>::to_vec).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

struct Pread<'a>(&'a File);

impl ReadAt for Pread<'_> {
    fn read_at(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.0.read_exact_at(&mut bytes, range.start).map(|()| bytes)
    }
}

/// How many more token files may stay open for the whole run. The others are opened for each read, so a corpus may
/// have more files than `ulimit -n`.
pub(crate) struct DescriptorBudget(AtomicU64);

impl DescriptorBudget {
    /// A budget of a quarter of the process's limit on open files. The rest is for sockets, devices and checkpoints.
    pub fn of_process() -> Self {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is a valid place for the result. If the call fails it stays zero, and no file stays open.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        Self::new(limit.rlim_cur / 4)
    }

    pub fn new(descriptors: u64) -> Self {
        Self(AtomicU64::new(descriptors))
    }

    fn take_one(&self) -> bool {
        self.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}

/// The metadata that every write to a file changes. Renaming or linking the file, or changing its mode, does not.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    bytes: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { bytes: metadata.len(), modified: metadata.modified()? })
    }
}

/// A `.bin` or an `.idx`.
pub(super) struct Storage {
    pub path: PathBuf,
    access: Access,
}

enum Access {
    /// A file without a name, which only this process has. Its map needs no descriptor.
    Private(Mmap),
    /// A file that others can change, with its stamp at the start. It is `kept` open if the budget allows.
    Shared { stamp: Stamp, kept: Option<File> },
}

impl Storage {
    pub fn open(path: PathBuf, budget: &DescriptorBudget) -> io::Result<Self> {
        let file = File::open(&path)?;
        let stamp = Stamp::of(&file)?;
        Ok(Self { path, access: Access::Shared { stamp, kept: budget.take_one().then_some(file) } })
    }

    /// Takes over a finished file from [`tempfile::tempfile`]. `path` is for messages.
    pub fn private(file: File, path: &Path) -> Result<Self> {
        // SAFETY: the file has no name and this is its only descriptor, so nothing changes it while it is mapped.
        let map = unsafe { Mmap::map(&file) }.map_err(|cause| {
            refused!("cannot map the tokenized text in {}: {cause}; raise `ulimit -v`", path.display())
        })?;
        Ok(Self { path: path.into(), access: Access::Private(map) })
    }

    /// The size in bytes when the file was opened.
    pub fn len(&self) -> u64 {
        match &self.access {
            Access::Private(map) => map.len() as u64,
            Access::Shared { stamp, .. } => stamp.bytes,
        }
    }

    /// Runs `read` on the file's bytes. Its result stands only if the file is still as it was when it was opened.
    pub fn read<T>(&self, read: impl FnOnce(&dyn ReadAt) -> Result<T>) -> Result<T> {
        let (stamp, kept) = match &self.access {
            Access::Private(map) => return read(map),
            Access::Shared { stamp, kept } => (stamp, kept),
        };
        let unreadable = |cause| Error::reading(&self.path, cause);
        let file = match kept {
            Some(file) => file,
            None => &File::open(&self.path).map_err(unreadable)?,
        };
        let result = read(&Pread(file));
        // A write changes the stamp before the bytes, so comparing it after the read lets no new byte through.
        let now = Stamp::of(file).map_err(unreadable)?;
        if now == *stamp {
            return result;
        }
        let change = if now.bytes == stamp.bytes {
            "it has a new modification time".into()
        } else {
            format!("it had {} bytes, and has {}", stamp.bytes, now.bytes)
        };
        Err(refused!(
            "{} was changed while the run was reading it ({change}); restore its contents, then resume",
            self.path.display()
        ))
    }
}
