//! The text column or the conversations of a Parquet file, a few rows at a time. Pages that have a CRC are checked
//! against it.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::basic::Type;
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type as Schema};

use super::chunk::{Chunk, Place, Sink};
use super::{json, parquet_rows};
use crate::chat::{COLUMNS, has_conversation};
use crate::error::refused;
use crate::{Error, Result};

const ROWS_AT_ONCE: usize = 256;

pub(super) fn read(file: File, path: &Path, field: &str, sink: Sink) -> Result<()> {
    let size = file.metadata().map_err(|cause| Error::reading(path, cause))?.len();
    let reader = decoding(path, || SerializedFileReader::new(file))?;
    let metadata = reader.metadata().file_metadata();
    let bytes_per_row = size as f64 / metadata.num_rows() as f64;
    let mut sink =
        |chunk: Chunk, row: u64| sink(Chunk { stored_bytes_read: (row as f64 * bytes_per_row) as u64, ..chunk });
    let schema = metadata.schema_descr();
    let text = find_column(schema, path, field);
    let is_text = text.is_ok();
    let rows = match (text, conversation_columns(schema, field, is_text)) {
        // As in JSON, a null text leaves a row to its conversation. A source holds one kind, so the first row decides.
        (Ok(column), Some(_)) if !COLUMNS[..2].contains(&field) && !starts_with_null(&reader, column, path)? => {
            let mut sink = |chunk: Chunk, row| sink(Chunk { hides_conversation: true, ..chunk }, row);
            read_text(&reader, column, path, field, &mut sink)?
        }
        (_, Some(columns)) => read_conversations(&reader, columns, path, field, &mut sink)?,
        (found, None) => read_text(&reader, found?, path, field, &mut sink)?,
    };
    let expected: i128 = reader.metadata().row_groups().iter().map(|group| i128::from(group.num_rows())).sum();
    if i128::from(rows) != expected {
        return Err(Error::reading(path, format!("it is damaged: {rows} of its {expected} rows are there")));
    }
    Ok(())
}

/// A callback that takes each document with the number of its row.
type RowSink<'a> = &'a mut dyn FnMut(Chunk, u64) -> Result<()>;

/// Reads the `columns` of each row as JSON Lines would have them, and returns the number of rows.
fn read_conversations(
    reader: &dyn FileReader,
    columns: Schema,
    path: &Path,
    field: &str,
    sink: RowSink,
) -> Result<u64> {
    let mut records = decoding(path, || reader.get_row_iter(Some(columns)))?.with_batch_size(ROWS_AT_ONCE);
    let mut row = 0;
    while let Some(record) = decoding(path, || records.next().transpose())? {
        row += 1;
        let place = Place::Row(row);
        let object = parquet_rows::to_json(record).map_err(|cause| format!("{cause}; mend or remove the row"));
        let document = object.and_then(|object| json::document_of(&object, field));
        sink(document.map_err(|message| place.fault(path, message))?.chunk(place, 0), row)?;
    }
    Ok(row)
}

/// The columns that make up conversations, if the table has any. `field` is among them if it names the list of
/// messages, or a column that `is_text`.
fn conversation_columns(schema: &SchemaDescriptor, field: &str, is_text: bool) -> Option<Schema> {
    let root = schema.root_schema();
    let is_list_of_objects = |column: &ColumnDescPtr| {
        column.path().parts()[0] == field && column.max_rep_level() > 0 && ["role", "from"].contains(&column.name())
    };
    let has_own_name = schema.columns().iter().any(is_list_of_objects);
    let is_read = |name: &str| COLUMNS.contains(&name) || ((has_own_name || is_text) && name == field);
    let columns: Vec<_> = root.get_fields().iter().filter(|column| is_read(column.name())).cloned().collect();
    let has = |name: &str| columns.iter().any(|column| column.name() == name);
    let is_chat = has_own_name || has_conversation(has);
    Schema::group_type_builder(root.name()).with_fields(columns).build().ok().filter(|_| is_chat)
}

/// Whether the first row is null in a column of strings, as [`find_column`] describes it.
fn starts_with_null(reader: &dyn FileReader, (column, present): (usize, i16), path: &Path) -> Result<bool> {
    let Some(group) = reader.metadata().row_groups().iter().position(|group| group.num_rows() > 0) else {
        return Ok(false);
    };
    let mut levels = Vec::new();
    decoding(path, || {
        let column = reader.get_row_group(group)?.get_column_reader(column)?;
        get_typed_column_reader::<ByteArrayType>(column).read_records(1, Some(&mut levels), None, &mut Vec::new())
    })?;
    Ok(levels.first().is_some_and(|&level| level < present))
}

/// Reads one column of strings, as [`find_column`] describes it, and returns the number of rows.
fn read_text(
    reader: &dyn FileReader,
    (column, present): (usize, i16),
    path: &Path,
    field: &str,
    sink: RowSink,
) -> Result<u64> {
    let mut row = 0;
    for group in 0..reader.num_row_groups() {
        let column = decoding(path, || reader.get_row_group(group)?.get_column_reader(column))?;
        let mut column = get_typed_column_reader::<ByteArrayType>(column);
        let mut levels = Vec::new();
        let mut values = Vec::new();
        while decoding(path, || column.read_records(ROWS_AT_ONCE, Some(&mut levels), None, &mut values))?.0 > 0 {
            if let Some(null) = levels.drain(..).position(|level| level < present) {
                let message = format!("the column {field:?} is null; remove the row, or set data.field (--field)");
                return Err(Place::Row(row + null as u64 + 1).fault(path, message));
            }
            for value in values.drain(..) {
                row += 1;
                let place = Place::Row(row);
                let text =
                    value.as_utf8().map_err(|_| place.fault(path, "not UTF-8; set data.field (--field) to text"))?;
                sink(Chunk::document(text, place, 0), row)?;
            }
        }
    }
    Ok(row)
}

/// Calls into the Parquet library, which panics on some damaged pages.
fn decoding<T>(path: &Path, call: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(call)).map_err(|_| Error::reading(path, "it is damaged"))?;
    result.map_err(|cause| Error::reading(path, cause))
}

/// The index of the column `field`, and the definition level of a value that is not null.
fn find_column(schema: &SchemaDescriptor, path: &Path, field: &str) -> Result<(usize, i16)> {
    let is_text = |column: &ColumnDescPtr| column.physical_type() == Type::BYTE_ARRAY && column.max_rep_level() == 0;
    let columns = schema.columns();
    let found = columns.iter().position(|column| is_text(column) && column.path().string() == field);
    found.map(|number| (number, columns[number].max_def_level())).ok_or_else(|| {
        let names: Vec<_> =
            columns.iter().filter(|column| is_text(column)).map(|column| column.path().string()).collect();
        let way_out = match &names[..] {
            [] => "its columns hold only numbers or lists: write it with one string in each row".into(),
            _ => format!("set data.field (--field) to one of {names:?}"),
        };
        refused!("{} has no text column {field:?}; {way_out}", path.display())
    })
}
