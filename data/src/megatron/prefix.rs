//! The names of a pair of token files.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// A pair of token files, by the name that they share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Prefix(PathBuf);

impl Prefix {
    /// `path` is the prefix itself, or its `.bin` or `.idx`.
    pub fn new(path: &Path) -> Self {
        Self(if is_token_file(path) { path.with_extension("") } else { path.into() })
    }

    pub fn bin(&self) -> PathBuf {
        self.0.with_added_extension("bin")
    }

    pub fn idx(&self) -> PathBuf {
        self.0.with_added_extension("idx")
    }

    pub fn targets(&self) -> PathBuf {
        self.0.with_added_extension("targets")
    }

    pub fn json(&self) -> PathBuf {
        self.0.with_added_extension("json")
    }
}

/// Whether the name ends in `.bin` or `.idx`.
pub(crate) fn is_token_file(path: &Path) -> bool {
    matches!(path.extension().and_then(OsStr::to_str), Some("bin" | "idx"))
}
