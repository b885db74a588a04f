//! Where in a file something was found.

use std::fmt;
use std::path::Path;

use crate::error::Error;

/// Counted from 1.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Position {
    Line(u64),
    Row(u64),
}

/// A file, and a line or row in it. It displays as `rows.csv, line 7`.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(crate) path: &'a Path,
    pub(crate) position: Position,
}

impl Place<'_> {
    pub(crate) fn error(self, reason: impl ToString) -> Error {
        Error::Row { place: self.to_string(), reason: reason.to_string() }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.position {
            Position::Line(line) => write!(out, "{}, line {line}", self.path.display()),
            Position::Row(row) => write!(out, "{}, row {row}", self.path.display()),
        }
    }
}
