//! How a caller receives what the readers find.

use crate::document::Document;
use crate::place::Place;
use crate::whole_row::WholeRow;

/// What a reader finds, in the file's order.
#[derive(Debug)]
pub enum Item<'a> {
    /// The next piece of a plain text file. The pieces join to the whole text.
    Text(&'a str),
    /// The plain text file has ended.
    EndOfText,
    /// One row of a table or of JSON. Blank rows are left out.
    Row(Document),
}

/// Receives the content of data files as they are read.
pub trait Visitor {
    /// Takes the next item, found at `place`.
    fn visit(&mut self, item: Item, place: Place);

    /// Takes the next row under [`Selector::Whole`](crate::Selector::Whole), or says what is wrong with it.
    fn visit_whole(&mut self, _row: WholeRow, _place: Place) -> Result<(), String> {
        Ok(())
    }

    /// Called after [`visit_whole`](Self::visit_whole), if the row has no unread input column.
    fn commit_row(&mut self) {}

    /// Lets the reader of a plain text file stop early.
    fn has_enough_text(&self) -> bool {
        false
    }

    /// Makes reading fail at the next row or piece of text.
    fn is_cancelled(&self) -> bool {
        false
    }
}
