//! The data position that checkpoints hold.

use serde::{Deserialize, Serialize};

use super::mix::Share;
use crate::Result;
use crate::corpus::CorpusId;
use crate::error::refused;
use crate::tokenizer::TokenizerId;

pub(super) const VERSION: u32 = 1;

/// Where a run stands in its data. It is the same on every rank, and holds no path of a source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub(super) version: u32,
    pub(super) seed: u64,
    pub(super) seq_len: usize,
    pub(super) tokenizer: Option<TokenizerId>,
    /// The batches behind, skipped ones included.
    pub(super) batches: u64,
    /// One for each source of the mix, as is `mix`.
    pub(super) sources: Vec<Position>,
    pub(super) mix: Vec<Share>,
    /// Sources of earlier mixes, which continue if they come back.
    pub(super) dropped: Vec<Position>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub id: CorpusId,
    /// Over all epochs.
    pub tokens_read: u64,
    /// How many of its tokens `data.split` leaves for training.
    #[serde(default)]
    pub train_tokens: Option<u64>,
}

impl Cursor {
    /// Whether it knows the tokenizer that the ids came from.
    pub fn knows_tokenizer(&self) -> bool {
        self.tokenizer().is_some()
    }

    /// The batches that lie behind it, skipped ones included.
    pub fn batches(&self) -> u64 {
        self.batches
    }

    pub(crate) fn tokenizer(&self) -> Option<&TokenizerId> {
        self.tokenizer.as_ref()
    }

    /// Moves this cursor, of a new run, to where `saved` stands.
    pub(crate) fn continue_from(mut self, saved: &Self) -> Result<Self> {
        self.check_same_run(saved)?;
        // A source with no share had already been dropped.
        let shares = saved.mix.iter().copied().map(Some).chain(std::iter::repeat(None));
        let mut unclaimed: Vec<_> = saved.sources.iter().chain(&saved.dropped).copied().zip(shares).collect();
        let (mut unknown, mut same_mix) = (None, self.sources.len() == saved.sources.len());
        let mut new_split = false;
        for (number, (source, share)) in self.sources.iter_mut().zip(&mut self.mix).enumerate() {
            let Some(found) = unclaimed.iter().position(|(old, _)| old.id == source.id) else {
                (unknown, same_mix) = (Some((number + 1, source.id.tokens)), false);
                continue;
            };
            let (old, old_share) = unclaimed.remove(found);
            source.tokens_read = old.tokens_read;
            new_split |= old.train_tokens.is_some() && old.train_tokens != source.train_tokens;
            match old_share {
                Some(old_share) if old_share.weight == share.weight => *share = old_share,
                _ => same_mix = false,
            }
        }
        let gone = unclaimed.iter().find(|(_, share)| share.is_some_and(|share| share.weight > 0));
        if let (Some((number, tokens)), Some((gone, _))) = (unknown, gone) {
            return Err(refused!(
                "data.train: the contents of source {number} ({tokens} tokens) differ from those that the checkpoint \
                 was reading ({} tokens); restore them, or start again with --fresh. To move on to other data, keep \
                 the old source in the mix with weight = 0",
                gone.id.tokens
            ));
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
        self.dropped = unclaimed.into_iter().map(|(position, _)| position).collect();
        self.tokenizer = self.tokenizer.or_else(|| saved.tokenizer.clone());
        Ok(Self { batches: saved.batches, ..self })
    }

    /// As `continue_from`, for another run, which may have a seed and sources of its own.
    pub(crate) fn branch_from(self, saved: &Self) -> Result<Self> {
        if self.seed != saved.seed {
            let (old, new) = (saved.seed, self.seed);
            tracing::warn!("train.seed changed from {old} to {new}: shuffled data is reshuffled, so some may repeat");
        }
        let mut saved = Self { seed: self.seed, ..saved.clone() };
        for (number, source) in (1..).zip(&self.sources) {
            if !saved.sources.iter().chain(&saved.dropped).any(|old| old.id == source.id) {
                tracing::warn!("data.train: the checkpoint never read source {number}, which starts at its beginning");
                saved.mix.iter_mut().for_each(|share| share.weight = 0);
            }
        }
        self.continue_from(&saved)
    }

    fn check_same_run(&self, saved: &Self) -> Result<()> {
        if saved.version != VERSION {
            let version = saved.version;
            return Err(refused!(
                "the data position has version {version}, and this release reads {VERSION}; use a newer one"
            ));
        }
        if saved.seed != self.seed {
            let (seed, old) = (self.seed, saved.seed);
            return Err(refused!(
                "train.seed = {seed}: the checkpoint has {old}; set it back, or start again with --fresh"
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
