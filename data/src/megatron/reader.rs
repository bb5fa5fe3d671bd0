//! A mapped pair of token files. It holds no file descriptor, so a corpus may have more parts than `ulimit -n`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{Advice, Mmap};

use super::Prefix;
use super::index::Index;
use crate::error::refused;
use crate::{Error, Result};

pub(crate) struct TokenFile {
    /// The `.bin`, for messages.
    pub path: PathBuf,
    bin: Mmap,
    index: Index<Mmap>,
}

impl TokenFile {
    /// Checks the whole index if it has up to `whole_up_to` sequences, and else a sample.
    pub fn open(prefix: &Prefix, whole_up_to: usize) -> Result<Self> {
        let open = |path: &Path| {
            File::open(path).map_err(|cause| {
                refused!("cannot read {}: {cause}; a prefix needs both its .bin and its .idx", path.display())
            })
        };
        Self::map(&open(&prefix.bin())?, &open(&prefix.idx())?, prefix.bin(), whole_up_to)
    }

    pub fn map(bin: &File, idx: &File, path: PathBuf, whole_up_to: usize) -> Result<Self> {
        let (bin, idx) = (map(bin, &path)?, map(idx, &path.with_extension("idx"))?);
        // Reads are scattered, so the kernel's reading around each fault would be wasted. Advice that fails is harmless.
        let _ = (bin.advise(Advice::Random), idx.advise(Advice::Random));
        if idx.len() / 20 <= whole_up_to {
            let _ = idx.advise(Advice::WillNeed);
        }
        let index = Index::parse(idx, bin.len() as u64, whole_up_to).map_err(|fault| damaged(&path, &fault))?;
        Ok(Self { path, bin, index })
    }

    pub fn len(&self) -> u64 {
        self.index.tokens()
    }

    /// Appends the ids at `tokens`, which lies within the file.
    pub fn read(&self, tokens: Range<u64>, ids: &mut Vec<i64>) {
        let width = self.index.token_type.bytes();
        let bytes = tokens.start as usize * width..tokens.end as usize * width;
        // One request for all the pages, in place of a fault for each.
        let _ = self.bin.advise_range(Advice::WillNeed, bytes.start, bytes.len());
        self.index.token_type.decode(&self.bin[bytes], ids);
    }

    /// Where documents start among `tokens`, in order.
    pub fn document_starts(&self, tokens: Range<u64>) -> Result<Vec<u64>> {
        self.index.document_starts(tokens).map_err(|fault| damaged(&self.path, &fault))
    }

    /// The edge of a document that lies nearest to `token`.
    pub fn nearest_boundary(&self, token: u64) -> Result<u64> {
        self.index.nearest_boundary(token).map_err(|fault| damaged(&self.path, &fault))
    }
}

fn map(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: the map is read-only, and any bytes are valid in it. Nothing can stop another process from changing the
    // file; as with every reader of mapped corpora, users are told to leave the files alone during a run.
    unsafe { Mmap::map(file) }.map_err(|cause| match cause.kind() {
        io::ErrorKind::OutOfMemory => refused!(
            "cannot map {}: {cause}; raise `ulimit -v`, or vm.max_map_count (each part takes two maps)",
            path.display()
        ),
        _ => Error::reading(path, cause),
    })
}

fn damaged(bin: &Path, fault: &str) -> Error {
    let idx = bin.with_extension("idx");
    refused!("{} and {}: {fault}; copy or prepare these files again", bin.display(), idx.display())
}
