//! A row with all its columns, for callers that assign their own meaning to them.
//!
//! The row records which columns were read, so that none is ignored by accident.

mod prompt;
mod unread;

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

pub use self::prompt::PromptParts;
pub(crate) use self::unread::UnreadColumns;
use crate::python;
use crate::row::{is_blank, same_name};

type Result<T> = std::result::Result<T, String>;

/// The state behind a [`WholeRow`].
#[derive(Debug)]
pub(crate) struct TrackedRow {
    cells: Map<String, Value>,
    /// Whether every cell is a string because the format has no types, as in CSV.
    is_untyped: bool,
    read_columns: RefCell<BTreeSet<String>>,
}

impl TrackedRow {
    /// A string is the column `text`, two strings are a pair, and a list of objects is `messages`.
    pub fn new(row: &Value, is_untyped: bool) -> Result<Self> {
        let object = match (row, row.as_array().map(Vec::as_slice)) {
            (Value::String(_), _) => json!({"text": row}),
            (_, Some([first @ Value::String(_), second @ Value::String(_)])) => {
                json!({"text": first, "text_pair": second})
            }
            (_, Some([Value::Object(_), ..])) => json!({"messages": row}),
            _ => row.clone(),
        };
        let Value::Object(cells) = object else {
            return Err("expected an object, a string, two strings or a list of messages".into());
        };
        Ok(Self { cells, is_untyped, read_columns: RefCell::default() })
    }

    pub fn is_blank(&self) -> bool {
        self.cells.values().all(is_blank)
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    pub fn as_row(&self) -> WholeRow<'_> {
        WholeRow(self)
    }
}

/// One row of a table or of JSON. Column names match in any case.
///
/// A column that the caller does not read is an error if its name denotes model input, such as
/// `context`. It is ignored if it is metadata or holds no text, and otherwise gives a warning.
#[derive(Clone, Copy, Debug)]
pub struct WholeRow<'a>(&'a TrackedRow);

impl<'a> WholeRow<'a> {
    /// The first of these columns that is not blank. Marks it as read.
    pub fn cell(self, names: &[&str]) -> Option<&'a Value> {
        self.read_first(names, |_, cell| !is_blank(cell)).map(|(_, cell)| cell)
    }

    /// The same, where a list or an object may be serialized as JSON or as a Python literal.
    pub fn structure(self, names: &[&str]) -> Option<Value> {
        self.cell(names).map(parse_structure)
    }

    /// As [`cell`](Self::cell), for a column that holds a text or a list of texts. In a format
    /// without types, a serialized list of strings is parsed.
    pub fn read_text_or_list(self, names: &[&str]) -> Option<Value> {
        let cell = self.cell(names)?;
        let is_text_list = |value: &Value| value.get(0).is_some_and(Value::is_string);
        let list = self.0.is_untyped.then(|| parse_structure(cell)).filter(is_text_list);
        Some(list.unwrap_or_else(|| cell.clone()))
    }

    /// As [`cell`](Self::cell), converted to text. A list or an object is an error.
    pub fn read_text(self, names: &[&str]) -> Result<Option<String>> {
        self.read_first(names, |_, cell| !is_blank(cell)).map(convert_to_text).transpose()
    }

    /// As [`read_text`](Self::read_text), but falls back to a column that holds a blank string.
    pub fn read_text_or_blank(self, names: &[&str]) -> Result<Option<String>> {
        let blank = || self.read_first(names, |_, cell| cell.is_string()).map(convert_to_text);
        self.read_text(names).transpose().or_else(blank).transpose()
    }

    /// Whether one of these columns is not blank. Does not mark it as read.
    pub fn has_cell(self, names: &[&str]) -> bool {
        self.find_first(names, |_, cell| !is_blank(cell)).is_some()
    }

    /// Whether the row has this column, even if it is blank. Does not mark it as read.
    pub fn has_column(self, name: &str) -> bool {
        self.find_first(&[name], |_, _| true).is_some()
    }

    /// Fails on the first of these columns that is not blank. `reason` follows the column's name.
    pub fn refuse_columns(self, names: &[&str], reason: &str) -> Result<()> {
        let found = self.find_first(names, |_, cell| !is_blank(cell));
        found.map_or(Ok(()), |(name, _)| Err(format!("the column {name:?} {reason}")))
    }

    /// Marks every column as read, for a user who has named the columns to use.
    pub fn ignore_unread_columns(self) {
        self.0.read_columns.borrow_mut().extend(self.0.cells.keys().cloned());
    }

    /// The error for a row that lacks all of `expected_names`.
    pub fn describe_missing_column(self, expected_names: &[&str]) -> String {
        match self.find_first(expected_names, |_, cell| cell.is_null()) {
            Some((name, _)) => format!("the column {name:?} is null"),
            None => crate::row::no_usable_column(
                self.0.cells.keys().map(String::as_str),
                crate::Selector::Whole(expected_names),
            ),
        }
    }

    fn find_first(
        self,
        names: &[&str],
        accepts: impl Fn(&str, &Value) -> bool,
    ) -> Option<(&'a String, &'a Value)> {
        names.iter().find_map(|expected| {
            self.0
                .cells
                .iter()
                .find(|(name, cell)| same_name(name, expected) && accepts(name, cell))
        })
    }

    fn read_first(
        self,
        names: &[&str],
        accepts: impl Fn(&str, &Value) -> bool,
    ) -> Option<(&'a String, &'a Value)> {
        let (name, cell) = self.find_first(names, accepts)?;
        self.0.read_columns.borrow_mut().insert(name.clone());
        Some((name, cell))
    }

    /// Whether the column was read, or its text is part of a column that was.
    fn is_covered(self, name: &str, cell: &Value) -> bool {
        let read_columns = self.0.read_columns.borrow();
        read_columns.contains(name)
            || cell.as_str().is_some_and(|text| {
                let mut read_cells = read_columns.iter().filter_map(|name| self.0.cells.get(name));
                read_cells.any(|other| contains_text(other, text.trim()))
            })
    }
}

fn contains_text(cell: &Value, text: &str) -> bool {
    match cell {
        Value::String(content) => content.contains(text),
        Value::Array(items) => items.iter().any(|item| contains_text(item, text)),
        Value::Object(fields) => fields.values().any(|value| contains_text(value, text)),
        _ => false,
    }
}

fn parse_structure(cell: &Value) -> Value {
    let text = cell.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    let parsed =
        text.and_then(|text| serde_json::from_str(text).ok().or_else(|| python::parse(text)));
    parsed.unwrap_or_else(|| cell.clone())
}

fn convert_to_text((name, cell): (&String, &Value)) -> Result<String> {
    match cell {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(cell.to_string()),
        _ => Err(format!("the column {name:?} is a list or an object; expected a text")),
    }
}
