//! Notices when the column that was recognized by its name is probably not the one that was meant.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::document::Document;
use crate::row::{recognize, recognized_column};
use crate::selector::Selector;

/// How many of a file's first rows are looked at.
pub(crate) const SURVEYED_ROWS: usize = 200;

/// Bytes of text by column.
#[derive(Default)]
pub(crate) struct Survey {
    rows: usize,
    read: BTreeMap<String, usize>,
    others: BTreeMap<String, usize>,
}

impl Survey {
    pub fn add(&mut self, row: &Value) {
        self.rows += 1;
        let Some(fields) = row.as_object().filter(|_| self.rows <= SURVEYED_ROWS) else { return };
        let Some(column) = recognized_column(fields) else { return };
        *self.read.entry(column.to_owned()).or_default() +=
            match recognize(row, Selector::Recognized) {
                Ok(Some(Document::Text(text))) => text.len(),
                // Data sets often hold each chat a second time, as text in some template.
                Ok(Some(Document::Conversation(chat))) => {
                    2 * (chat.plain_text().len()
                        + chat.tools.map_or(0, |tools| tools.to_string().len()))
                }
                Ok(None) | Err(_) => 0,
            };
        for (name, cell) in fields.iter().filter(|(name, _)| *name != column) {
            *self.others.entry(name.clone()).or_default() += cell.as_str().map_or(0, str::len);
        }
    }

    /// Takes no more rows.
    #[cfg(feature = "parquet")]
    pub fn close(&mut self) {
        self.rows = SURVEYED_ROWS;
    }

    pub fn warning(&self) -> Option<String> {
        let (read, _) = self.read.iter().max_by_key(|(_, bytes)| **bytes)?;
        let (other, bytes) = self.others.iter().max_by_key(|(_, bytes)| **bytes)?;
        (*bytes > self.read.values().sum()).then(|| {
            format!(
                "read the column {read:?}, but {other:?} holds more text: name the one to read \
                 with `column`"
            )
        })
    }
}
