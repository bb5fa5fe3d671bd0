//! `PREFIX.json`: how a pair of token files was made.

use std::io::ErrorKind;
use std::path::Path;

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

    /// `None` if there is no such file, or if it is another program's, such as the text that the tokens came from.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let text = match crate::text::read_start(path, MAX_BYTES) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            result => String::from_utf8_lossy(&result.map_err(|cause| Error::reading(path, cause))?).into_owned(),
        };
        if !text.contains(&format!("{FORMAT:?}")) {
            return Ok(None);
        }
        let damaged = |cause| refused!("{}: {cause}; copy or prepare the files again", path.display());
        let json: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        if json["version"] != VERSION {
            let (path, version) = (path.display(), &json["version"]);
            return Err(refused!("{path} has version {version}, and this release reads {VERSION}; use a newer one"));
        }
        serde_json::from_value(json).map_err(damaged)
    }
}
