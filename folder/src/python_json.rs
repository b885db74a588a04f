//! JSON as Python's `json` module writes and reads it, which is more than the standard allows.
//!
//! A number that is not finite becomes `{"__float__": "Infinity"}`, as transformers 5 stores it, so
//! both spellings are one value, and a file that we write back is standard JSON.

use serde::de::DeserializeOwned;
use serde_json::Value;

const FLOAT_TAG: &str = "__float__";
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&standard(text)))
}

/// `NaN`, `Infinity` or `-Infinity`, if the value stands for one of them.
pub(crate) fn not_finite(value: &Value) -> Option<&str> {
    let name = value.as_object().filter(|tagged| tagged.len() == 1)?.get(FLOAT_TAG)?.as_str()?;
    NOT_FINITE.contains(&name).then_some(name)
}

fn standard(mut text: &str) -> String {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    let mut result = String::with_capacity(text.len());
    while let Some(start) = text.find(|c| c == '"' || is_bare(c)) {
        result.push_str(&text[..start]);
        text = &text[start..];
        if let Some(inside) = text.strip_prefix('"') {
            result.push('"');
            text = copy_string(inside, &mut result);
            continue;
        }
        let word;
        (word, text) = text.split_at(text.find(|c| !is_bare(c)).unwrap_or(text.len()));
        match not_finite_name(word) {
            Some(name) => result.push_str(&format!(r#"{{"{FLOAT_TAG}":"{name}"}}"#)),
            None => result.push_str(word),
        }
    }
    result + text
}

fn not_finite_name(word: &str) -> Option<&str> {
    let overflows =
        word.ends_with(|c: char| c.is_ascii_digit()) && word.parse().is_ok_and(f64::is_infinite);
    match word {
        _ if NOT_FINITE.contains(&word) => Some(word),
        _ if overflows => Some(if word.starts_with('-') { "-Infinity" } else { "Infinity" }),
        _ => None,
    }
}

/// Copies up to the closing quote, and returns what follows it. Half a surrogate pair becomes U+FFFD.
fn copy_string<'a>(mut text: &'a str, result: &mut String) -> &'a str {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    while let Some(stop) = text.find(['"', '\\']) {
        result.push_str(&text[..stop]);
        text = &text[stop..];
        if let Some(rest) = text.strip_prefix('"') {
            result.push('"');
            return rest;
        }
        let (length, is_whole) = match (unit(text), text.get(6..).and_then(unit)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, true),
            (Some(0xd800..0xe000), _) => (6, false),
            _ => (text.chars().take(2).map(char::len_utf8).sum(), true),
        };
        result.push_str(if is_whole { &text[..length] } else { "\\ufffd" });
        text = &text[length..];
    }
    result.push_str(text);
    ""
}
