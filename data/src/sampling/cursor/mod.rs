//! The data position that checkpoints hold.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::mix::Share;
use crate::error::refused;
use crate::identity::{CorpusId, PartChecksums};
use crate::tokenizer::TokenizerId;
use crate::{Error, Result};

pub(super) const VERSION: u32 = 1;

/// Where a run stands in its data. It is the same on every rank, and holds no path of a source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub(super) version: u32,
    pub(super) seed: u64,
    pub(super) seq_len: usize,
    pub(super) tokenizer: Option<TokenizerId>,
    /// The number of batches already read, skipped ones included.
    pub(super) batches: u64,
    /// The position in each source of `data.train`. `mix` has an entry for each too.
    pub(super) sources: Vec<Position>,
    pub(super) mix: Vec<Share>,
    /// Sources of earlier mixes, which continue if they come back.
    pub(super) dropped: Vec<Position>,
}

/// How far a run has read one source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub id: CorpusId,
    /// The checksums of the source's files. Mock data and the checkpoints of release 0.1.0 have none.
    #[serde(default)]
    pub parts: PartChecksums,
    /// The number of tokens read from the source, over all epochs.
    pub tokens_read: u64,
    /// How many of the source's tokens `data.split` leaves for training.
    #[serde(default)]
    pub train_tokens: Option<u64>,
}

/// A function from the index of a source and a checkpoint's checksums to a file that does not match them, if any.
pub(super) type ChangedFile<'a> = &'a dyn Fn(usize, &PartChecksums) -> Result<Option<PathBuf>>;

impl Cursor {
    /// Whether the cursor records the tokenizer that the ids came from.
    pub fn knows_tokenizer(&self) -> bool {
        self.tokenizer().is_some()
    }

    /// The number of batches already read, skipped ones included.
    pub fn batches(&self) -> u64 {
        self.batches
    }

    /// The identity of the tokenizer that made the run's ids, if it is known.
    pub fn tokenizer(&self) -> Option<&TokenizerId> {
        self.tokenizer.as_ref()
    }

    /// Whether the run trains on conversations.
    pub fn has_conversations(&self) -> bool {
        self.tokenizer().is_some_and(|tokenizer| tokenizer.chat.is_some())
    }

    /// The tokens that end a reply in the conversations that the run trains on.
    pub fn reply_ends(&self) -> &[u32] {
        self.tokenizer().and_then(|tokenizer| tokenizer.chat.as_ref()).map_or(&[], |chat| &chat.reply_ends)
    }

    /// Moves this cursor, which is at the start of a new run, to where `saved` stands.
    pub(super) fn continue_from(mut self, saved: &Self, changed_file: ChangedFile) -> Result<Self> {
        self.check_same_run(saved)?;
        // A source with no share had already been dropped.
        let shares = saved.mix.iter().copied().map(Some).chain(std::iter::repeat(None));
        let mut unclaimed: Vec<_> = saved.sources.iter().chain(&saved.dropped).zip(shares).collect();
        let mut unknown_source = None;
        let mut same_mix = self.sources.len() == saved.sources.len();
        let mut new_split = false;
        for index in 0..self.sources.len() {
            let Some(found) = self.find_saved(index, unclaimed.iter().map(|&(old, _)| old), changed_file)? else {
                unknown_source = Some(index);
                same_mix = false;
                continue;
            };
            let (old, old_share) = unclaimed.remove(found);
            let source = &mut self.sources[index];
            source.tokens_read = old.tokens_read;
            new_split |= old.train_tokens.is_some() && old.train_tokens != source.train_tokens;
            match old_share {
                Some(old_share) if old_share.weight == self.mix[index].weight => self.mix[index] = old_share,
                _ => same_mix = false,
            }
        }
        let gone = unclaimed.iter().rfind(|(_, share)| share.is_some_and(|share| share.weight > 0));
        if let (Some(index), Some((gone, _))) = (unknown_source, gone) {
            return Err(self.changed_contents(index, gone, changed_file));
        }
        if !same_mix {
            tracing::info!("data.train is a new mix: each source continues where it stood");
            self.mix.iter_mut().for_each(|share| share.drawn = 0);
        }
        if new_split {
            tracing::warn!(
                "data.split changed: shuffled data is reshuffled, and validation may now hold tokens that were trained on"
            );
        }
        if self.seq_len != saved.seq_len {
            tracing::warn!(
                "data.seq_len changed from {} to {}: shuffled data is reshuffled, so this epoch may repeat some tokens",
                saved.seq_len,
                self.seq_len
            );
        }
        self.dropped = unclaimed.into_iter().map(|(position, _)| position.clone()).collect();
        self.tokenizer = self.tokenizer.or_else(|| saved.tokenizer.clone());
        Ok(Self { batches: saved.batches, ..self })
    }

    /// Like `continue_from`, for a run that branches from `saved` and may have a seed and sources of its own.
    pub(super) fn branch_from(self, saved: &Self, changed_file: ChangedFile) -> Result<Self> {
        if self.seed != saved.seed {
            tracing::warn!(
                "train.seed changed from {} to {}: shuffled data is reshuffled, so some may repeat",
                saved.seed,
                self.seed
            );
        }
        let mut saved = Self { seed: self.seed, ..saved.clone() };
        for index in 0..self.sources.len() {
            if self.find_saved(index, saved.sources.iter().chain(&saved.dropped), changed_file)?.is_none() {
                let number = index + 1;
                tracing::warn!("data.train: the checkpoint never read source {number}, which starts at its beginning");
                saved.mix.iter_mut().for_each(|share| share.weight = 0);
            }
        }
        self.continue_from(&saved, changed_file)
    }

    /// Which of a checkpoint's positions belongs to the contents of this run's source `index`.
    fn find_saved<'a>(
        &self,
        index: usize,
        saved: impl Iterator<Item = &'a Position>,
        changed_file: ChangedFile,
    ) -> Result<Option<usize>> {
        for (at, old) in saved.enumerate() {
            if old.id == self.sources[index].id && changed_file(index, &old.parts)?.is_none() {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }

    /// The error for source `index`, which has replaced the checkpoint's source `gone`.
    fn changed_contents(&self, index: usize, gone: &Position, changed_file: ChangedFile) -> Error {
        let file = changed_file(index, &gone.parts).ok().flatten();
        refused!(
            "data.train: the contents of source {} ({} tokens) differ from those that the checkpoint was reading ({} \
             tokens){}; restore them, or start again with --fresh. To move on to other data, keep the old source in \
             the mix with weight = 0, or branch from the checkpoint with model.init = \"continue\"",
            index + 1,
            self.sources[index].id.tokens,
            gone.id.tokens,
            file.map(|file| format!(", first in {}", file.display())).unwrap_or_default()
        )
    }

    fn check_same_run(&self, saved: &Self) -> Result<()> {
        if saved.version != VERSION {
            let version = saved.version;
            return Err(refused!(
                "the data position has version {version}, and this release reads {VERSION}; use a newer one"
            ));
        }
        if saved.seed != self.seed {
            return Err(refused!(
                "train.seed = {}: the checkpoint has {}; set it back, or start again with --fresh",
                self.seed,
                saved.seed
            ));
        }
        self.check_tokenizer(saved, TokenizerId::same_as)
    }

    pub(crate) fn check_tokenizer(&self, saved: &Self, same: fn(&TokenizerId, &TokenizerId) -> bool) -> Result<()> {
        match (&self.tokenizer, &saved.tokenizer) {
            (Some(new), Some(old)) if !same(new, old) => Err(refused!(
                "data.tokenizer, data.bos and data.eos give {new}, but the checkpoint was trained with {old}; \
                 set them back, or start again with --fresh"
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
