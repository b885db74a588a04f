//! Values written as Python writes them: `json.dumps` for transformers' `tojson` filter, and `str`.

use std::ops::Range;

use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Error, ErrorKind};
use serde_json::Value as Json;

const WIDEST_INDENT: usize = 64;
const DEEPEST_VALUE: usize = 128;

pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// The positions from `start` to `end` in a text or list. Negative ones count from its end.
pub(super) fn span(length: usize, start: Option<i64>, end: Option<i64>) -> Range<usize> {
    let position = |index: i64| {
        let distance = usize::try_from(index.unsigned_abs()).unwrap_or(usize::MAX);
        if index < 0 { length.saturating_sub(distance) } else { distance }
    };
    start.map_or(0, position)..end.map_or(length, position).min(length)
}

struct Style {
    ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let invalid = |reason: String| invalid(format!("tojson: {reason}"));
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(WIDEST_INDENT)),
    });
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ascii = options
        .get::<Option<Value>>("ensure_ascii")?
        .or(ensure_ascii)
        .is_some_and(|flag| flag.is_true());
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    if value.is_undefined() {
        return Err(invalid("the value is undefined".into()));
    }
    let json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    Ok(Style { ascii, indent, item_separator, key_separator, sort_keys }.dump(&json, 0))
}

impl Style {
    fn dump(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::String(text) => self.quote(text),
            Json::Number(number) if number.is_f64() => {
                number.as_f64().map(float_repr).unwrap_or_default()
            }
            Json::Array(items) => {
                self.enclose('[', items.iter().map(|item| self.dump(item, depth + 1)), ']', depth)
            }
            Json::Object(map) => {
                let mut entries: Vec<_> = map.iter().collect();
                if self.sort_keys {
                    entries.sort_by_key(|(key, _)| *key);
                }
                let entries = entries.iter();
                let items = entries.map(|(key, item)| {
                    self.quote(key) + &self.key_separator + &self.dump(item, depth + 1)
                });
                self.enclose('{', items, '}', depth)
            }
            other => other.to_string(),
        }
    }

    fn enclose(
        &self,
        open: char,
        items: impl Iterator<Item = String>,
        close: char,
        depth: usize,
    ) -> String {
        let line = |depth| {
            self.indent
                .as_ref()
                .map(|indent| format!("\n{}", indent.repeat(depth)))
                .unwrap_or_default()
        };
        let items: Vec<_> = items.map(|item| line(depth + 1) + &item).collect();
        let last_line = if items.is_empty() { String::new() } else { line(depth) };
        format!("{open}{}{last_line}{close}", items.join(&self.item_separator))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let escape = |unit: u16| {
            if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") }
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

pub(super) fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value, 0),
        _ => value.to_string(),
    }
}

/// minijinja's own form differs only in its floats.
pub(super) fn repr(value: &Value, depth: usize) -> String {
    let join = |item: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(item).collect::<Vec<_>>().join(", ")
    };
    let inner = |item: &Value| repr(item, depth + 1);
    match value.kind() {
        _ if depth > DEEPEST_VALUE => "...".into(),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map(float_repr).unwrap_or_default()
        }
        ValueKind::Seq if !value.is_tuple() => format!("[{}]", join(&|item| inner(&item))),
        ValueKind::Map => {
            let entry = |key: Value| {
                format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", join(&entry))
        }
        _ => format!("{value:?}"),
    }
}

/// Rust's `{:?}` turns to an exponent at the same sizes as Python, which signs it and pads it to two digits.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
