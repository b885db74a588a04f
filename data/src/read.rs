//! Tells each file's format, and hands it to that format's reader.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::rc::Rc;

use flate2::read::MultiGzDecoder;

use crate::error::{Error, Result};
use crate::format::{Format, detect_format, get_extension};
use crate::origin::Origin;
use crate::place::{Place, Position};
use crate::selector::Selector;
use crate::sink::Sink;
use crate::text::{PIECE_BYTES, TextReader};
use crate::visitor::{Item, Visitor};
use crate::{delimited, json};

/// A folder of like files would repeat one warning for each.
const MOST_WARNINGS: usize = 3;

/// Streams every file of `origin` to `visitor`, and returns warnings for the user.
///
/// A file in a format that has no reader is an error if it is named alone, and a warning otherwise.
pub fn read(origin: &Origin, selector: Selector, visitor: &mut dyn Visitor) -> Result<Vec<String>> {
    let (mut skipped, mut warnings) = (Vec::new(), Vec::new());
    for file in origin.files()? {
        let mut sink = Sink::new(&file, selector, visitor);
        match read_file(&mut sink) {
            Err(error @ Error::Unsupported { .. }) if !origin.is_one_file() => skipped.push(error),
            other => other?,
        }
        warnings.extend(sink.finish());
    }
    if warnings.len() > MOST_WARNINGS {
        let more = warnings.drain(MOST_WARNINGS..).len();
        warnings.push(format!("{origin} has {more} more such warning(s)"));
    }
    let skipped = skipped.first().map(|first| {
        format!("skipped {} file(s) in a format that cannot be read; {first}", skipped.len())
    });
    Ok(skipped.into_iter().chain(warnings).collect())
}

/// Signatures of files that people pass as data, with what to do about each.
const FOREIGN_FORMATS: [(&[u8], &str); 9] = [
    (b"PK\x03\x04", "a zip archive or an Office file: unpack it, or save it as CSV or text"),
    (b"\xD0\xCF\x11\xE0", "an Office file: save it as CSV or text"),
    (b"\x28\xB5\x2F\xFD", "compressed with zstd: unpack it, or use gzip"),
    (b"\xFD7zXZ", "compressed with xz: unpack it, or use gzip"),
    (b"BZh91AY", "compressed with bzip2: unpack it, or use gzip"),
    (b"ARROW1", "an Arrow file: save it as Parquet"),
    (b"\xFF\xFF\xFF\xFF", "an Arrow stream: save it as Parquet"),
    (b"%PDF-", "a PDF: save it as text"),
    (b"version https://git-lfs", "a Git LFS pointer: fetch the data with `git lfs pull`"),
];

pub(crate) fn read_file(sink: &mut Sink) -> Result<()> {
    let file = File::open(sink.path).map_err(|error| sink.error(error))?;
    let is_pipe = !file.metadata().is_ok_and(|metadata| metadata.is_file());
    let mut file = BufReader::with_capacity(PIECE_BYTES, file);
    #[cfg(feature = "parquet")]
    if !is_pipe && is_parquet(file.fill_buf().map_err(|error| sink.error(error))?, sink.path) {
        return crate::parquet::read(file.into_inner(), sink);
    }
    // An unreadable path, such as a directory, fails here.
    file.fill_buf().map_err(|error| sink.error(error))?;
    read_stream(Box::new(file), is_pipe, sink)
}

fn is_parquet(start: &[u8], path: &Path) -> bool {
    start.starts_with(b"PAR1") || (get_extension(path) == "parquet" && !start.is_empty())
}

pub(crate) fn read_stream(source: Box<dyn Read>, is_pipe: bool, sink: &mut Sink) -> Result<()> {
    let mut source = BufReader::with_capacity(PIECE_BYTES, source);
    let start = source.fill_buf().map_err(|error| sink.error(error))?;
    let unsupported = |kind| Error::Unsupported { path: sink.path.to_owned(), kind };
    if let Some((_, kind)) = FOREIGN_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(unsupported(kind));
    }
    if is_parquet(start, sink.path) {
        return Err(unsupported(if cfg!(feature = "parquet") {
            "Parquet, which cannot be read from a pipe: give the file's path"
        } else {
            "Parquet, which the edge build cannot read: save it as JSON Lines or CSV"
        }));
    }
    let (bytes, is_interactive): (Box<dyn Read>, _) = match start {
        [0x1F, 0x8B, ..] => (Box::new(MultiGzDecoder::new(source)), false),
        _ => (Box::new(source), is_pipe && sink.stream_options.is_some()),
    };
    let text = TextReader::new(bytes, is_interactive, Rc::clone(&sink.row_bytes));
    let Some(mut text) = text.map_err(|error| sink.error(error))? else {
        return Err(unsupported("binary: expected text, JSON, JSON Lines, CSV, TSV or Parquet"));
    };
    let start = text.peek().map_err(|error| sink.error(error))?;
    if sink.path.ends_with("state.json") && start.contains("\"_data_files\"") {
        return Err(sink.error(
            "this folder is from `save_to_disk`, whose Arrow files cannot be read: convert it with \
             `datasets.load_from_disk(FOLDER).to_parquet(\"rows.parquet\")`",
        ));
    }
    let format = match sink.stream_options.and_then(|options| options.format) {
        Some(format) => format,
        None => detect_format(&get_extension(sink.path), start, sink.selector)
            .map_err(|reason| sink.error(reason))?,
    };
    match (format, sink.stream_options) {
        (Format::JsonLines, _) => json::read_lines(text, sink),
        (Format::Json, _) => json::read(text, sink),
        (Format::Csv, _) => delimited::read(text, delimited::CSV, sink),
        (Format::Tsv, _) => delimited::read(text, delimited::TSV, sink),
        (Format::Lines, Some(options)) => read_lines(text, options.keeps_blank_lines, sink),
        (Format::Lines, None) => read_text(text, sink),
    }
}

fn read_lines(text: TextReader, keeps_blank_lines: bool, sink: &mut Sink) -> Result<()> {
    for (line, number) in text.lines().zip(1..) {
        let line = line.map_err(|error| sink.error(error))?;
        if keeps_blank_lines || !line.trim().is_empty() {
            sink.row(&line.into(), Position::Line(number))?;
        }
    }
    Ok(())
}

fn read_text(mut text: TextReader, sink: &mut Sink) -> Result<()> {
    let place = Place { path: sink.path, position: Position::Line(1) };
    while !sink.visitor.has_enough_text() {
        let piece = text.peek().map_err(|error| sink.error(error))?;
        if piece.is_empty() {
            break;
        }
        let length = piece.len();
        sink.visitor.visit(Item::Text(piece), place);
        text.consume(length);
        sink.advance()?;
    }
    sink.visitor.visit(Item::EndOfText, place);
    Ok(())
}
