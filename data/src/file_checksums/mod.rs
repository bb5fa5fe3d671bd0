//! Checksums of every token in a run's token files, which show any edit made between two jobs.
//!
//! An [`Identity`](crate::identity::Identity) samples a large source, so that a job starts at once on terabytes. These
//! checksums cover the rest. A file is hashed once in a run, on a background thread if it is large, and again only when
//! its size or timestamps have changed. Checkpoints store how far the hashing has come.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::corpus::Corpus;
use crate::error::refused;
use crate::identity::{Checksum, CorpusId, hash_document_starts, hash_ids};
use crate::sampling::TrainingSource;
use crate::{Error, Result};

/// The number of tokens that are hashed at a time. Stored checksums depend on it.
const BLOCK_TOKENS: u64 = 1 << 18;

/// The most tokens that a job reads before its first step. More are left to the background thread.
#[derive(Clone, Copy)]
pub(crate) struct StartLimits {
    /// The limit for files that may have changed since the checkpoint.
    pub check: u64,
    /// The limit for tokens that have no checksum yet.
    pub hash: u64,
}

impl StartLimits {
    pub const DEFAULT: Self = Self { check: 1 << 34, hash: 1 << 30 };
}

/// What a checkpoint records of the token files of each source that its run has read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileChecksums(Vec<SourceChecksums>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SourceChecksums {
    id: CorpusId,
    /// Whether the checksums also cover where documents start.
    packed: bool,
    files: Vec<FileChecksum>,
    /// Whether a job has found other contents, so that the next one must check before it trains.
    differs: bool,
}

/// The checksum of the first `hashed` tokens of one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct FileChecksum {
    /// The file's place among the source's tokens, by which it can be checked after files have been merged.
    tokens: Range<u64>,
    /// A hash of the sizes and timestamps of the `.bin`, the `.idx` and any `.targets`.
    stamp: Checksum,
    hashed: u64,
    checksum: Checksum,
}

/// Keeps a job's [`FileChecksums`] up to date. Its background thread ends when it is dropped.
pub struct FileHasher(Arc<Shared>);

/// What the job and the background thread share.
#[derive(Default)]
struct Shared {
    checksums: Mutex<FileChecksums>,
    error: OnceLock<Error>,
    job_has_ended: AtomicBool,
}

/// The work on one source.
struct Task {
    corpus: Arc<Corpus>,
    /// The source's index in [`FileChecksums`].
    index: usize,
    packed: bool,
    /// The checkpoint's entries whose files have other stamps, or have been merged or cut anew.
    to_check: Vec<FileChecksum>,
    /// The source's entries once those have passed.
    files: Vec<FileChecksum>,
}

impl FileChecksums {
    /// Whether no source has an entry, as with text or mock data.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FileHasher {
    /// Refuses a file of `sources` that differs from `saved`, and hashes what that does not cover yet.
    pub(crate) fn start(
        sources: &[TrainingSource],
        packed: bool,
        saved: &FileChecksums,
        limits: StartLimits,
    ) -> Result<Self> {
        let mut checksums = saved.clone();
        checksums.0.retain(|source| source.packed == packed);
        let mut tasks = Vec::new();
        for source in sources.iter().filter(|source| !source.is_text && !source.stream.corpus.is_mock()) {
            let task = Task::new(source, packed, &mut checksums, &tasks)?;
            tasks.push(task);
        }
        let to_check: u64 = tasks.iter().flat_map(|task| &task.to_check).map(|file| file.hashed).sum();
        let to_hash: u64 = tasks.iter().flat_map(|task| &task.files).map(FileChecksum::tokens_left).sum();
        let checks_first = to_check <= limits.check || tasks.iter().any(|task| checksums.0[task.index].differs);
        let shared = Arc::new(Shared { checksums: checksums.into(), ..Shared::default() });
        if checks_first {
            tasks.iter_mut().try_for_each(|task| task.check(&shared))?;
        }
        let hasher = Self(shared.clone());
        if checks_first && to_hash <= limits.hash {
            return shared.complete(tasks).map(|()| hasher);
        }
        let work = move || {
            // SAFETY: it takes an integer. On Linux it lowers the priority of this thread alone, so training comes first.
            unsafe { libc::nice(19) };
            if let Err(error) = shared.complete(tasks) {
                shared.error.get_or_init(|| error);
            }
        };
        let spawned = thread::Builder::new().name("checksums".into()).spawn(work);
        spawned.map_err(|cause| Error::Failed(format!("cannot start a thread to hash the data: {cause}")))?;
        Ok(hasher)
    }

    /// The checksums so far, for a checkpoint.
    pub fn checksums(&self) -> FileChecksums {
        self.0.lock().clone()
    }

    /// Fails once the background thread has found a file that differs from the checkpoint's, or cannot be read.
    pub fn check(&self) -> Result<()> {
        self.0.error.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for FileHasher {
    fn drop(&mut self) {
        self.0.job_has_ended.store(true, Relaxed);
    }
}

impl Shared {
    fn complete(&self, mut tasks: Vec<Task>) -> Result<()> {
        tasks.iter_mut().try_for_each(|task| task.check(self))?;
        tasks.iter_mut().try_for_each(|task| task.hash(self))
    }

    fn lock(&self) -> MutexGuard<'_, FileChecksums> {
        self.checksums.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop_if_job_has_ended(&self) -> Result<()> {
        if self.job_has_ended.load(Relaxed) { Err(Error::Failed("the job has ended".into())) } else { Ok(()) }
    }
}

impl Task {
    /// Finds the source's entry in `checksums`, or adds one. The `earlier` tasks have taken theirs.
    fn new(source: &TrainingSource, packed: bool, checksums: &mut FileChecksums, earlier: &[Self]) -> Result<Self> {
        let corpus = source.stream.corpus.clone();
        let id = source.identity.id;
        let mut files = FileChecksum::unhashed(&corpus)?;
        let is_free = |index: &usize| checksums.0[*index].id == id && earlier.iter().all(|task| task.index != *index);
        // Versions of a source may share an id. The one whose stamps match is this one.
        let has_same_stamps = |index: &usize| {
            checksums.0[*index].files.iter().map(|file| file.stamp).eq(files.iter().map(|file| file.stamp))
        };
        let found = (0..checksums.0.len()).filter(is_free).min_by_key(|index| !has_same_stamps(index));
        let index = found.unwrap_or_else(|| {
            checksums.0.push(SourceChecksums { id, packed, files: files.clone(), differs: false });
            checksums.0.len() - 1
        });
        let mut to_check = Vec::new();
        for old in checksums.0[index].files.iter().filter(|old| old.is_within(&corpus)) {
            let at = files.partition_point(|file| file.tokens.start < old.tokens.start);
            let same_file = files.get_mut(at).filter(|file| file.tokens == old.tokens);
            if same_file.as_ref().is_none_or(|file| file.stamp != old.stamp) {
                to_check.push(old.clone());
            }
            if let Some(file) = same_file {
                *file = FileChecksum { stamp: file.stamp, ..old.clone() };
            }
        }
        Ok(Self { corpus, index, packed, to_check, files })
    }

    /// Hashes again what may have changed. Only if all of it is the same do the new stamps replace the old ones.
    fn check(&mut self, shared: &Shared) -> Result<()> {
        for old in std::mem::take(&mut self.to_check) {
            let mut new = FileChecksum { hashed: 0, checksum: Checksum(0), ..old.clone() };
            while new.hashed < old.hashed {
                shared.stop_if_job_has_ended()?;
                new.hash_block(&self.corpus, self.packed)?;
            }
            if new != old {
                shared.lock().0[self.index].differs = true;
                return Err(refused!(
                    "data.train: the contents of {} differ from those that the checkpoint was reading; restore them, \
                     or start again with --fresh. To go on with the new contents, branch from the checkpoint with \
                     model.init = \"continue\"",
                    self.corpus.path_at(old.tokens.start).unwrap_or(Path::new("a token file")).display()
                ));
            }
        }
        let source = &mut shared.lock().0[self.index];
        source.files = self.files.clone();
        source.differs = false;
        Ok(())
    }

    fn hash(&mut self, shared: &Shared) -> Result<()> {
        for (number, file) in self.files.iter_mut().enumerate() {
            while file.tokens_left() > 0 {
                shared.stop_if_job_has_ended()?;
                file.hash_block(&self.corpus, self.packed)?;
                shared.lock().0[self.index].files[number] = file.clone();
            }
        }
        Ok(())
    }
}

impl FileChecksum {
    /// An entry for each file of `corpus` that has tokens, with its present stamp.
    fn unhashed(corpus: &Corpus) -> Result<Vec<Self>> {
        let entry = |tokens: Range<u64>| {
            let bin = corpus.path_at(tokens.start).filter(|_| !tokens.is_empty())?;
            Some(stamp(bin).map(|stamp| Self { tokens, stamp, hashed: 0, checksum: Checksum(0) }))
        };
        corpus.part_ranges().into_par_iter().filter_map(entry).collect()
    }

    fn is_within(&self, corpus: &Corpus) -> bool {
        self.tokens.start.saturating_add(self.hashed) <= self.tokens.end && self.tokens.end <= corpus.len()
    }

    fn tokens_left(&self) -> u64 {
        self.tokens.end - self.tokens.start - self.hashed
    }

    /// Extends the checksum over the next block of tokens.
    fn hash_block(&mut self, corpus: &Corpus, packed: bool) -> Result<()> {
        let start = self.tokens.start + self.hashed;
        let len = self.tokens_left().min(BLOCK_TOKENS);
        let block = || std::iter::once(start..start + len);
        let documents = if packed { hash_document_starts(corpus, block())? } else { Checksum(0) };
        let chained = [self.checksum, hash_ids(corpus, block())?, documents].map(|Checksum(hash)| hash.to_le_bytes());
        self.checksum = Checksum(xxh3_64(chained.as_flattened()));
        self.hashed += len;
        Ok(())
    }
}

/// The stamp of the token files that `bin` belongs to. It has the time of the last status change too, which no tool
/// can set back after an edit.
fn stamp(bin: &Path) -> Result<Checksum> {
    let mut bytes = Vec::new();
    let targets = Some(bin.with_extension("targets")).filter(|path| path.exists());
    for path in [bin, &bin.with_extension("idx")].into_iter().chain(targets.as_deref()) {
        let file = fs::metadata(path).map_err(|cause| Error::reading(path, cause))?;
        let fields = [file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        bytes.extend(fields.into_iter().flat_map(i64::to_le_bytes));
    }
    Ok(Checksum(xxh3_64(&bytes)))
}

#[cfg(test)]
mod tests;
