//! Nested columns of a Parquet file, as the JSON that the same rows have in JSON Lines.

use parquet::record::{Field, Row};
use serde::ser::{Error, Serialize, Serializer};

/// The JSON object of a row.
pub(super) fn to_json(row: Row) -> serde_json::Result<String> {
    serde_json::to_string(&Json(&Field::Group(row)))
}

struct Json<'a>(&'a Field);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Field::Null => serializer.serialize_none(),
            Field::Str(text) => text.serialize(serializer),
            Field::Bytes(bytes) => bytes.as_utf8().map_err(S::Error::custom)?.serialize(serializer),
            Field::Bool(flag) => flag.serialize(serializer),
            Field::Float(number) => number.serialize(serializer),
            Field::Double(number) => number.serialize(serializer),
            Field::ListInternal(list) => serializer.collect_seq(list.elements().iter().map(Json)),
            Field::MapInternal(map) => {
                serializer.collect_map(map.entries().iter().map(|(key, value)| (Json(key), Json(value))))
            }
            // A struct has the keys of every row, and null for those that this one lacked. Only a message's content
            // is null in its own right.
            Field::Group(row) => {
                let given = row.get_column_iter().filter(|(key, value)| **value != Field::Null || *key == "content");
                serializer.collect_map(given.map(|(key, value)| (key, Json(value))))
            }
            // What is left are integers of every width, decimals and times.
            other => {
                let text = other.to_string();
                match text.parse::<serde_json::Number>() {
                    Ok(number) => number.serialize(serializer),
                    Err(_) => text.serialize(serializer),
                }
            }
        }
    }
}
