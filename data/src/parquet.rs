//! Parquet, a row at a time, reading only the columns that hold text.

mod guard;

use std::fs::File;
use std::path::Path;

use parquet::basic::ConvertedType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::panics;
use crate::place::Position;
use crate::row::{LONGEST_ROW, is_main_column, is_used_column, no_usable_column};
use crate::selector::Selector;
use crate::sink::Sink;
use crate::survey::SURVEYED_ROWS;

/// Rows of text are large, so fewer are buffered than the library's thousand.
const BATCH_ROWS: usize = 8;

pub(crate) fn read(file: File, sink: &mut Sink) -> Result<()> {
    let path = sink.path;
    let reader = guarded(path, || SerializedFileReader::new(guard::Checked(file)))?;
    let mut columns = reader.metadata().file_metadata().schema().get_fields().to_vec();
    if columns.iter().any(|field| is_main_column(field.name(), sink.selector)) {
        survey(&reader, &columns, sink);
        columns.retain(|field| is_used_column(field.name(), sink.selector));
    } else if columns.len() != 1 {
        let names = columns.iter().map(|field| field.name());
        return Err(sink.error(no_usable_column(names, sink.selector)));
    }
    let mut rows = guarded(path, || rows(&reader, columns))?;
    for number in 1.. {
        let Some(row) = guarded(path, || rows.next().transpose())? else { break };
        if text_bytes(&row) > LONGEST_ROW {
            let reason = format!("it is longer than {} MB", LONGEST_ROW >> 20);
            return Err(sink.error_at(Position::Row(number), reason));
        }
        sink.row(&guarded(path, || Ok(object(&row)))?, Position::Row(number))?;
    }
    Ok(())
}

fn rows(reader: &dyn FileReader, columns: Vec<TypePtr>) -> Result<RowIter<'_>, ParquetError> {
    let name = reader.metadata().file_metadata().schema().name();
    let projection = Type::group_type_builder(name).with_fields(columns).build()?;
    Ok(reader.get_row_iter(Some(projection))?.with_batch_size(BATCH_ROWS))
}

/// Shows the survey the first rows with their other text columns, which are otherwise never read.
fn survey(reader: &dyn FileReader, columns: &[TypePtr], sink: &mut Sink) {
    let is_used = |column: &TypePtr| is_used_column(column.name(), Selector::Recognized);
    let is_text =
        |column: &TypePtr| column.get_basic_info().converted_type() == ConvertedType::UTF8;
    if sink.selector != Selector::Recognized
        || !columns.iter().any(|column| is_text(column) && !is_used(column))
    {
        return;
    }
    let columns =
        columns.iter().filter(|column| is_text(column) || is_used(column)).cloned().collect();
    let first_rows = || {
        rows(reader, columns)?
            .take(SURVEYED_ROWS)
            .try_for_each(|row| row.map(|row| sink.survey.add(&object(&row))))
    };
    // Damage in a column that is not used must not stop the file.
    drop(panics::catch(first_rows));
    sink.survey.close();
}

/// Calls the library, which meets some damage with an error and some with a panic.
fn guarded<T>(path: &Path, call: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let result =
        panics::catch(call).ok_or_else(|| Error::file(path, "the Parquet file is damaged"))?;
    result
        .map_err(|error| Error::file(path, format!("not Parquet, or cut off or damaged ({error})")))
}

fn text_bytes(row: &Row) -> usize {
    fn of(field: &Field) -> usize {
        match field {
            Field::Str(text) => text.len(),
            Field::Bytes(bytes) => bytes.len(),
            Field::Group(row) => text_bytes(row),
            Field::ListInternal(list) => list.elements().iter().map(of).sum(),
            _ => 0,
        }
    }
    row.get_column_iter().map(|(_, field)| of(field)).sum()
}

fn object(row: &Row) -> Value {
    Value::Object(row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect())
}

fn value(field: &Field) -> Value {
    match field {
        // Older writers do not mark strings, and the library would turn them into base64.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| bytes.len().into(), Value::from),
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        other => other.to_json_value(),
    }
}
