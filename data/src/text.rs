//! Reads a byte stream as UTF-8 with `\n` line ends, a piece at a time.

use std::cell::Cell;
use std::io::{self, BufRead, Cursor, Read};
use std::rc::Rc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::row::LONGEST_ROW;

pub(crate) const PIECE_BYTES: usize = 1 << 16;

pub(crate) struct TextReader {
    source: Box<dyn Read>,
    /// Whether a piece ends with the lines that have arrived, because the writer may await results.
    is_interactive: bool,
    /// The start of a character that the last piece ended in.
    unfinished: Vec<u8>,
    piece: String,
    consumed: usize,
    line: u64,
    after_return: bool,
    finished: bool,
    /// Counted up here, and set to zero by whoever finds the end of a row.
    row_bytes: Rc<Cell<usize>>,
    row_line: u64,
}

impl TextReader {
    /// `None` if the stream is not text.
    pub fn new(
        mut source: Box<dyn Read>,
        is_interactive: bool,
        row_bytes: Rc<Cell<usize>>,
    ) -> io::Result<Option<Self>> {
        let start = read_piece(&mut source, is_interactive)?;
        let Some(encoding) = encoding(&start) else { return Ok(None) };
        // UTF-8 passes through, so that a bad byte is reported and not replaced.
        let mut source: Box<dyn Read> = Box::new(Cursor::new(start).chain(source));
        if encoding != UTF_8 {
            source =
                Box::new(DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(source));
        }
        Ok(Some(Self {
            source,
            is_interactive,
            unfinished: Vec::new(),
            piece: String::new(),
            consumed: 0,
            line: 1,
            after_return: false,
            finished: false,
            row_bytes,
            row_line: 1,
        }))
    }

    /// The unread part of the current piece; empty only at the end.
    pub fn peek(&mut self) -> io::Result<&str> {
        self.fill_buf()?;
        Ok(self.piece.get(self.consumed..).unwrap_or_default())
    }

    fn check_row_length(&mut self, added: usize) -> io::Result<()> {
        if self.row_bytes.get() == 0 {
            self.row_line = self.line;
        }
        self.row_bytes.set(self.row_bytes.get() + added);
        if self.row_bytes.get() <= LONGEST_ROW {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the row at line {} is longer than {} MB: look for an open quote, or save the data as \
             JSON Lines",
            self.row_line,
            LONGEST_ROW >> 20
        )))
    }

    fn read_next_piece(&mut self) -> io::Result<()> {
        let added = read_piece(&mut self.source, self.is_interactive)?;
        self.check_row_length(added.len())?;
        self.finished = added.is_empty();
        let bytes = [std::mem::take(&mut self.unfinished), added].concat();
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        self.unfinished = bytes[valid.len()..].to_vec();
        self.piece.clear();
        self.consumed = 0;
        for character in valid.chars() {
            match character {
                '\n' if self.after_return => {}
                '\n' | '\r' => {
                    self.piece.push('\n');
                    self.line += 1;
                }
                // Joined files have byte order marks inside, and old tools leave Ctrl-Z and NUL.
                '\u{FEFF}' | '\u{1A}' | '\0' => {}
                other => self.piece.push(other),
            }
            self.after_return = character == '\r';
        }
        if self.unfinished.is_empty() || (is_utf8(&self.unfinished) && !self.finished) {
            return Ok(());
        }
        let reason = format!("line {} is not valid UTF-8: save the file as UTF-8", self.line);
        Err(io::Error::new(io::ErrorKind::InvalidData, reason))
    }
}

impl BufRead for TextReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed >= self.piece.len() && !self.finished {
            self.read_next_piece()?;
        }
        Ok(self.piece.as_bytes().get(self.consumed..).unwrap_or_default())
    }

    fn consume(&mut self, amount: usize) {
        self.consumed += amount;
    }
}

impl Read for TextReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

fn read_piece(source: &mut dyn Read, is_interactive: bool) -> io::Result<Vec<u8>> {
    let (mut bytes, mut length) = (vec![0; PIECE_BYTES], 0);
    while length < PIECE_BYTES {
        let added = match source.read(&mut bytes[length..]) {
            Ok(0) => break,
            Ok(count) => &bytes[length..length + count],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(io::Error::other("the compressed file is cut off"));
            }
            Err(error) => return Err(error),
        };
        length += added.len();
        if is_interactive && added.iter().any(|byte| matches!(byte, b'\n' | b'\r')) {
            break;
        }
    }
    bytes.truncate(length);
    Ok(bytes)
}

/// `None` for a binary file, which zero bytes betray. But a few in valid UTF-8 are stray, and UTF-16
/// without a byte order mark has them in every other byte.
fn encoding(start: &[u8]) -> Option<&'static Encoding> {
    let (units, _) = start.as_chunks::<2>();
    if units.contains(&[0, 0]) {
        return None;
    }
    if let Some((encoding, _)) = Encoding::for_bom(start) {
        return Some(encoding);
    }
    let zeros = |side: usize| units.iter().filter(|unit| unit[side] == 0).count();
    match (zeros(0), zeros(1)) {
        (0, 0) => Some(UTF_8),
        (even, odd) if even + odd <= units.len() / 16 && is_utf8(start) => Some(UTF_8),
        (even, odd) if odd > 8 * even && odd > units.len() / 16 => Some(UTF_16LE),
        (even, odd) if even > 8 * odd && even > units.len() / 16 => Some(UTF_16BE),
        _ => None,
    }
}

/// The piece may end inside a character.
fn is_utf8(piece: &[u8]) -> bool {
    std::str::from_utf8(piece).err().is_none_or(|error| error.error_len().is_none())
}
