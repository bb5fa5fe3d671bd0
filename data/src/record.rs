//! `PREFIX.json`: how a pair of token files was made.

use std::io::ErrorKind;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::tokenizer::TokenizerId;
use crate::{Error, Progress, Result};

const FORMAT: &str = "primus-rt tokens";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    format: String,
    version: u32,
    pub tokenizer: TokenizerId,
    documents: u64,
    tokens: u64,
}

impl Record {
    pub fn new(tokenizer: &TokenizerId, totals: &Progress) -> Self {
        let Progress { documents, tokens, .. } = *totals;
        Self { format: FORMAT.into(), version: VERSION, tokenizer: tokenizer.clone(), documents, tokens }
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
        if json["version"] != VERSION {
            let path = path.display();
            let version = &json["version"];
            return Err(refused!("{path} has version {version}, and this release reads {VERSION}; use a newer one"));
        }
        serde_json::from_value(json).map_err(damaged)
    }

    /// Refuses a record at `path` whose count of tokens is not `tokens`, the length of the `.bin` beside it.
    pub fn check_length(path: &Path, tokens: u64) -> Result<()> {
        match Self::read(path)? {
            Some(Self { tokens: recorded, .. }) if recorded != tokens => Err(refused!(
                "{} records {recorded} tokens, but its .bin holds {tokens}; copy or prepare all three files again",
                path.display()
            )),
            _ => Ok(()),
        }
    }
}
