//! Opens an input file, and hands it to the reader of its format.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::chunk::Sink;
use super::decoded::{Decoded, MAX_ROW_BYTES, unreadable};
use super::{csv, json, parquet, plain};
use crate::error::refused;
use crate::files::decode;
use crate::format::{ARROW, Compression, Format, classify};
use crate::{Error, Result};

/// Passes the documents of a file to `sink`. `field` is the column that holds them, if the file is a table.
pub(super) fn read(path: &Path, field: &str, sink: Sink) -> Result<()> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    if is_lfs_pointer(&file) {
        return Err(refused!("{} is a Git LFS pointer, and not the data; run `git lfs pull`", path.display()));
    }
    let (named_format, compression) = classify(path);
    let format = binary_format(&file).unwrap_or(named_format);
    match format {
        Format::Parquet => return parquet::read(file, path, field, sink),
        Format::Unsupported(name) => return Err(unsupported(path, name)),
        _ => {}
    }
    let stored_bytes_read = Cell::new(0);
    let mut text = decode(decompress(Counted { file, count: &stored_bytes_read }, compression, path)?);
    let start = read_through_first_row(&mut text).map_err(|cause| unreadable(path, 1, cause))?;
    let reader = &mut start.as_slice().chain(text);
    let input = Decoded { reader, path, stored_bytes_read: &stored_bytes_read };
    match format {
        Format::Json if start.trim_ascii_start().starts_with(b"[") => json::read_array(input, field, sink),
        Format::Json => json::read_lines(input, field, sink),
        Format::Csv => csv::read(input, b',', field, sink),
        Format::Tsv => csv::read(input, b'\t', field, sink),
        Format::Unknown if json::is_row(&start, field) => {
            tracing::info!(
                "{} looks like JSON Lines, and is read as rows; name it .txt to read it whole",
                path.display()
            );
            json::read_lines(input, field, sink)
        }
        Format::Text if json::is_row(&start, field) => {
            tracing::warn!(
                "{} looks like JSON Lines, but .txt is read as one text; name it .jsonl if so",
                path.display()
            );
            plain::read(input, sink)
        }
        _ => plain::read(input, sink),
    }
}

/// Whether a file is what a clone made without Git LFS has in place of a large one.
fn is_lfs_pointer(file: &File) -> bool {
    const HEADER: &[u8] = b"version https://git-lfs.github.com/spec/v1";
    let mut start = [0; HEADER.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == HEADER
}

/// The table format that a file's first bytes announce. Hive, for one, writes Parquet without an extension.
fn binary_format(file: &File) -> Option<Format> {
    let mut start = [0; 8];
    file.read_exact_at(&mut start, 0).ok()?;
    match start {
        // The header of the first page follows the magic.
        [b'P', b'A', b'R', b'1', 0x15, ..] => Some(Format::Parquet),
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, 0] | [0xff, 0xff, 0xff, 0xff, ..] => Some(Format::Unsupported(ARROW)),
        [b'O', b'b', b'j', 1, ..] => Some(Format::Unsupported("Avro")),
        _ => None,
    }
}

fn unsupported(path: &Path, format: &str) -> Error {
    let hint = if format == ARROW { ", as `Dataset.to_parquet` of the datasets library does" } else { "" };
    refused!("{}: {format} files are not read; save the rows as Parquet, JSON Lines or CSV{hint}", path.display())
}

fn decompress<'a>(stored: Counted<'a>, compression: Compression, path: &Path) -> Result<Box<dyn Read + 'a>> {
    match compression {
        Compression::None => Ok(Box::new(stored)),
        Compression::Gzip => Ok(Box::new(flate2::read::MultiGzDecoder::new(stored))),
        Compression::Zstd => {
            let failed = |cause| Error::reading(path, cause);
            let mut decoder = zstd::Decoder::new(stored).map_err(failed)?;
            // Large corpora are often compressed with `--long=31`.
            decoder.window_log_max(31).map_err(failed)?;
            Ok(Box::new(decoder))
        }
        Compression::Unsupported(name) => Err(refused!(
            "{}: {name} compression is not read; unpack the file, or compress it with gzip or zstd",
            path.display()
        )),
    }
}

/// Reads up to the first byte that is not white space and, if that opens a JSON object, to the end of its line.
fn read_through_first_row(text: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut text = text.take(MAX_ROW_BYTES);
    let mut start = Vec::new();
    while start.last().is_none_or(u8::is_ascii_whitespace) && (&mut text).take(1).read_to_end(&mut start)? > 0 {}
    if start.ends_with(b"{") {
        text.read_until(b'\n', &mut start)?;
    }
    Ok(start)
}

/// A file that counts the bytes read from it, for the progress report.
struct Counted<'a> {
    file: File,
    count: &'a Cell<u64>,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&read| self.count.update(|count| count + read as u64))
    }
}
