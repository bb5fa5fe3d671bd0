//! `PREFIX.json`: how a pair of token files was made.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::megatron::{Prefix, TokenFile};
use crate::tokenizer::TokenizerId;
use crate::{Error, Progress, Result};

const FORMAT: &str = "primus-rt tokens";
const TEXT_VERSION: u32 = 1;
/// The version that conversations have, so that no release which would train on all their tokens opens them.
const VERSION: u32 = 2;
const MAX_BYTES: u64 = 1 << 21;

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    format: String,
    version: u32,
    pub tokenizer: TokenizerId,
    documents: u64,
    tokens: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conversations: Option<Conversations>,
}

/// What is recorded of documents that are conversations.
#[derive(Serialize, Deserialize)]
pub(crate) struct Conversations {
    /// The number of tokens that are targets.
    pub targets: u64,
    pub longest: Longest,
    /// The template that rendered them. Prompts with completions need none.
    pub chat_template: Option<String>,
}

/// The longest conversation, for the refusal of a `data.seq_len` that is too short.
#[derive(Serialize, Deserialize)]
pub(crate) struct Longest {
    pub tokens: u64,
    /// Its file, and its line or row.
    pub place: String,
}

impl Record {
    pub fn new(tokenizer: &TokenizerId, totals: &Progress, conversations: Option<Conversations>) -> Self {
        let Progress { documents, tokens, .. } = *totals;
        let version = if conversations.is_some() { VERSION } else { TEXT_VERSION };
        Self { format: FORMAT.into(), version, tokenizer: tokenizer.clone(), documents, tokens, conversations }
    }

    /// Reads the record at `path`. `None` if there is no such file, or if it is another program's, such as the text
    /// that the tokens came from.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let text = match crate::files::read_start(path, MAX_BYTES) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            result => String::from_utf8_lossy(&result.map_err(|cause| Error::reading(path, cause))?).into_owned(),
        };
        let damaged = |cause| {
            let way_out = "copy or prepare the token files again, or move this one if it is not theirs";
            refused!("{} is truncated or damaged ({cause}); {way_out}", path.display())
        };
        if !text.contains(&format!("{FORMAT:?}")) {
            let first_value = IgnoredAny::deserialize(&mut serde_json::Deserializer::from_str(&text));
            return if text.len() as u64 >= MAX_BYTES { Ok(None) } else { first_value.map(|_| None).map_err(damaged) };
        }
        let json: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        if json["version"] != TEXT_VERSION && json["version"] != VERSION {
            let path = path.display();
            let version = &json["version"];
            return Err(refused!(
                "{path} has version {version}, and this release reads up to {VERSION}; use a newer one"
            ));
        }
        serde_json::from_value(json).map_err(damaged)
    }

    /// Refuses token files that do not have the number or the kind of tokens that their record states.
    pub fn check_files(prefix: &Prefix, file: &TokenFile) -> Result<()> {
        let path = prefix.json();
        let Some(Self { tokens: recorded, conversations, .. }) = Self::read(&path)? else { return Ok(()) };
        let tokens = file.len();
        let targets = prefix.targets();
        let fault = match (conversations.is_some(), file.has_conversations()) {
            _ if recorded != tokens => format!("{recorded} tokens, but its .bin holds {tokens}"),
            (true, false) => format!("conversations, but {} is missing", targets.display()),
            (false, true) => format!("text, but {} lies beside it", targets.display()),
            _ => return Ok(()),
        };
        Err(refused!("{} records {fault}; copy or prepare all the files of the prefix again", path.display()))
    }
}
