//! Places in a job file, and mistakes found at them.

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Key(String),
    Index(usize),
}

/// The way from the top of a document to one value, shown as `jobs[0].gate.max_kl`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyPath(pub Vec<Step>);

impl KeyPath {
    pub fn of(keys: &[&str]) -> Self {
        Self(keys.iter().map(|&key| Step::Key(key.to_owned())).collect())
    }

    pub fn then(&self, steps: impl IntoIterator<Item = Step>) -> Self {
        Self(self.0.iter().cloned().chain(steps).collect())
    }

    pub fn key(&self, key: &str) -> Self {
        self.then([Step::Key(key.to_owned())])
    }

    pub fn find<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(root, |value, step| match step {
            Step::Key(key) => value.get(key),
            Step::Index(index) => value.get(index),
        })
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            Step::Key(key) if depth == 0 => write!(formatter, "{key}"),
            Step::Key(key) => write!(formatter, ".{key}"),
            Step::Index(index) => write!(formatter, "[{index}]"),
        })
    }
}

#[derive(Debug)]
pub struct Mistake {
    pub path: KeyPath,
    pub message: String,
}

impl Mistake {
    pub fn at(keys: &[&str], message: impl Into<String>) -> Self {
        Self { path: KeyPath::of(keys), message: message.into() }
    }

    pub fn unknown_key(key: &str, valid: &[&str]) -> Self {
        Self::at(&[key], format!("unknown key; {}", suggest(key, valid)))
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.path.0.is_empty() { "" } else { ": " };
        write!(formatter, "{}{separator}{}", self.path, self.message)
    }
}

pub fn deserialize<T: DeserializeOwned>(value: Value) -> Result<T, Mistake> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let steps = error.path().iter().filter_map(|segment| match segment {
            Segment::Map { key } => Some(Step::Key(key.clone())),
            Segment::Seq { index } => Some(Step::Index(*index)),
            Segment::Enum { .. } | Segment::Unknown => None,
        });
        Mistake { path: KeyPath(steps.collect()), message: reword(&error.inner().to_string()) }
    })
}

/// Puts serde's messages in a job file's words. It quotes the wrong name, then the valid ones.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let (given, valid) = (quoted.next().unwrap_or_default(), quoted.collect::<Vec<_>>());
    if message.starts_with("unknown field") {
        format!("unknown key; {}", suggest(given, &valid))
    } else if message.starts_with("unknown variant") {
        format!("unknown value `{given}`; {}", suggest(given, &valid))
    } else if let Some((found, expected)) = message.rsplit_once(", expected ") {
        let expected = match expected {
            "usize" | "u32" | "u64" => "a whole number, 0 or more",
            "f32" | "f64" => "a number",
            "a boolean" => "true or false",
            name if name.starts_with("struct ") => "keys and values",
            other => other,
        };
        let found =
            found.trim_start_matches("invalid type: ").trim_start_matches("invalid value: ");
        format!("expected {expected}, found {found}")
    } else {
        message.to_owned()
    }
}

pub fn suggest(given: &str, valid: &[&str]) -> String {
    let plain = given.to_lowercase();
    let likeness = |name: &&str| strsim::jaro_winkler(&plain, name);
    match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        _ => format!("expected one of: {}", valid.join(", ")),
    }
}
