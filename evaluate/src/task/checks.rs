//! What a generated reply must do to be right.

use std::fmt;

use ortq_folder::ToolCall;
use regex::Regex;
use serde_json::{Map, Value};

/// One demand on a reply. Its reasoning is not looked at.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Check {
    /// It is one of these texts, but for white space at its ends.
    Exact(Vec<String>),
    /// It holds this text.
    Contains(String),
    /// This matches somewhere in it.
    Regex(Regex),
    /// It is JSON and nothing else, and has these keys with these values.
    Json(Map<String, Value>),
    /// It calls the tool of this name, with these arguments among others.
    ToolCall(String, Map<String, Value>),
}

impl Check {
    /// Fails with the reason if the pattern is malformed.
    pub fn regex(pattern: &str) -> Result<Self, String> {
        // The lines before the last draw the pattern.
        let cause = |error: regex::Error| error.to_string().lines().last().unwrap_or("").to_owned();
        Regex::new(pattern).map(Self::Regex).map_err(cause)
    }

    pub(super) fn holds(&self, content: &str, calls: &[ToolCall]) -> bool {
        let content = content.trim();
        match self {
            Self::Exact(answers) => answers.iter().any(|answer| answer.trim() == content),
            Self::Contains(text) => content.contains(text),
            Self::Regex(pattern) => pattern.is_match(content),
            Self::Json(wanted) => serde_json::from_str(content)
                .is_ok_and(|own: Value| has_all(wanted, |key| own.get(key))),
            Self::ToolCall(name, wanted) => calls
                .iter()
                .any(|call| call.name == *name && has_all(wanted, |key| call.arguments.get(key))),
        }
    }
}

/// Tables fill the keys that only other rows have with null, so that asks for nothing.
fn has_all<'a>(wanted: &Map<String, Value>, get: impl Fn(&str) -> Option<&'a Value>) -> bool {
    let is_same = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
    wanted
        .iter()
        .all(|(key, value)| value.is_null() || get(key).is_some_and(|own| is_same(own, value)))
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(answers) => out.write_str(&answers.join(" or ")),
            Self::Contains(text) => write!(out, "contains {text:?}"),
            Self::Regex(pattern) => write!(out, "matches {pattern}"),
            Self::Json(wanted) if wanted.is_empty() => out.write_str("valid JSON"),
            Self::Json(wanted) => write!(out, "JSON with {}", Value::from(wanted.clone())),
            Self::ToolCall(name, wanted) => {
                write!(out, "calls {name} {}", Value::from(wanted.clone()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_check_passes_one_reply_and_fails_its_neighbour() {
        let wanted = json!({"n": 2, "other": null}).as_object().unwrap().clone();
        let cases = [
            (Check::Exact(vec!["a".into(), "Paris".into()]), " Paris\n", "Paris."),
            (Check::Contains("Paris".into()), "It is Paris.", "paris"),
            (Check::regex(r"^\d+$").unwrap(), "42\n", "42 cats"),
            (Check::Json(Map::new()), "[1]", "```json\n[1]\n```"),
            (Check::Json(wanted), r#"{"n": 2.0, "m": 1}"#, r#"{"n": "2"}"#),
        ];
        for (check, right, wrong) in cases {
            assert!(check.holds(right, &[]) && !check.holds(wrong, &[]), "{check}");
        }
        assert!(Check::regex("(a").unwrap_err().contains("unclosed group"));
    }
}
