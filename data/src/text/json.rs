//! JSON Lines, and files that hold one JSON array.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufRead, BufReader, Read};

use serde::Deserializer as _;
use serde::de::{Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::chunk::{Chunk, Place, Sink};
use super::decoded::{Decoded, MAX_ROW_BYTES, as_text, unreadable};
use crate::error::refused;
use crate::{Error, Result};

/// Each line that is not blank is an object, whose `field` is a document.
pub(super) fn read_lines(mut input: Decoded, field: &str, sink: Sink) -> Result<()> {
    let path = input.path;
    let mut bytes = Vec::new();
    for line in 1.. {
        bytes.clear();
        let read = (&mut input.reader).take(MAX_ROW_BYTES).read_until(b'\n', &mut bytes);
        let fault = |message: String| Place::Line(line).fault(path, message);
        match read.map_err(|cause| unreadable(path, line, cause))? as u64 {
            0 => break,
            MAX_ROW_BYTES => {
                return Err(fault(format!("it has {} MiB or more; write one object a line", MAX_ROW_BYTES >> 20)));
            }
            _ => {}
        }
        // Files joined by `cat` keep their byte order marks.
        let json = as_text(&bytes, path, line)?.trim_start_matches('\u{feff}').trim_end();
        if !json.is_empty() {
            sink(input.chunk(&field_of(json, field).map_err(fault)?, true, line))?;
        }
    }
    Ok(())
}

/// Whether `line` is a JSON object whose `field` is text.
pub(super) fn is_row(line: &[u8], field: &str) -> bool {
    std::str::from_utf8(line).is_ok_and(|json| field_of(json, field).is_ok())
}

/// The file is one array, read an element at a time. Each is a document, or an object whose `field` is one.
pub(super) fn read_array(input: Decoded, field: &str, sink: Sink) -> Result<()> {
    let Decoded { reader, path, stored_bytes_read } = input;
    let mut row = 0;
    let take = |json: &str| {
        row += 1;
        let place = Place::Row(row);
        let text = match json.as_bytes()[0] {
            b'{' => field_of(json, field),
            b'"' => serde_json::from_str(json).map_err(|cause| format!("{cause}; mend or remove the row")),
            _ => Err("the elements of a JSON array must be objects or strings".into()),
        };
        let text = &text.map_err(|message| place.fault(path, message))?;
        sink(Chunk { text, ends_document: true, place, stored_bytes_read: stored_bytes_read.get() })
    };
    let mut elements = Elements { take, failure: None };
    // The parser asks for one byte at a time, which a `BufReader` gives without a dynamic call.
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(reader));
    let parsed = parser.deserialize_seq(&mut elements).and_then(|()| parser.end());
    parsed.map_err(|cause| {
        elements.failure.unwrap_or_else(|| {
            refused!("{}: not one whole JSON array ({cause}); mend it, or save it as JSON Lines", path.display())
        })
    })
}

/// Passes the JSON text of each element of an array to `take`, and keeps that callback's error.
struct Elements<F> {
    take: F,
    failure: Option<Error>,
}

impl<'de, F: FnMut(&str) -> Result<()>> Visitor<'de> for &mut Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> std::result::Result<(), A::Error> {
        while let Some(element) = array.next_element::<Box<RawValue>>()? {
            (self.take)(element.get()).map_err(|error| A::Error::custom(self.failure.insert(error)))?;
        }
        Ok(())
    }
}

/// The text in `field` of the object `json`, or what is wrong with the object.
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
                format!("the field {field:?} has a \\u escape that is not a whole character; mend or remove the row")
            };
            return serde_json::from_str(value).map_err(fault);
        }
        b'n' => "null",
        b'[' => "a list",
        b'{' => "an object",
        b't' | b'f' => "a boolean",
        _ => "a number",
    };
    Err(format!("the field {field:?} is {kind}, not text; remove the row, or set data.field (--field)"))
}
