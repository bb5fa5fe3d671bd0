//! CSV and TSV with a header row, quoted as RFC 4180 says.

use std::io::Read;
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};

use super::chunk::{Chunk, Place, Sink};
use super::decoded::{Decoded, as_text, unreadable};
use super::quotes::QuoteCheck;
use crate::error::refused;
use crate::{Error, Result};

/// How much of the file's start is searched for the header's delimiter.
const HEADER_BYTES: u64 = 1 << 16;

/// Each row's column `field` is a document. `usual_delimiter` is the one that the file's name implies.
pub(super) fn read(mut input: Decoded, usual_delimiter: u8, field: &str, sink: Sink) -> Result<()> {
    let path = input.path;
    let mut start = Vec::new();
    (&mut input.reader).take(HEADER_BYTES).read_to_end(&mut start).map_err(|cause| unreadable(path, 1, cause))?;
    // Spark writes an empty file for an empty partition.
    if start.trim_ascii().is_empty() {
        return Ok(());
    }
    let layout = Layout::find(&start, usual_delimiter, field, path)?;
    let mut parser = parser(QuoteCheck::new(start.as_slice().chain(input.reader), layout.delimiter), layout.delimiter);
    let mut record = ByteRecord::new();
    // Row 0 is the header.
    for row in 0.. {
        let place = Place::Row(row);
        let line = parser.position().line();
        match parser.read_byte_record(&mut record) {
            Ok(true) => {}
            Ok(false) => break,
            Err(cause) => return Err(parser.get_ref().fault(path).unwrap_or_else(|| unreadable(path, line, cause))),
        }
        // Spreadsheets save an empty row as bare delimiters.
        let is_empty = layout.columns > 1 && record.as_slice().trim_ascii().is_empty();
        if row > 0 && !is_empty {
            if record.len() != layout.columns {
                return Err(place.fault(path, layout.wrong_length(&record)));
            }
            let text = as_text(&record[layout.column], path, line)?;
            sink(Chunk::document(text, place, input.stored_bytes_read.get()))?;
        }
    }
    Ok(())
}

/// What the header says about the rows.
struct Layout {
    delimiter: u8,
    columns: usize,
    /// The index of the column that holds the documents.
    column: usize,
}

impl Layout {
    /// Takes the first delimiter under which the header, at the `start` of the file, has the column `field`.
    fn find(start: &[u8], usual_delimiter: u8, field: &str, path: &Path) -> Result<Self> {
        let layout = |delimiter| {
            let names = header(start, delimiter);
            let column = names.iter().position(|name| name == field)?;
            Some(Self { delimiter, columns: names.len(), column })
        };
        [usual_delimiter, b',', b'\t', b';', b'|']
            .into_iter()
            .find_map(layout)
            .ok_or_else(|| no_such_column(path, field, &header(start, usual_delimiter)))
    }

    fn wrong_length(&self, record: &ByteRecord) -> String {
        format!(
            "it has {} fields, and the CSV header has {}; put text that holds {:?} or a line break in double quotes",
            record.len(),
            self.columns,
            char::from(self.delimiter)
        )
    }
}

fn parser<R: Read>(bytes: R, delimiter: u8) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(bytes)
}

fn header(start: &[u8], delimiter: u8) -> Vec<String> {
    let record = parser(start, delimiter).into_byte_records().flatten().next().unwrap_or_default();
    record.iter().map(|name| String::from_utf8_lossy(name).trim().into()).collect()
}

fn no_such_column(path: &Path, field: &str, names: &[String]) -> Error {
    let names: Vec<String> = names.iter().take(20).map(|name| name.chars().take(40).collect()).collect();
    refused!(
        "{} has no column {field:?}; set data.field (--field) to one of {names:?}, or give the CSV or TSV file a first \
         row that names its columns",
        path.display()
    )
}
