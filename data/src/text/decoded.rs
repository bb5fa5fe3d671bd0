//! A decompressed text file, as the readers of plain text, JSON and CSV get it.

use std::cell::Cell;
use std::io::BufRead;
use std::path::Path;

use super::chunk::{Chunk, Place};
use crate::{Error, Result};

/// The most memory that one row of JSON Lines or CSV may take.
pub(super) const MAX_ROW_BYTES: u64 = 1 << 28;

pub(super) struct Decoded<'a> {
    /// The text, without a byte order mark. It is not yet known to be UTF-8.
    pub reader: &'a mut dyn BufRead,
    pub path: &'a Path,
    pub stored_bytes_read: &'a Cell<u64>,
}

impl Decoded<'_> {
    pub fn chunk<'b>(&self, text: &'b str, ends_document: bool, line: u64) -> Chunk<'b> {
        Chunk { ends_document, ..Chunk::document(text, Place::Line(line), self.stored_bytes_read.get()) }
    }
}

/// `bytes` as text, or a refusal that names the line of the first byte that is zero or not UTF-8.
pub(super) fn as_text<'b>(bytes: &'b [u8], path: &Path, first_line: u64) -> Result<&'b str> {
    let (at, fault) = match (std::str::from_utf8(bytes), bytes.contains(&0)) {
        (Ok(text), false) => return Ok(text),
        (Err(error), false) => (error.valid_up_to(), "is not UTF-8"),
        (_, true) => (bytes.iter().position(|&byte| byte == 0).unwrap_or_default(), "does not occur in text"),
    };
    let message = format!(
        "the byte {:#04x} {fault}; save the file as UTF-8, unpack it if it is an archive, or end its name in .gz, .zst or \
         .parquet if it is one",
        bytes[at]
    );
    Err(Place::Line(first_line + count_lines(&bytes[..at])).fault(path, message))
}

pub(super) fn unreadable(path: &Path, line: u64, cause: impl std::fmt::Display) -> Error {
    Place::Line(line).fault(path, format!("cannot read on: {cause}; if the file is truncated, copy it again"))
}

pub(super) fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}
