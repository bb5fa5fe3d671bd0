//! JSON Lines, and files that hold one JSON array.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufRead, BufReader, Read};

use serde::Deserializer as _;
use serde::de::{Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::chunk::{Chunk, Place, Sink};
use super::decoded::{Decoded, MAX_ROW_BYTES, as_text, unreadable};
use crate::chat::{COLUMNS, NAMED, has_conversation};
use crate::error::refused;
use crate::{Error, Result};

/// What a row holds.
pub(super) enum Document {
    Text(String),
    /// The text of a row that also has a conversation.
    TextBesideConversation(String),
    /// The row's [`COLUMNS`], as one JSON object.
    Conversation(String),
}

impl Document {
    pub fn chunk(&self, place: Place, stored_bytes_read: u64) -> Chunk<'_> {
        let (Self::Text(text) | Self::TextBesideConversation(text) | Self::Conversation(text)) = self;
        let is_conversation = matches!(self, Self::Conversation(_));
        let hides_conversation = matches!(self, Self::TextBesideConversation(_));
        Chunk { is_conversation, hides_conversation, ..Chunk::document(text, place, stored_bytes_read) }
    }
}

/// Each line that is not blank is an object that holds a document.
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
            sink(document_of(json, field).map_err(fault)?.chunk(Place::Line(line), input.stored_bytes_read.get()))?;
        }
    }
    Ok(())
}

/// Whether `line` is a JSON object that holds a document.
pub(super) fn is_row(line: &[u8], field: &str) -> bool {
    std::str::from_utf8(line).is_ok_and(|json| document_of(json, field).is_ok())
}

/// The file is one array, read an element at a time. Each is a document, or an object that holds one.
pub(super) fn read_array(input: Decoded, field: &str, sink: Sink) -> Result<()> {
    let Decoded { reader, path, stored_bytes_read } = input;
    let mut row = 0;
    let take = |json: &str| {
        row += 1;
        let place = Place::Row(row);
        let document = match json.as_bytes()[0] {
            b'{' => document_of(json, field),
            b'"' => serde_json::from_str(json)
                .map(Document::Text)
                .map_err(|cause| format!("{cause}; mend or remove the row")),
            _ => Err("the elements of a JSON array must be objects or strings".into()),
        };
        sink(document.map_err(|message| place.fault(path, message))?.chunk(place, stored_bytes_read.get()))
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

/// The document in the object `json`, or what is wrong with the object. Text in `field` comes before a conversation.
pub(super) fn document_of(json: &str, field: &str) -> std::result::Result<Document, String> {
    let object = members(json)?;
    // pandas has NaN for a missing value.
    let given = |name: &str| object.get(name).copied().filter(|&value| value != "null" && value != "NaN");
    let has_objects = |value: &&str| value.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
    let messages = given(field).filter(|value| has_objects(value) || COLUMNS[..2].contains(&field));
    let has_columns = has_conversation(|name| given(name).is_some());
    if messages.is_some() || (given(field).is_none() && has_columns) {
        let named = messages.map(|value| (if COLUMNS[..2].contains(&field) { COLUMNS[0] } else { NAMED }, value));
        let is_other = |name: &&str| messages.is_none() || !COLUMNS[..2].contains(name);
        let others = COLUMNS.into_iter().filter(is_other).filter_map(|name| Some((name, given(name)?)));
        let columns = Vec::from_iter(named.into_iter().chain(others).map(|(name, value)| format!("{name:?}:{value}")));
        return Ok(Document::Conversation(format!("{{{}}}", columns.join(","))));
    }
    let Some(value) = object.get(field) else {
        let usable = object.iter().filter(|(_, value)| value.starts_with('"') || has_objects(value));
        let usable = Vec::from_iter(usable.map(|(name, _)| name.as_str()).take(20));
        let null = COLUMNS[..4].iter().find(|&&name| object.contains_key(name) && given(name).is_none());
        let way_out = match null {
            Some(name) if usable.iter().all(|name| COLUMNS.contains(name)) => {
                return Err(format!("the field {name:?} is null; mend or remove the row"));
            }
            _ if usable.is_empty() => "remove the row, add that field".into(),
            _ => format!("set data.field (--field) to one of {usable:?}"),
        };
        return Err(format!(
            "there is no field {field:?}; {way_out}, or give a conversation its \"messages\", or a \"prompt\" and a \
             \"completion\""
        ));
    };
    let kind = match value.as_bytes()[0] {
        b'"' => {
            let fault = |_| {
                format!("the field {field:?} has a \\u escape that is not a whole character; mend or remove the row")
            };
            let document = if has_columns { Document::TextBesideConversation } else { Document::Text };
            return serde_json::from_str(value).map(document).map_err(fault);
        }
        b'n' => "null",
        b'[' => "a list",
        b'{' => "an object",
        b't' | b'f' => "a boolean",
        _ => "a number",
    };
    Err(format!("the field {field:?} is {kind}, not text; remove the row, or set data.field (--field)"))
}

/// The JSON text of each value in the object `json`.
fn members(json: &str) -> std::result::Result<BTreeMap<String, &str>, String> {
    let parse = |text: &str| {
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
        let original = |value: &str| &json[value.as_ptr().addr() - text.as_ptr().addr()..][..value.len()];
        Ok(object.into_iter().map(|(name, value)| (name, original(value.get()))).collect())
    };
    // Python writes these words as numbers. With digits in their place, each value still lies where it did.
    let parsed = parse(json).or_else(|_| parse(&json.replace("NaN", "111").replace("Infinity", "11111111")));
    parsed.map_err(|error: serde_json::Error| {
        // The parser sees one line, and would quote all of a string that stands in an object's place.
        let cause = if error.is_data() { "it is another kind of value".into() } else { error.to_string() };
        format!("not a JSON object ({}); JSON Lines has one whole object on each line", cause.replace("line 1 ", ""))
    })
}
