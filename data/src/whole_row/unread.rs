//! Classifies the columns that a caller did not read: refused, inert, or reported in a warning.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Result, WholeRow};
use crate::row::{is_among, is_blank, listed};

/// Columns that some command passes to the model. Omitting one would change the result.
const INPUT_COLUMNS: [&str; 31] = [
    "messages",
    "conversations",
    "system",
    "system_prompt",
    "tools",
    "documents",
    "history",
    "instruction",
    "prompt",
    "question",
    "query",
    "input",
    "context",
    "passage",
    "document",
    "text",
    "content",
    "sentence",
    "text_pair",
    "sentence1",
    "sentence2",
    "question1",
    "question2",
    "text1",
    "text2",
    "text_a",
    "text_b",
    "premise",
    "hypothesis",
    "choices",
    "options",
];
/// The last word of a column that holds metadata or an expected output, such as `doc_id`.
const INERT_WORDS: [&str; 36] = [
    "id",
    "uuid",
    "idx",
    "index",
    "key",
    "url",
    "path",
    "file",
    "source",
    "split",
    "date",
    "time",
    "timestamp",
    "at",
    "lang",
    "language",
    "type",
    "kind",
    "category",
    "subject",
    "tags",
    "meta",
    "metadata",
    "label",
    "labels",
    "score",
    "answer",
    "answers",
    "answerkey",
    "expected",
    "target",
    "output",
    "response",
    "completion",
    "reference",
    "explanation",
];
const MAX_REPORTED_COLUMNS: usize = 20;

/// The unknown text columns of one file that were not read.
#[derive(Default)]
pub(crate) struct UnreadColumns(BTreeSet<String>);

impl UnreadColumns {
    /// Fails if `row` has an unread input column. Records its other unread text columns.
    pub fn check_row(&mut self, row: WholeRow) -> Result<()> {
        for (name, cell) in row.0.cells.iter().filter(|(_, cell)| !is_blank(cell)) {
            if is_among(name, &INPUT_COLUMNS) && !row.is_covered(name, cell) {
                let read_columns = row.0.read_columns.borrow();
                return Err(format!(
                    "the column {name:?} cannot be used together with {}: merge it into the text, \
                     or remove it",
                    listed(read_columns.iter().map(String::as_str))
                ));
            }
            let last_word = name.trim().rsplit(['_', '-', ' ', '.']).next().unwrap_or_default();
            if self.0.len() < MAX_REPORTED_COLUMNS
                && !is_among(last_word, &INERT_WORDS)
                && has_words(cell)
                && !row.is_covered(name, cell)
            {
                self.0.insert(name.clone());
            }
        }
        Ok(())
    }

    pub fn build_warning(&self) -> Option<String> {
        let names = listed(self.0.iter().map(String::as_str));
        (!self.0.is_empty()).then(|| format!("the model does not read the column(s) {names}"))
    }
}

/// Numbers, dates and flags are not text, even as the strings of a CSV file.
fn has_words(cell: &Value) -> bool {
    match cell {
        Value::String(text) => {
            text.contains(char::is_alphabetic)
                && text.parse::<f64>().is_err()
                && !is_among(text, &["true", "false"])
        }
        Value::Array(items) => items.iter().any(has_words),
        Value::Object(fields) => fields.values().any(has_words),
        _ => false,
    }
}
