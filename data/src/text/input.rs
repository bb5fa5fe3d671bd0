//! Opens an input file by what its name says it is.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::{lines, parquet};
use crate::files::decode;
use crate::{Error, Result};

/// A document, or the next stretch of a long one.
pub(super) struct Chunk<'a> {
    pub text: &'a str,
    pub ends_document: bool,
    pub place: Place,
    /// How far into the file the reading has come.
    pub stored_bytes_read: u64,
}

/// Takes the chunks of a file, in order.
pub(super) type Sink<'a> = &'a mut dyn FnMut(Chunk) -> Result<()>;

/// Where in a file some text starts, counted from 1.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Line(u64),
    Row(u64),
}

impl Place {
    pub fn fault(self, path: &Path, message: impl std::fmt::Display) -> Error {
        let (Self::Line(number) | Self::Row(number)) = self;
        let unit = if matches!(self, Self::Line(_)) { "line" } else { "row" };
        Error::Refused(format!("{}, {unit} {number}: {message}", path.display()))
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Format {
    Text,
    JsonLines,
    Parquet,
}

#[derive(Debug)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

pub(super) fn classify(path: &Path) -> (Format, Compression) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let (name, compression) = match name.rsplit_once('.') {
        Some((stem, "gz")) => (stem, Compression::Gzip),
        Some((stem, "zst" | "zstd")) => (stem, Compression::Zstd),
        _ => (&*name, Compression::None),
    };
    // `split` and log rotation add a number, as in "train.jsonl.00".
    let numbered = name.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(['.', '-', '_']);
    match numbered.unwrap_or(name).rsplit_once('.') {
        Some((_, "jsonl" | "jsonlines" | "ndjson" | "json")) => (Format::JsonLines, compression),
        Some((_, "parquet" | "pq")) => (Format::Parquet, compression),
        _ => (Format::Text, compression),
    }
}

/// Whether a file holds a document in each row.
pub(crate) fn has_rows(path: &Path) -> bool {
    classify(path).0 != Format::Text
}

pub(super) fn read(path: &Path, field: &str, sink: Sink) -> Result<()> {
    let unreadable = |cause| Error::reading(path, cause);
    let (file, (format, compression)) = (File::open(path).map_err(unreadable)?, classify(path));
    if format == Format::Parquet {
        return parquet::read(file, path, field, sink);
    }
    let stored_bytes_read = Cell::new(0);
    let stored = Counted { file, count: &stored_bytes_read };
    let bytes: Box<dyn Read> = match compression {
        Compression::None => Box::new(stored),
        Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(stored)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::new(stored).map_err(unreadable)?;
            // Large corpora are often packed with `--long=31`.
            decoder.window_log_max(31).map_err(unreadable)?;
            Box::new(decoder)
        }
    };
    let lines = lines::Lines { reader: &mut decode(bytes), path, stored_bytes_read: &stored_bytes_read };
    if format == Format::JsonLines {
        return lines.read_json(field, sink);
    }
    let mut is_first = true;
    lines.read_text(&mut |chunk| {
        if std::mem::take(&mut is_first) && starts_with_row(chunk.text, field) {
            tracing::warn!("{} looks like JSON Lines, but is read as one text; name it .jsonl if so", path.display());
        }
        sink(chunk)
    })
}

fn starts_with_row(text: &str, field: &str) -> bool {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<serde_json::Value>();
    values.next().is_some_and(|row| row.is_ok_and(|row| row[field].is_string()))
}

struct Counted<'a> {
    file: File,
    count: &'a Cell<u64>,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&read| self.count.update(|count| count + read as u64))
    }
}
