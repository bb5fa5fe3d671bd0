//! One text column of a Parquet file, a few rows at a time. Pages that have a CRC are checked against it.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::basic::Type;
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::chunk::{Chunk, Place, Sink};
use crate::error::refused;
use crate::{Error, Result};

const ROWS_AT_ONCE: usize = 256;

pub(super) fn read(file: File, path: &Path, field: &str, sink: Sink) -> Result<()> {
    let size = file.metadata().map_err(|cause| Error::reading(path, cause))?.len();
    let reader = decoding(path, || SerializedFileReader::new(file))?;
    let metadata = reader.metadata().file_metadata();
    let (column, present) = find_column(metadata.schema_descr(), path, field)?;
    let bytes_per_row = size as f64 / metadata.num_rows() as f64;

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
                let stored_bytes_read = (row as f64 * bytes_per_row) as u64;
                let text =
                    value.as_utf8().map_err(|_| place.fault(path, "not UTF-8; set data.field (--field) to text"))?;
                sink(Chunk { text, ends_document: true, place, stored_bytes_read })?;
            }
        }
    }
    let expected: i128 = reader.metadata().row_groups().iter().map(|group| i128::from(group.num_rows())).sum();
    if i128::from(row) != expected {
        return Err(Error::reading(path, format!("it is damaged: {row} of its {expected} rows are there")));
    }
    Ok(())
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
