//! How users name a tokenizer, and the tokens around each document.

use std::path::{Path, PathBuf};

use super::{bytes, folder};
use crate::hub;

/// Which tokenizer to use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenizerSpec {
    /// The 256 bytes of UTF-8, and id 256 to end a text.
    Bytes,
    /// A `tokenizer.json`, or a folder that holds a tokenizer.
    Path(PathBuf),
    /// A repository of the Hugging Face hub.
    Hub(String),
    /// GPT-2's byte-level BPE, from its two files.
    VocabAndMerges {
        /// The JSON object of tokens and their ids.
        vocab: PathBuf,
        /// The list of merges.
        merges: PathBuf,
    },
}

impl TokenizerSpec {
    /// A tokenizer as users write it: `bytes`, a path that is relative to `base`, or else a hub id.
    pub fn new(text: &str, base: &Path) -> Self {
        let path = base.join(text);
        if text == "bytes" {
            Self::Bytes
        } else if !path.exists() && hub::is_id(text) {
            Self::Hub(text.into())
        } else {
            Self::Path(path)
        }
    }

    /// A run's default: the tokenizer in the model's folder, or else bytes if they fit the model's vocabulary.
    pub(crate) fn of_model(folder: Option<&Path>, vocab_size: Option<usize>) -> Option<Self> {
        let own = folder.filter(|folder| folder::has_tokenizer(folder)).map(|folder| Self::Path(folder.into()));
        own.or_else(|| vocab_size.is_none_or(|size| size == bytes::VOCAB_SIZE).then_some(Self::Bytes))
    }
}

impl std::fmt::Display for TokenizerSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bytes => f.write_str("bytes"),
            Self::Path(path) | Self::VocabAndMerges { vocab: path, .. } => path.display().fmt(f),
            Self::Hub(id) => f.write_str(id),
        }
    }
}

/// The choice of a BOS or an EOS token, which comes before or after each document.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Special {
    /// The tokenizer's own token.
    #[default]
    Default,
    /// No token: `false`.
    Off,
    /// This token of the vocabulary.
    Token(String),
}

/// Reads a command-line value: `false`, or a token.
impl From<&str> for Special {
    fn from(text: &str) -> Self {
        if text == "false" { Self::Off } else { Self::Token(text.into()) }
    }
}
