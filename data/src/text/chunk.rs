//! What the readers of all formats produce.

use std::path::Path;

use crate::{Error, Result};

/// A document, or the next part of a long one.
pub(super) struct Chunk<'a> {
    pub text: &'a str,
    pub ends_document: bool,
    pub place: Place,
    /// How many bytes of the file, before decompression, have been read.
    pub stored_bytes_read: u64,
}

/// A callback that takes the chunks of a file, in order.
pub(super) type Sink<'a> = &'a mut dyn FnMut(Chunk) -> Result<()>;

/// Where in a file some text starts, counted from 1.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Line(u64),
    Row(u64),
}

impl Place {
    /// A refusal that names the file and this place in it.
    pub fn fault(self, path: &Path, message: impl std::fmt::Display) -> Error {
        let (Self::Line(number) | Self::Row(number)) = self;
        let unit = if matches!(self, Self::Line(_)) { "line" } else { "row" };
        Error::Refused(format!("{}, {unit} {number}: {message}", path.display()))
    }
}
