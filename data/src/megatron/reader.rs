//! An opened pair of token files.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Prefix;
use super::index::{Checked, Header, Index};
use super::storage::{DescriptorBudget, Storage};
use crate::error::refused;
use crate::{Error, Result};

/// An open `.bin` and `.idx`. Once either has been truncated or overwritten, every read fails with an error that names
/// it.
pub(crate) struct TokenFile {
    bin: Storage,
    idx: Storage,
    /// The `.targets`, if the documents are conversations.
    targets: Option<Storage>,
    header: Header,
}

impl TokenFile {
    /// Opens the pair. It checks the whole index if that has up to `whole_up_to` sequences, and else a sample.
    pub fn open(prefix: &Prefix, whole_up_to: usize, budget: &DescriptorBudget) -> Result<Self> {
        let open = |path: PathBuf| {
            Storage::open(path.clone(), budget).map_err(|cause| {
                refused!("cannot read {}: {cause}; a prefix needs both its .bin and its .idx", path.display())
            })
        };
        let targets = Some(prefix.targets()).filter(|path| path.is_file()).map(open).transpose()?;
        Self::new(open(prefix.bin())?, open(prefix.idx())?, targets, whole_up_to)
    }

    /// Takes over the nameless temporary files that a [`Writer`](super::Writer) of this process has filled in `folder`.
    pub fn temporary([bin, idx, targets]: [File; 3], folder: &Path) -> Result<Self> {
        let targets = Some(Storage::private(targets, folder)?).filter(|targets| targets.len() > 0);
        Self::new(Storage::private(bin, folder)?, Storage::private(idx, folder)?, targets, 0)
    }

    fn new(bin: Storage, idx: Storage, targets: Option<Storage>, whole_up_to: usize) -> Result<Self> {
        let header = idx.read(|bytes| {
            let index = Index::parse(bytes, idx.len(), bin.len(), whole_up_to);
            index.map(|index| index.header).map_err(|fault| damaged(&bin, &idx, &fault))
        })?;
        if let Some(targets) = targets.as_ref().filter(|targets| targets.len() != header.tokens()) {
            let fault = format!("they have {} tokens, and the .targets has {} bytes", header.tokens(), targets.len());
            return Err(damaged(&bin, &idx, &fault));
        }
        Ok(Self { bin, idx, targets, header })
    }

    /// The path of the `.bin`.
    pub fn path(&self) -> &Path {
        &self.bin.path
    }

    /// The number of tokens.
    pub fn len(&self) -> u64 {
        self.header.tokens()
    }

    /// Appends the ids at `tokens`, which lies within the file.
    pub fn read(&self, tokens: Range<u64>, ids: &mut Vec<i64>) -> Result<()> {
        let width = self.header.token_type.bytes() as u64;
        let range = tokens.start * width..tokens.end * width;
        let bytes = self.bin.read(|bin| bin.read_at(range).map_err(|cause| Error::reading(self.path(), cause)))?;
        self.header.token_type.decode(&bytes, ids);
        Ok(())
    }

    pub fn has_conversations(&self) -> bool {
        self.targets.is_some()
    }

    /// Appends whether each of `tokens` is a target. Text appends nothing.
    pub fn read_targets(&self, tokens: Range<u64>, is_target: &mut Vec<bool>) -> Result<()> {
        let Some(targets) = &self.targets else { return Ok(()) };
        let bytes = targets.read(|file| file.read_at(tokens).map_err(|cause| Error::reading(&targets.path, cause)))?;
        if bytes.iter().any(|&byte| byte > 1) {
            return Err(damaged(&self.bin, &self.idx, "the .targets has other bytes than 0 and 1"));
        }
        is_target.extend(bytes.iter().map(|&byte| byte == 1));
        Ok(())
    }

    /// The number of tokens in each conversation.
    pub fn conversation_lengths(&self) -> Result<Vec<u32>> {
        self.with_index(|index| index.document_lengths())
    }

    /// Where documents start among `tokens`, in order.
    pub fn document_starts(&self, tokens: Range<u64>) -> Result<Vec<u64>> {
        self.with_index(|index| index.document_starts(tokens))
    }

    /// The document boundary that lies nearest to `token`.
    pub fn nearest_boundary(&self, token: u64) -> Result<u64> {
        self.with_index(|index| index.nearest_boundary(token))
    }

    fn with_index<T>(&self, query: impl FnOnce(&Index) -> Checked<T>) -> Result<T> {
        self.idx.read(|bytes| {
            query(&Index { bytes, header: self.header }).map_err(|fault| damaged(&self.bin, &self.idx, &fault))
        })
    }
}

fn damaged(bin: &Storage, idx: &Storage, fault: &str) -> Error {
    refused!("{} and {}: {fault}; copy or prepare these files again", bin.path.display(), idx.path.display())
}
