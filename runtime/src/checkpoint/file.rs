//! Reading a checkpoint's files, with errors that tell damage from a fault of the host.
//!
//! Damage is a failure, after which a run goes back to an earlier checkpoint. Any other error is a refusal: the
//! checkpoint may be intact, so going back would lose work.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::num::ParseIntError;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::error::OnFile;
use crate::{Error, Result, host};

/// A 64-bit XXH3 hash. It is stored in hexadecimal, since many readers of JSON round large numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Checksum(pub(crate) u64);

impl Checksum {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes))
    }
}

impl From<Checksum> for String {
    fn from(Checksum(hash): Checksum) -> Self {
        format!("{hash:016x}")
    }
}

impl TryFrom<String> for Checksum {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

/// A file of a checkpoint, as the manifest lists it.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredFile {
    pub name: String,
    pub bytes: u64,
    /// How many bytes from the start `checksum` covers. A shard's boxes have checksums of their own.
    pub checked_bytes: u64,
    pub checksum: Checksum,
}

/// A file of a checkpoint, open for reading.
pub(super) struct OpenFile {
    pub path: PathBuf,
    file: File,
}

impl OpenFile {
    pub fn at(path: PathBuf) -> Result<Self> {
        Ok(Self { file: classify(File::open(&path), &path)?, path })
    }

    /// The file's size. On NFS only an open file's is current: `stat` on a path may answer from a cache.
    pub fn bytes(&self) -> Result<u64> {
        Ok(classify(self.file.metadata(), &self.path)?.len())
    }

    pub fn checksum(&self, offset: u64, bytes: u64) -> Result<Checksum> {
        const CHUNK: usize = 1 << 20;
        let mut hasher = Xxh3Default::new();
        let mut buffer = vec![0; bytes.min(CHUNK as u64) as usize];
        for done in (0..bytes).step_by(CHUNK) {
            let chunk = &mut buffer[..(bytes - done).min(CHUNK as u64) as usize];
            self.read(offset + done, chunk)?;
            hasher.update(chunk);
        }
        Ok(Checksum(hasher.digest()))
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        classify(self.file.read_exact_at(bytes, offset), &self.path)
    }
}

fn classify<T>(result: io::Result<T>, path: &Path) -> Result<T> {
    match result {
        Err(cause) if !is_damage(&cause, path) => Err(Error::refused(format!(
            "{} cannot read {}: {cause}; the checkpoint may be intact, so check the permissions and the file system, \
             or move its folder away to do without it",
            host::name(),
            path.display()
        ))),
        result => result.reading(path),
    }
}

fn is_damage(cause: &io::Error, path: &Path) -> bool {
    match cause.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::IsADirectory | ErrorKind::NotADirectory => true,
        // A broken link may lead to a file system that is not mounted.
        ErrorKind::NotFound => !path.ancestors().any(|path| path.is_symlink() && !path.exists()),
        _ => false,
    }
}
