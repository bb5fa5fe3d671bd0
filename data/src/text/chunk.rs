//! What the readers of all formats produce.

use std::path::Path;

use crate::{Error, Result};

/// A document, or the next part of a long one.
pub(super) struct Chunk<'a> {
    pub text: &'a str,
    pub ends_document: bool,
    /// Whether `text` is no text, but the columns of a conversation as one JSON object.
    pub is_conversation: bool,
    /// Whether the row of this text also has a conversation, which is not read.
    pub hides_conversation: bool,
    pub place: Place,
    /// How many bytes of the file, before decompression, have been read.
    pub stored_bytes_read: u64,
}

impl<'a> Chunk<'a> {
    /// A whole document of text.
    pub fn document(text: &'a str, place: Place, stored_bytes_read: u64) -> Self {
        Self { text, ends_document: true, is_conversation: false, hides_conversation: false, place, stored_bytes_read }
    }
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
    /// The file and this place in it, as messages name them.
    pub fn name(self, path: &Path) -> String {
        let (Self::Line(number) | Self::Row(number)) = self;
        let unit = if matches!(self, Self::Line(_)) { "line" } else { "row" };
        format!("{}, {unit} {number}", path.display())
    }

    /// A refusal that names the file and this place in it.
    pub fn fault(self, path: &Path, message: impl std::fmt::Display) -> Error {
        Error::Refused(format!("{}: {message}", self.name(path)))
    }
}
