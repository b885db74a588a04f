//! What the reader of every format is given.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::place::{Place, Position};
use crate::row::recognize;
use crate::selector::Selector;
use crate::stream::StreamOptions;
use crate::survey::Survey;
use crate::visitor::{Item, Visitor};
use crate::whole_row::{TrackedRow, UnreadColumns};

/// Where the reader of one file sends what it finds.
pub(crate) struct Sink<'a> {
    pub path: &'a Path,
    pub selector: Selector<'a>,
    pub visitor: &'a mut dyn Visitor,
    /// What the decoder has given out since the last row ended.
    pub row_bytes: Rc<Cell<usize>>,
    pub survey: Survey,
    /// Choices that may be wrong. The file's name is added to each.
    pub warnings: Vec<String>,
    /// Set if each row gets a result, so that plain text is read as lines and empty texts are kept.
    pub stream_options: Option<StreamOptions<'a>>,
    /// Set by the reader of a format whose cells are all strings.
    pub is_untyped: bool,
    unread_columns: UnreadColumns,
}

impl<'a> Sink<'a> {
    pub fn new(path: &'a Path, selector: Selector<'a>, visitor: &'a mut dyn Visitor) -> Self {
        let (row_bytes, survey, warnings, unread_columns) = Default::default();
        Self {
            path,
            selector,
            visitor,
            row_bytes,
            survey,
            warnings,
            stream_options: None,
            is_untyped: false,
            unread_columns,
        }
    }

    /// Ends the file, and gives its warnings.
    pub fn finish(self) -> Vec<String> {
        let warnings = self.warnings.into_iter().chain(self.survey.warning());
        let warnings = warnings.chain(self.unread_columns.build_warning());
        warnings.map(|warning| format!("{}: {warning}", self.path.display())).collect()
    }

    pub fn row(&mut self, row: &Value, position: Position) -> Result<()> {
        let place = Place { path: self.path, position };
        self.advance()?;
        if let Selector::Whole(_) = self.selector {
            return self.visit_whole_row(row, place).map_err(|why| place.error(why));
        }
        if self.selector == Selector::Recognized {
            self.survey.add(row);
        }
        if let Some(document) = recognize(row, self.selector).map_err(|why| place.error(why))? {
            self.visitor.visit(Item::Row(document), place);
        }
        Ok(())
    }

    fn visit_whole_row(&mut self, row: &Value, place: Place) -> Result<(), String> {
        let row = TrackedRow::new(row, self.is_untyped)?;
        if row.is_empty() || (row.is_blank() && self.stream_options.is_none()) {
            return Ok(());
        }
        self.visitor.visit_whole(row.as_row(), place)?;
        self.unread_columns.check_row(row.as_row())?;
        self.visitor.commit_row();
        Ok(())
    }

    /// Called between rows, and between pieces of text.
    pub fn advance(&self) -> Result<()> {
        self.row_bytes.set(0);
        if self.visitor.is_cancelled() { Err(self.error("reading was cancelled")) } else { Ok(()) }
    }

    pub fn error_at(&self, position: Position, reason: impl ToString) -> Error {
        Place { path: self.path, position }.error(reason)
    }

    pub fn error(&self, reason: impl ToString) -> Error {
        Error::file(self.path, reason)
    }
}
