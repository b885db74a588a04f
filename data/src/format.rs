//! Determines a text stream's format from its file name, or else from its first lines.

use std::path::Path;
use std::str::FromStr;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::delimited;
use crate::row::{is_main_column, listed};
use crate::selector::Selector;

const SEARCHED_LINES: usize = 5;

/// The format of a text stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Plain text.
    Lines,
    /// One JSON value per line.
    JsonLines,
    /// A JSON list of rows, or concatenated JSON values.
    Json,
    /// A table with a header. A comma is the preferred delimiter.
    Csv,
    /// A table with a header. A tab is the preferred delimiter.
    Tsv,
}

impl Format {
    /// The names that [`FromStr`] accepts.
    pub const NAMES: [&str; 5] = ["lines", "jsonl", "json", "csv", "tsv"];
}

impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "lines" => Ok(Self::Lines),
            "jsonl" | "ndjson" => Ok(Self::JsonLines),
            "json" => Ok(Self::Json),
            "csv" => Ok(Self::Csv),
            "tsv" => Ok(Self::Tsv),
            _ => Err(format!("format {name:?} is not one of {}", Self::NAMES.join(", "))),
        }
    }
}

/// Returns the lower-case extension, ignoring a final `.gz`.
pub(crate) fn get_extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

/// Detects the format of a stream that begins with `start`. The error describes an ambiguity.
///
/// Calibration text may be source code or JSON that is meant as text, so it is read as rows only
/// if it names a main column. Under [`Selector::Whole`], anything that has the syntax of rows is.
pub(crate) fn detect_format(
    extension: &str,
    start: &str,
    selector: Selector,
) -> Result<Format, String> {
    let expects_rows = matches!(selector, Selector::Whole(_));
    let first_line = start.trim_start().lines().next().unwrap_or_default().trim();
    let named_format = extension.parse().ok();
    if first_line.starts_with("```") && (expects_rows || named_format.is_some()) {
        return Err("it begins with a Markdown code fence: remove the fence lines".to_owned());
    }
    match named_format {
        Some(Format::JsonLines) if matches!(first_line, "[" | "{" | "[{") => {
            return Ok(Format::Json);
        }
        Some(format) => return Ok(format),
        None => {}
    }
    if let Some(format) = detect_json(start, first_line, selector)? {
        return Ok(format);
    }
    if let Some(format) = delimited::detect_table(start, selector) {
        return Ok(format);
    }
    if expects_rows && is_main_column(first_line, selector) && start.trim() != first_line {
        let name = listed([first_line].into_iter());
        return Err(format!("the first line, {name}, could be a table's header or a text"));
    }
    Ok(Format::Lines)
}

fn detect_json(
    start: &str,
    first_line: &str,
    selector: Selector,
) -> Result<Option<Format>, String> {
    let expects_rows = matches!(selector, Selector::Whole(_));
    if !first_line.starts_with(['{', '[']) {
        // The JSON reader reports a title or a comment above the rows.
        let is_json_row = |line: &str| {
            let row = serde_json::from_str::<Map<String, Value>>(line);
            row.is_ok_and(|row| row.keys().any(|name| is_main_column(name, selector)))
        };
        let has_rows = expects_rows && start.lines().take(SEARCHED_LINES).any(is_json_row);
        return Ok(has_rows.then_some(Format::JsonLines));
    }
    let is_row = |value: &Value| {
        let has_main_column = |name: &String| expects_rows || is_main_column(name, selector);
        value.as_object().is_some_and(|row| row.keys().any(has_main_column))
    };
    Ok(match serde_json::from_str::<Value>(first_line) {
        Ok(Value::Array(items)) if expects_rows && items.first().is_some_and(Value::is_string) => {
            match (items.len(), start.trim() == first_line) {
                (2, true) => {
                    return Err("a list of two strings could be one pair or two texts".to_owned());
                }
                (_, true) => Some(Format::Json),
                (_, false) => Some(Format::JsonLines),
            }
        }
        Ok(value) if is_row(&value) || is_row(&value[0]) => Some(Format::JsonLines),
        Ok(value) => (expects_rows && value[0].is_array()).then_some(Format::Json),
        // The first value is indented, or longer than `start`.
        Err(error) if error.is_eof() => {
            let mut values = serde_json::Deserializer::from_str(start).into_iter::<IgnoredAny>();
            let is_json = values.next().is_some_and(|value| value.err().is_none_or(|e| e.is_eof()));
            let mut keys = start.split("\":").filter_map(|text| text.rsplit('"').next());
            let has_rows = expects_rows || keys.any(|key| is_main_column(key, selector));
            (is_json && has_rows).then_some(Format::Json)
        }
        // The JSON reader reports the syntax error.
        Err(_) => {
            let opens_object = first_line.starts_with("{\"") || first_line.starts_with("{'");
            (expects_rows && opens_object).then_some(Format::JsonLines)
        }
    })
}
