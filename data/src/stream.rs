//! Streams the rows of one file or pipe, for commands that give one result per row.

use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::error::Result;
use crate::format::Format;
use crate::place::Place;
use crate::read::{read_file, read_stream};
use crate::selector::Selector;
use crate::sink::Sink;
use crate::visitor::{Item, Visitor};
use crate::whole_row::{TrackedRow, UnreadColumns, WholeRow};

/// The input of [`stream_rows`].
pub enum RowSource<'a> {
    /// A file or a named pipe.
    Path(&'a Path),
    /// A byte stream, with its name for messages.
    Reader(&'a str, Box<dyn Read>),
}

/// The options of [`stream_rows`].
#[derive(Clone, Copy, Debug)]
pub struct StreamOptions<'a> {
    /// The columns of which a table's header has at least one.
    pub main_columns: &'a [&'a str],
    /// Overrides the detected format.
    pub format: Option<Format>,
    /// Whether a blank line of plain text is a row.
    pub keeps_blank_lines: bool,
}

/// Converts each row of `source` with `parse`, and passes the result to `emit` once the row's
/// unread columns are checked. Returns warnings for the user.
///
/// A line of plain text is a row with the column `text`. A row from a pipe is emitted as soon as
/// its line is complete. Reading fails at the next row after `emit` returns `false`.
pub fn stream_rows<T>(
    source: RowSource,
    options: StreamOptions,
    parse: impl FnMut(WholeRow, Place) -> Result<T, String>,
    emit: impl FnMut(T) -> bool,
) -> Result<Vec<String>> {
    let mut visitor = RowVisitor { parse, emit, pending: None, is_cancelled: false };
    let path = match &source {
        RowSource::Path(path) => *path,
        RowSource::Reader(name, _) => Path::new(*name),
    };
    let mut sink = Sink::new(path, Selector::Whole(options.main_columns), &mut visitor);
    sink.stream_options = Some(options);
    match source {
        RowSource::Path(_) => read_file(&mut sink)?,
        RowSource::Reader(_, reader) => read_stream(reader, true, &mut sink)?,
    }
    Ok(sink.finish())
}

/// Converts one JSON row as [`stream_rows`] does. Returns the result and any warning.
pub fn parse_row<T>(
    row: &Value,
    parse: impl FnOnce(WholeRow) -> Result<T, String>,
) -> Result<(T, Option<String>), String> {
    let (row, mut unread_columns) = (TrackedRow::new(row, false)?, UnreadColumns::default());
    let parsed = parse(row.as_row())?;
    unread_columns.check_row(row.as_row())?;
    Ok((parsed, unread_columns.build_warning()))
}

struct RowVisitor<T, P, E> {
    parse: P,
    emit: E,
    pending: Option<T>,
    is_cancelled: bool,
}

impl<T, P, E> Visitor for RowVisitor<T, P, E>
where
    P: FnMut(WholeRow, Place) -> Result<T, String>,
    E: FnMut(T) -> bool,
{
    /// Never called: a stream's plain text arrives as rows.
    fn visit(&mut self, _: Item, _: Place) {}

    fn visit_whole(&mut self, row: WholeRow, place: Place) -> Result<(), String> {
        self.pending = Some((self.parse)(row, place)?);
        Ok(())
    }

    fn commit_row(&mut self) {
        self.is_cancelled = !self.pending.take().is_none_or(&mut self.emit);
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }
}
