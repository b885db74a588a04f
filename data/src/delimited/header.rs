//! Finds a table's delimiter and header, and says so where another choice was possible.

use csv::{ReaderBuilder, StringRecord};

use super::quotes::Requoted;
use crate::format::Format;
use crate::row::{is_main_column, listed, no_usable_column};
use crate::selector::Selector;

const SEARCHED_ROWS: usize = 20;

pub(super) struct Header {
    pub delimiter: u8,
    pub names: StringRecord,
    /// How many records come before the data.
    pub skipped: usize,
    /// For the user, where the choice may be wrong.
    pub doubt: Option<String>,
}

pub(super) fn parser(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

/// The first rows of `start` under one delimiter.
struct Table {
    delimiter: u8,
    rows: Vec<StringRecord>,
}

fn parse_records(start: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let text = Requoted::new(start.as_bytes(), delimiter);
    parser(delimiter).from_reader(text).into_records().map_while(Result::ok)
}

fn parse_tables(start: &str, delimiters: [u8; 4]) -> [Table; 4] {
    delimiters.map(|delimiter| Table {
        delimiter,
        rows: parse_records(start, delimiter).take(SEARCHED_ROWS).collect(),
    })
}

/// Detects a table in a stream whose name gives no format: a header of two or more names, below
/// only narrower rows and above only rows of its own length.
pub(crate) fn detect_table(start: &str, selector: Selector) -> Option<Format> {
    // The last line may be incomplete.
    let start = start.rsplit_once('\n').map_or(start, |(lines, _)| lines);
    let is_table = |Table { rows, .. }: &Table| {
        rows.iter().enumerate().any(|(index, header)| {
            let data_rows = || rows[index + 1..].iter().filter(|row| width(row) > 0);
            let is_identifier = |cell: &str| cell.chars().all(|c| c.is_alphanumeric() || c == '_');
            // A table without a main column is detected so that its columns are reported.
            let has_other_columns = matches!(selector, Selector::Whole(_))
                && index == 0
                && header.iter().all(is_identifier)
                && data_rows().next().is_some();
            width(header) > 1
                && header.iter().all(is_name)
                && (has_main_column(header, selector) || has_other_columns)
                && rows[..index].iter().all(|above| width(above) < width(header))
                && data_rows().all(|row| row.len() > 1)
                && data_rows().next().map_or(index == 0, |row| row.len() == header.len())
        })
    };
    let tables = parse_tables(start, super::CSV);
    let table = tables.iter().find(|table| is_table(table))?;
    Some(if table.delimiter == b'\t' { Format::Tsv } else { Format::Csv })
}

/// `start` is the start of the file. The first of `delimiters` wins a tie.
pub(super) fn find(start: &str, delimiters: [u8; 4], selector: Selector) -> Result<Header, String> {
    let tables = parse_tables(start, delimiters);
    let mut found: Vec<_> = tables.iter().flat_map(|table| candidates(table, selector)).collect();
    found.sort_by_key(|header| header.skipped);
    let mut found = found.into_iter();
    if let Some(first) = found.next() {
        // A title such as "Text" is a lone cell above a wider header.
        let is_wider = |other: &Header| {
            width(&first.names) == 1 && width(&other.names) > 1 && other.names.iter().all(is_name)
        };
        let header = found.find(is_wider).map_or(first, doubted);
        // A column that the user named identifies the header.
        return match find_earlier_header(&tables, &header).filter(|_| selector.columns().is_empty())
        {
            Some(earlier) => Err(format!(
                "the header could be {} or, further down, {}: name the one to read with `column`, \
                 or delete the rows above the header",
                listed(earlier.iter()),
                listed(header.names.iter())
            )),
            None => Ok(header),
        };
    }
    let first_rows = tables.iter().filter_map(|table| table.rows.first());
    if let Some(first) = first_rows.max_by_key(|row| row.len())
        && first.len() == 1
        && selector.columns().is_empty()
        && !(matches!(selector, Selector::Whole(_)) && first.iter().all(is_name))
        && parse_records(start, delimiters[0]).all(|row| row.len() == 1)
    {
        return Ok(single_column(first, delimiters[0]));
    }
    let rows = tables.iter().flat_map(|table| table.rows.iter().enumerate());
    let likeliest =
        rows.min_by_key(|(index, row)| (width(row) < 2, *index, usize::MAX - width(row)));
    Err(no_usable_column(likeliest.into_iter().flat_map(|(_, row)| row), selector))
}

/// Returns the first row above `header` that could be the header instead: it is as wide, and holds
/// no number or date. Under another delimiter, the row below it must be as wide too.
fn find_earlier_header<'a>(tables: &'a [Table], header: &Header) -> Option<&'a StringRecord> {
    let get_line = |row: &StringRecord| row.position().map_or(0, csv::Position::line);
    let is_value = |cell: &str| !cell.trim().is_empty() && !cell.contains(char::is_alphabetic);
    let earlier_headers = tables.iter().flat_map(|Table { delimiter, rows }| {
        rows.array_windows().filter(move |[row, next]| {
            get_line(row) < get_line(&header.names)
                && width(row) >= width(&header.names)
                && !row.iter().any(is_value)
                && !row.iter().take(1).any(|cell| cell.starts_with("sep="))
                && (*delimiter == header.delimiter || (width(row) > 1 && next.len() == row.len()))
        })
    });
    earlier_headers.map(|[row, _]| row).min_by_key(|row| (get_line(row), usize::MAX - width(row)))
}

fn has_main_column(row: &StringRecord, selector: Selector) -> bool {
    row.iter().any(|name| is_main_column(name, selector))
}

/// The rows that name a usable column. A label such as "code" does so too, in a row of data.
fn candidates(table: &Table, selector: Selector) -> impl Iterator<Item = Header> {
    let (rows, delimiter) = (&table.rows, table.delimiter);
    let found = rows.iter().enumerate().filter(move |(_, row)| has_main_column(row, selector));
    found.filter_map(move |(index, row)| {
        let header = Header { delimiter, names: row.clone(), skipped: index + 1, doubt: None };
        if rows[..index].iter().all(|above| width(above) < width(row)) {
            return Some(header);
        }
        let recurs = rows.iter().any(|other| {
            other != row && width(other) >= width(row) && has_main_column(other, selector)
        });
        (row.iter().all(is_name) && !recurs).then(|| doubted(header))
    })
}

fn doubted(header: Header) -> Header {
    let doubt = format!(
        "took {} as the header, and skipped {} row(s) above it; if the header is among those, name \
         its text column with `column`",
        listed(header.names.iter()),
        header.skipped - 1
    );
    Header { doubt: Some(doubt), ..header }
}

/// Such a file is often a list of texts with no header at all.
fn single_column(first: &StringRecord, delimiter: u8) -> Header {
    let has_header = first.iter().all(is_name);
    let choice =
        if has_header { "the header, and not as text" } else { "text, and not as a header" };
    Header {
        delimiter,
        names: if has_header { first.clone() } else { StringRecord::from(vec!["text"]) },
        skipped: has_header.into(),
        doubt: Some(format!(
            "took {} as {choice}; a first line `text` settles it",
            listed(first.iter())
        )),
    }
}

/// Up to the last cell that is not blank: spreadsheets pad a title to the table's width.
pub(super) fn width(row: &StringRecord) -> usize {
    row.len() - row.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// Whether a cell could name a column, as neither a number nor a sentence does.
fn is_name(cell: &str) -> bool {
    let cell = cell.trim();
    cell.chars().count() <= 40
        && cell.split_whitespace().count() <= 4
        && cell.parse::<f64>().is_err()
        && !cell.ends_with(['.', '!', '?', '。'])
}
