//! CSV and TSV as spreadsheets save them: any usual delimiter, and titles above the header.

mod header;
mod quotes;

use std::collections::HashSet;

pub(crate) use header::detect_table;
use header::{Header, width};
use quotes::Requoted;
use serde_json::Value;

use crate::error::Result;
use crate::place::Position;
use crate::row::is_main_column;
use crate::selector::Selector;
use crate::sink::Sink;
use crate::text::TextReader;

/// The delimiters of a `.csv` file, the likeliest first.
pub(crate) const CSV: [u8; 4] = *b",\t;|";
/// The same for a `.tsv` file.
pub(crate) const TSV: [u8; 4] = *b"\t,;|";

pub(crate) fn read(mut text: TextReader, delimiters: [u8; 4], sink: &mut Sink) -> Result<()> {
    let start = text.peek().map_err(|error| sink.error(error))?;
    if start.trim().is_empty() {
        return Ok(());
    }
    let Header { delimiter, names, skipped, doubt } =
        header::find(start, delimiters, sink.selector).map_err(|why| sink.error(why))?;
    sink.warnings.extend(doubt);
    let mut seen = HashSet::new();
    let mut main = names.iter().filter(|name| is_main_column(name, sink.selector));
    if let Some(name) = main.find(|name| !seen.insert(*name)) {
        if let Selector::Whole(_) = sink.selector {
            return Err(
                sink.error(format!("several columns are named {name:?}: rename all but one"))
            );
        }
        sink.warnings.push(format!("several columns are named {name:?}; read the last"));
    }
    sink.is_untyped = true;
    // With one column, an empty cell and a cell that equals the header are ordinary values.
    let has_several_columns = width(&names) > 1;
    let main_index = names.iter().position(|name| is_main_column(name, sink.selector));

    let (mut blank_count, mut first_blank_line) = (0_u64, None);
    let mut text = Requoted::new(text, delimiter);
    for (index, record) in header::parser(delimiter).from_reader(&mut text).records().enumerate() {
        let record = record.map_err(|error| sink.error(error))?;
        let is_filler = match sink.stream_options {
            Some(_) if !has_several_columns => width(&record) == 0 && record.len() > 1,
            _ => width(&record) == 0 || record == names,
        };
        if index < skipped || is_filler {
            continue;
        }
        let line = record.position().map_or(0, csv::Position::line);
        let position = Position::Line(line);
        if record.iter().skip(names.len()).any(|cell| !cell.trim().is_empty()) {
            let (found, expected) = (record.len(), names.len());
            let reason = format!(
                "{found} fields where the header has {expected}: put quotes round text that holds {:?}",
                char::from(delimiter)
            );
            return Err(sink.error_at(position, reason));
        }
        if sink.stream_options.is_some() && main_index.is_some_and(|index| index >= record.len()) {
            let (found, expected) = (record.len(), names.len());
            let reason = format!("{found} field(s) where the header has {expected}");
            return Err(sink.error_at(position, reason));
        }
        let has_text = |(name, cell): (&str, &str)| {
            !cell.trim().is_empty() && is_main_column(name, sink.selector)
        };
        if sink.stream_options.is_some() && !names.iter().zip(&record).any(has_text) {
            blank_count += 1;
            first_blank_line.get_or_insert(line);
        }
        let cells = names.iter().zip(record.iter().chain(std::iter::repeat("")));
        let row = cells.map(|(name, cell)| (name.to_owned(), cell.trim().into())).collect();
        sink.row(&Value::Object(row), position)?;
    }
    // Such a row gets a result, to keep results aligned, but it may hold a sheet's totals or units.
    sink.warnings.extend(
        first_blank_line.map(|line| {
            format!("{blank_count} row(s) have an empty text, the first on line {line}")
        }),
    );
    sink.warnings.extend(text.doubtful_line.map(|line| {
        format!(
            "the quote on line {line} joins several lines into one cell; if they are rows, save \
             the data as CSV or JSON Lines"
        )
    }));
    text.fault.map_or(Ok(()), |(line, reason)| Err(sink.error_at(Position::Line(line), reason)))
}
