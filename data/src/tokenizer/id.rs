//! A tokenizer's identity, by which `PREFIX.json` and checkpoints know it.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::bytes;
use super::pretrained::Pretrained;

pub(super) const BYTES_HASH: &str = "bytes";
/// A text that shows how a tokenizer normalizes and splits.
pub(super) const PROBE: &str = "The QUICK fox's  tale,\tand I'LL add 1234567 + 3.14!\n\n    if (x_1) {\r\n\
    Caf\u{e9} cafe\u{301} \u{fb01}n \u{41c}\u{438}\u{440} \u{4e16}\u{754c}\u{3002} \u{1f642} ";

/// What token files and checkpoints record of the tokenizer that made their ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenizerId {
    /// The path or hub id that the user gave.
    pub(super) name: String,
    pub(super) hash: String,
    /// The hash before the tokenizer's settings were applied. Release 0.1.0 applied none, so its records lack this
    /// field, and their `hash` is to be compared with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) definition_hash: Option<String>,
    pub(super) vocab_size: usize,
    pub(super) bos: Option<Mark>,
    pub(super) eos: Option<Mark>,
    /// Set in the checkpoints of a run that trains on conversations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) chat: Option<ChatUse>,
}

/// What a run's chat template has put into its conversations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ChatUse {
    /// The day of the run's first start, as in `2026-01-31`, if the template writes the date.
    pub date: Option<String>,
    /// The tokens that end a reply.
    pub reply_ends: Vec<u32>,
}

/// A BOS or EOS token, which starts or ends each document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub token: String,
    pub id: u32,
}

impl TokenizerId {
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_bytes(&self) -> bool {
        self.hash == BYTES_HASH
    }

    /// Whether the tokenizer was read as release 0.1.0 did, from its definition alone.
    pub(super) fn ignores_settings(&self) -> bool {
        self.definition_hash.is_none()
    }

    /// Whether both tokenizers give the same ids for a text, as far as the older of the two records tells.
    pub(crate) fn same_ids_as(&self, other: &Self) -> bool {
        self.hash == other.hash
            || match (&self.definition_hash, &other.definition_hash) {
                (Some(definition_hash), None) => *definition_hash == other.hash,
                (None, Some(definition_hash)) => *definition_hash == self.hash,
                _ => false,
            }
    }

    /// Whether both tokenizers give the same ids, and also put the same tokens around a document.
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        self.same_ids_as(other) && self.mark_ids() == other.mark_ids()
    }

    pub(crate) fn mark_tokens(&self) -> [Option<&str>; 2] {
        [&self.bos, &self.eos].map(|mark| mark.as_ref().map(|mark| mark.token.as_str()))
    }

    /// The ids of the BOS and the EOS token.
    pub(crate) fn mark_ids(&self) -> [Option<u32>; 2] {
        [&self.bos, &self.eos].map(|mark| mark.as_ref().map(|mark| mark.id))
    }
}

impl std::fmt::Display for TokenizerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, hash, vocab_size, bos, eos, .. } = self;
        write!(f, "the tokenizer {name} ({vocab_size} ids, hash {hash}, bos {}, eos {})", setting(bos), setting(eos))
    }
}

/// A start or end token as `run.toml` spells it.
pub(super) fn setting(mark: &Option<Mark>) -> String {
    mark.as_ref().map_or("false".into(), |mark| format!("{:?}", mark.token))
}

/// Hashes what a tokenizer does rather than its files, which every library saves in its own way: the vocabulary, the
/// merges, and the ids of [`PROBE`]. Stored files rely on this function staying as it is.
pub(super) fn fingerprint(pretrained: &Pretrained) -> String {
    let mut vocabulary: Vec<_> = pretrained.inner.get_vocab(true).into_iter().map(|(token, id)| (id, token)).collect();
    vocabulary.sort_unstable();
    let mut hasher = Xxh3::new();
    for (id, token) in vocabulary {
        hasher.update(&[&id.to_le_bytes(), token.as_bytes(), b"\xff"].concat());
    }
    for merge in pretrained.merges() {
        hasher.update(&[merge.as_bytes(), b"\xff"].concat());
    }
    // A tokenizer with no token for the unknown cannot encode every script.
    pretrained.encode(PROBE).unwrap_or_default().iter().for_each(|id| hasher.update(&id.to_le_bytes()));
    let hash = format!("{:016x}", hasher.digest());
    if hash == bytes::FINGERPRINT { BYTES_HASH.into() } else { hash }
}
