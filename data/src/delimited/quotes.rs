//! Tells quotes that enclose a cell from quotes that are part of its text.
//!
//! Spreadsheets and pandas quote the cells of a TSV as they do a CSV's. Most other programs never
//! quote them, so a cell may begin with a quote that closes nothing. A CSV parser would run on from
//! there to the next quote, and merge every row in between.

use std::io::{self, BufRead, Cursor, Read};
use std::ops::Range;

/// A cell that takes in this many lines which look like rows is taken to be those rows.
const MOST_ROWS_IN_A_CELL: u64 = 1000;

/// A table's text, in which every quote means what it does to a CSV parser. Lines keep their numbers.
pub(super) struct Requoted<R> {
    source: R,
    delimiter: char,
    /// Lines that were read in search of a closing quote, of which `given` bytes have been given out.
    ahead: String,
    given: usize,
    /// The number of the next line to give out.
    line: u64,
    ready: Cursor<String>,
    has_literal_quotes: bool,
    /// The first line with a quoted cell that could as well be several rows.
    pub doubtful_line: Option<u64>,
    /// The line at which the text ends early because its quotes make no sense, and why.
    pub fault: Option<(u64, String)>,
}

/// How a line ends.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Complete,
    InQuotes,
    /// A cell went on after the quote that closed it.
    Stray,
}

impl<R: BufRead> Requoted<R> {
    pub fn new(source: R, delimiter: u8) -> Self {
        Self {
            source,
            delimiter: delimiter.into(),
            ahead: String::new(),
            given: 0,
            line: 1,
            ready: Cursor::default(),
            has_literal_quotes: false,
            doubtful_line: None,
            fault: None,
        }
    }

    /// Empty only at the end.
    fn next_record(&mut self) -> io::Result<String> {
        if self.given > self.ahead.len() / 2 {
            self.ahead.drain(..self.given);
            self.given = 0;
        }
        let Some(first) = self.line_at(self.given)? else { return Ok(String::new()) };
        let (is_tsv, tabs) = (self.delimiter == '\t', |line: &str| line.matches('\t').count());
        let first_tabs = tabs(&self.ahead[first.clone()]);
        let mut ending = self.ending(&self.ahead[first.clone()], false);
        let (mut end, mut lines, mut could_be_rows) = (first.end, 1, is_tsv);
        while ending == Ending::InQuotes
            && !(could_be_rows && first_tabs > 0 && lines == MOST_ROWS_IN_A_CELL)
            && let Some(next) = self.line_at(end)?
        {
            (end, lines) = (next.end, lines + 1);
            let line = &self.ahead[next];
            could_be_rows &= line.trim().is_empty() || tabs(line) == first_tabs;
            ending = self.ending(line, true);
        }
        let is_literal = match ending {
            Ending::Complete if lines > 1 && could_be_rows => {
                if !self.has_literal_quotes {
                    self.doubtful_line.get_or_insert(self.line);
                }
                self.has_literal_quotes
            }
            Ending::Complete => false,
            _ if could_be_rows => true,
            Ending::Stray if lines == 1 => false,
            Ending::InQuotes => return Ok(self.end_early("and never closed")),
            Ending::Stray => {
                let last = self.line + lines - 1;
                return Ok(self.end_early(&format!("that closes inside a cell on line {last}")));
            }
        };
        if is_literal {
            (end, lines, self.has_literal_quotes) = (first.end, 1, true);
        }
        (self.given, self.line) = (end, self.line + lines);
        let record = &self.ahead[first.start..end];
        Ok(if is_literal { quoted(record) } else { record.to_owned() })
    }

    /// The line that starts at this byte of `ahead`, read if need be.
    fn line_at(&mut self, start: usize) -> io::Result<Option<Range<usize>>> {
        if start == self.ahead.len() {
            self.source.read_line(&mut self.ahead)?;
        }
        Ok(self.ahead[start..].split_inclusive('\n').next().map(|line| start..start + line.len()))
    }

    fn end_early(&mut self, fault: &str) -> String {
        let remedy = "a cell that holds quotes needs quotes round it, and its own doubled";
        self.fault = Some((self.line, format!("a quote is opened {fault}: {remedy}")));
        String::new()
    }

    fn ending(&self, mut rest: &str, mut is_quoted: bool) -> Ending {
        loop {
            if !is_quoted && let Some(inside) = rest.strip_prefix('"') {
                (rest, is_quoted) = (inside, true);
            }
            if is_quoted {
                let Some((_, after)) = rest.split_once('"') else { return Ending::InQuotes };
                if let Some(inside) = after.strip_prefix('"') {
                    rest = inside;
                    continue;
                }
                rest = after;
            }
            let (cell, next) = rest
                .split_once(self.delimiter)
                .map_or((rest, None), |(cell, next)| (cell, Some(next)));
            if is_quoted && !cell.trim().is_empty() {
                return Ending::Stray;
            }
            let Some(next) = next else { return Ending::Complete };
            (rest, is_quoted) = (next, false);
        }
    }
}

impl<R: BufRead> Read for Requoted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() && self.fault.is_none() {
            self.ready = Cursor::new(self.next_record()?);
        }
        self.ready.read(buffer)
    }
}

/// One line of a TSV, with each cell in quotes.
fn quoted(line: &str) -> String {
    let cells = line.trim_end_matches('\n').replace('"', "\"\"").replace('\t', "\"\t\"");
    format!("\"{cells}\"\n")
}
