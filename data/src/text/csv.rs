//! CSV and TSV with a header row, quoted as RFC 4180 says.

use std::io::Read;
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};

use super::chunk::{Chunk, Place, Sink};
use super::decoded::{Decoded, as_text, unreadable};
use super::quotes::QuoteCheck;
use crate::chat::has_conversation;
use crate::error::refused;
use crate::{Error, Result};

/// How much of the file's start is searched for the header's delimiter.
const HEADER_BYTES: u64 = 1 << 16;
const NO_CONVERSATIONS: &str = "conversations are not read from CSV or TSV, so save them as JSON Lines or Parquet";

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
    let mut has_text = false;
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
            // The first text tells what the column holds. A later document may start in any way.
            if !has_text && looks_like_messages(text) {
                return Err(place.fault(path, format!("the column {field:?} holds messages; {NO_CONVERSATIONS}")));
            }
            has_text |= !text.is_empty();
            let chunk = Chunk::document(text, place, input.stored_bytes_read.get());
            sink(Chunk { hides_conversation: layout.has_conversation, ..chunk })?;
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
    /// Whether the header has the columns of a conversation, beside that one.
    has_conversation: bool,
}

impl Layout {
    /// Takes the first delimiter under which the header, at the `start` of the file, has the column `field`.
    fn find(start: &[u8], usual_delimiter: u8, field: &str, path: &Path) -> Result<Self> {
        let layout = |delimiter| {
            let names = header(start, delimiter);
            let column = names.iter().position(|name| name == field)?;
            let has_conversation = has_conversation(|name| name != field && names.iter().any(|other| other == name));
            Some(Self { delimiter, columns: names.len(), column, has_conversation })
        };
        let delimiters = [usual_delimiter, b',', b'\t', b';', b'|'];
        delimiters.into_iter().find_map(layout).ok_or_else(|| {
            let mut headers = delimiters.into_iter().map(|delimiter| header(start, delimiter));
            if headers.any(|names| has_conversation(|name| names.iter().any(|other| other == name))) {
                return refused!(
                    "{} has the columns of a conversation, and no {field:?}; {NO_CONVERSATIONS}. Only for a column of \
                     plain text, set data.field (--field)",
                    path.display()
                );
            }
            no_such_column(path, field, &header(start, usual_delimiter))
        })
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

/// Whether `text` starts as a list of messages does, in JSON or as pandas writes Python's values.
fn looks_like_messages(text: &str) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(16).collect();
    let start = start.replace('\'', "\"");
    ["role", "content", "from", "value"].iter().any(|key| start.starts_with(&format!("[{{\"{key}\":")))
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
