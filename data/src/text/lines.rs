//! Plain text and JSON Lines.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::path::Path;

use serde_json::value::RawValue;

use super::input::{Chunk, Place, Sink};
use crate::{Error, Result};

/// Plain text is passed on in stretches of at most this, so its lines may have any length.
const TEXT_CHUNK_BYTES: u64 = 1 << 16;
const MAX_JSON_LINE_BYTES: u64 = 1 << 28;

pub(super) struct Lines<'a> {
    pub reader: &'a mut dyn BufRead,
    pub path: &'a Path,
    pub stored_bytes_read: &'a Cell<u64>,
}

impl Lines<'_> {
    /// The file is one document, with CRLF read as LF.
    pub fn read_text(mut self, sink: Sink) -> Result<()> {
        let (mut bytes, mut line) = (Vec::new(), 1);
        loop {
            let read = (&mut self.reader).take(TEXT_CHUNK_BYTES).read_to_end(&mut bytes);
            let at_end = read.map_err(|cause| self.unreadable(line, cause))? == 0;
            // The last character waits for the next stretch: it may be incomplete, or the CR of a CRLF.
            let last = bytes.iter().rposition(|&byte| byte & 0xc0 != 0x80).filter(|last| bytes.len() - last <= 4);
            let ready = last.filter(|&last| !at_end && bytes[last] != b'\n').unwrap_or(bytes.len());
            let text = self.as_text(&bytes[..ready], line)?.replace("\r\n", "\n");
            sink(self.chunk(&text, at_end, line))?;
            if at_end {
                return Ok(());
            }
            line += count_lines(&bytes[..ready]);
            bytes.drain(..ready);
        }
    }

    /// Each line that is not blank is an object, whose `field` is a document.
    pub fn read_json(mut self, field: &str, sink: Sink) -> Result<()> {
        let mut bytes = Vec::new();
        for line in 1.. {
            bytes.clear();
            let read = (&mut self.reader).take(MAX_JSON_LINE_BYTES).read_until(b'\n', &mut bytes);
            let fault = |message: String| Place::Line(line).fault(self.path, message);
            match read.map_err(|cause| self.unreadable(line, cause))? as u64 {
                0 => break,
                MAX_JSON_LINE_BYTES => {
                    return Err(fault(format!(
                        "it has {} MiB or more; write one object a line",
                        MAX_JSON_LINE_BYTES >> 20
                    )));
                }
                _ => {}
            }
            // Files joined by `cat` keep their byte order marks.
            let json = self.as_text(&bytes, line)?.trim_start_matches('\u{feff}').trim_end();
            if !json.is_empty() {
                sink(self.chunk(&field_of(json, field).map_err(fault)?, true, line))?;
            }
        }
        Ok(())
    }

    fn as_text<'b>(&self, bytes: &'b [u8], first_line: u64) -> Result<&'b str> {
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
        Err(Place::Line(first_line + count_lines(&bytes[..at])).fault(self.path, message))
    }

    fn chunk<'b>(&self, text: &'b str, ends_document: bool, line: u64) -> Chunk<'b> {
        Chunk { text, ends_document, place: Place::Line(line), stored_bytes_read: self.stored_bytes_read.get() }
    }

    fn unreadable(&self, line: u64, cause: std::io::Error) -> Error {
        Place::Line(line).fault(self.path, format!("cannot read on: {cause}; if the file is truncated, copy it again"))
    }
}

fn field_of(json: &str, field: &str) -> std::result::Result<String, String> {
    // Python writes these words as numbers. With digits in their place, each value still lies where it did.
    let mended = OnceCell::new();
    let mend = || mended.get_or_init(|| json.replace("NaN", "111").replace("Infinity", "11111111"));
    let parsed = serde_json::from_str(json).or_else(|_| serde_json::from_str(mend()));
    let object: BTreeMap<String, &RawValue> = parsed.map_err(|error| {
        // The parser sees one line, and would quote all of a string that stands in an object's place.
        let cause = if error.is_data() { "it is another kind of value".into() } else { error.to_string() };
        format!("not a JSON object ({}); JSON Lines has one whole object on each line", cause.replace("line 1 ", ""))
    })?;
    let Some(value) = object.get(field).map(|value| value.get()) else {
        let fields: Vec<&String> = object.keys().take(20).collect();
        return Err(format!("there is no field {field:?}; set data.field (--field) to one of {fields:?}"));
    };
    let value =
        &json[value.as_ptr().addr() - mended.get().map_or(json, String::as_str).as_ptr().addr()..][..value.len()];
    let kind = match value.as_bytes()[0] {
        b'"' => {
            let fault = |_| {
                format!("the field {field:?} has a \\u escape that is not a whole character; mend or remove the line")
            };
            return serde_json::from_str(value).map_err(fault);
        }
        b'n' => "null",
        b'[' => "a list",
        b'{' => "an object",
        b't' | b'f' => "a boolean",
        _ => "a number",
    };
    Err(format!("the field {field:?} is {kind}, not text; remove the line, or set data.field (--field)"))
}

fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}
