//! JSON Lines, and JSON whose top-level list is read a row at a time.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, Read};

use serde::de::{self, Deserialize, Deserializer, SeqAccess};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::place::Position;
use crate::row::{is_main_column, recognize};
use crate::sink::Sink;
use crate::text::TextReader;

pub(crate) fn read_lines(text: TextReader, sink: &mut Sink) -> Result<()> {
    for (line, number) in text.lines().zip(1..) {
        let line = line.map_err(|error| sink.error(error))?;
        for value in serde_json::Deserializer::from_str(line.trim()).into_iter() {
            let value = value.map_err(|error| syntax_error(&error, number, sink))?;
            row_or_rows(&value, number, sink)?;
        }
    }
    Ok(())
}

pub(crate) fn read(mut text: TextReader, sink: &mut Sink) -> Result<()> {
    let is_list = text.peek().map_err(|error| sink.error(error))?.trim_start().starts_with('[');
    let line = Cell::new(1);
    let mut parser = serde_json::Deserializer::from_reader(LineCounter { text, line: &line });
    if is_list {
        let mut failure = None;
        let parsed = parser.deserialize_seq(Rows { sink, line: &line, failure: &mut failure });
        if let Some(failure) = failure {
            return Err(failure);
        }
        parsed.map_err(|error| syntax_error(&error, line.get(), sink))?;
    }
    while parser.end().is_err() {
        let first_line = line.get();
        let value = Value::deserialize(&mut parser);
        let value = value.map_err(|error| syntax_error(&error, line.get(), sink))?;
        row_or_rows(&value, first_line, sink)?;
    }
    Ok(())
}

/// Takes a value that is no row as a list of rows, bare or wrapped as in `{"data": [...]}`.
fn row_or_rows(value: &Value, line: u64, sink: &mut Sink) -> Result<()> {
    let is_table = |value: &&Value| value.get(0).is_some_and(Value::is_object);
    let mut wrapped = value.as_object().into_iter().flatten();
    let mut next_table =
        |selector| wrapped.find(|(name, value)| !is_main_column(name, selector) && is_table(value));
    let first = next_table(sink.selector);
    let table = first.map(|(_, table)| table).or(Some(value).filter(is_table));
    let is_row = |value: &Value| recognize(value, sink.selector).is_ok();
    let is_message = |value: &Value| value.get("role").or(value.get("from")).is_some();
    match table.and_then(Value::as_array) {
        Some(rows) if !is_row(value) && !rows.iter().any(is_message) && is_row(&rows[0]) => {
            if let (Some((read, _)), Some((other, _))) = (first, next_table(sink.selector))
                && sink.warnings.is_empty()
            {
                sink.warnings
                    .push(format!("read the rows under {read:?}, and not those under {other:?}"));
            }
            rows.iter().zip(1..).try_for_each(|(row, number)| sink.row(row, Position::Row(number)))
        }
        _ => sink.row(value, Position::Line(line)),
    }
}

fn syntax_error(error: &serde_json::Error, line: u64, sink: &Sink) -> Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    if error.is_io() {
        return sink.error(cause);
    }
    let reason = if error.is_eof() {
        "the JSON is cut off".to_owned()
    } else if cause.contains("recursion limit") {
        "the JSON is nested more than 128 levels deep".to_owned()
    } else {
        format!("not valid JSON: {cause} at column {}", error.column())
    };
    sink.error_at(Position::Line(line), reason)
}

/// serde_json reads a byte at a time, so this knows the line that the parser has reached.
struct LineCounter<'a> {
    text: TextReader,
    line: &'a Cell<u64>,
}

impl Read for LineCounter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(buffer)?;
        let ends = buffer.iter().take(count).filter(|byte| **byte == b'\n').count();
        self.line.set(self.line.get() + ends as u64);
        Ok(count)
    }
}

struct Rows<'a, 'b> {
    sink: &'a mut Sink<'b>,
    line: &'a Cell<u64>,
    failure: &'a mut Option<Error>,
}

impl<'de> de::Visitor<'de> for Rows<'_, '_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut rows: A) -> Result<(), A::Error> {
        let mut number = 0;
        while let Some(row) = rows.next_element::<Value>()? {
            number += 1;
            // A line number says nothing about a file that is one long line.
            let position = match self.line.get() {
                1 => Position::Row(number),
                line => Position::Line(line),
            };
            if let Err(error) = self.sink.row(&row, position) {
                *self.failure = Some(error);
                return Err(de::Error::custom("stopped at a bad row"));
            }
        }
        Ok(())
    }
}
