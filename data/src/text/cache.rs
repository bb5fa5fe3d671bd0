//! Text that `fetch` has tokenized, kept beside the hub's cache under a hash of all that decides its tokens.

use std::fs::File;
use std::io::{self, BufReader};
use std::ops::ControlFlow;
use std::path::PathBuf;

use xxhash_rust::xxh3::Xxh3Default;

use super::Job;
use crate::format::classify;
use crate::megatron::{DescriptorBudget, Prefix, TokenFile};
use crate::{Error, Result, hub};

/// Part of the cache key. Raise it whenever a file comes to be read as other documents, so that older tokens are not
/// reused.
const READER_VERSION: u32 = 4;

impl Job<'_> {
    /// The tokens in the cache, or else new ones, which join the cache if `keep` is set.
    pub fn tokens(&self, keep: bool, descriptors: &DescriptorBudget) -> Result<TokenFile> {
        let folder = hub::assets().join("primus-rt/tokens");
        // A pipe can be read only once.
        if !(keep || folder.is_dir()) || !self.files.iter().all(|path| path.is_file()) {
            return self.run_to_temporary_files();
        }
        let prefix = Prefix::new(&folder.join(self.key()?));
        match TokenFile::open(&prefix, 0, descriptors) {
            // Only the text has the line for the refusal.
            Ok(tokens) if self.has_overlong(&tokens)? => self.run_to_temporary_files(),
            Ok(tokens) => Ok(tokens),
            Err(_) if keep => self.store(&prefix).and_then(|()| TokenFile::open(&prefix, 0, descriptors)),
            Err(_) => self.run_to_temporary_files(),
        }
    }

    fn has_overlong(&self, tokens: &TokenFile) -> Result<bool> {
        let Some(most) = self.max_conversation_len.filter(|_| tokens.has_conversations()) else { return Ok(false) };
        Ok(tokens.conversation_lengths()?.iter().any(|&len| len as usize > most))
    }

    /// The name of the tokens in the cache. It covers every byte of the text, so that no edit goes unseen.
    fn key(&self) -> Result<String> {
        self.check_size(self.sizes()?.iter().sum())?;
        let describe = |path: &PathBuf| {
            let mut hasher = Xxh3Default::new();
            let file = File::open(path).map(|file| BufReader::with_capacity(1 << 20, file));
            file.and_then(|mut file| io::copy(&mut file, &mut hasher)).map_err(|cause| Error::reading(path, cause))?;
            Ok((hasher.digest128(), classify(path), READER_VERSION))
        };
        let files = self.files.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let tokenizer =
            (self.tokenizer.cache_key(), self.tokenizer.document_marks()?, self.tokenizer.shown_chat_date());
        let all = format!("{:?}", (env!("CARGO_PKG_VERSION"), tokenizer, self.training_vocab, self.field, files));
        Ok(format!("{:032x}", xxhash_rust::xxh3::xxh3_128(all.as_bytes())))
    }

    /// Tokenizes into the cache. The files are published by rename, the index last, so that processes can race.
    fn store(&self, prefix: &Prefix) -> Result<()> {
        let (.., drafts) = self.run_to_drafts(prefix, &mut |_| ControlFlow::Continue(()))?;
        for (draft, path) in drafts {
            draft.persist(&path).map_err(|failure| Error::writing(&path, failure.error))?;
        }
        tracing::info!("tokenized {} into {}", self.name(), prefix.bin().display());
        Ok(())
    }
}
