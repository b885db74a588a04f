//! From one entry of a job file to the jobs it stands for: defaults laid under it, lists expanded.

use ortq_quantize::Transforms;
use serde_json::{Map, Value};

use super::keys::{KeyPath, Mistake};

pub const MAX_JOBS: usize = 1000;
/// The keys of all jobs together, as JSON. Each job holds a copy of its defaults.
pub const MAX_JOBS_BYTES: usize = 16 << 20;

/// One combination of an entry's lists.
#[derive(Clone)]
pub struct Variant {
    pub keys: Map<String, Value>,
    /// Each key that held several values, with the one chosen here.
    pub choices: Vec<(String, Value)>,
}

/// Lays `over` on `base`: maps merge key by key, an empty value clears the key, and anything else
/// replaces it.
pub fn overlay(base: &mut Map<String, Value>, over: &Map<String, Value>) {
    for (key, value) in over {
        match value {
            Value::Null => drop(base.shift_remove(key)),
            Value::Object(inner) => {
                let mut merged =
                    base.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
                overlay(
                    &mut merged,
                    &if key == "transforms" { unaliased(inner) } else { inner.clone() },
                );
                base.insert(key.clone(), merged.into());
            }
            other => drop(base.insert(key.clone(), other.clone())),
        }
    }
}

/// So that a key under one of its names replaces the same key under the other.
fn unaliased(transforms: &Map<String, Value>) -> Map<String, Value> {
    let rename = |(name, value): (&String, &Value)| {
        let alias = Transforms::ALIASES
            .iter()
            .find(|(alias, key)| alias == name && !transforms.contains_key(*key));
        (alias.map_or(name.clone(), |(_, key)| (*key).to_owned()), value.clone())
    };
    transforms.iter().map(rename).collect()
}

/// Makes one variant for each combination of values. `shape` is a job of defaults, which tells the
/// keys that are lists by nature: those stay whole, and take a single value as a list of one.
pub fn expand(
    keys: &Map<String, Value>,
    shape: &Value,
    path: &KeyPath,
) -> Result<Vec<Variant>, Mistake> {
    let mut variants = vec![Variant { keys: Map::new(), choices: Vec::new() }];
    let mut bytes = 0;
    for (key, value) in keys {
        let path = path.key(key);
        let options = options(key, value, &shape[key], &path)?;
        if variants.len() * options.len() > MAX_JOBS {
            return Err(Mistake {
                path,
                message: format!("the lists make more than {MAX_JOBS} jobs"),
            });
        }
        let added: usize = options.iter().map(|(value, _)| value.to_string().len()).sum();
        bytes = bytes * options.len() + added * variants.len();
        if bytes > MAX_JOBS_BYTES {
            return Err(too_large(path));
        }
        let combine = |variant: Variant| {
            options.iter().map(move |(value, choices)| {
                let mut variant = variant.clone();
                variant.keys.insert(key.clone(), value.clone());
                variant.choices.extend_from_slice(choices);
                variant
            })
        };
        variants = variants.into_iter().flat_map(combine).collect();
    }
    Ok(variants)
}

pub fn too_large(path: KeyPath) -> Mistake {
    Mistake {
        path,
        message: format!(
            "the jobs' keys are together over the limit of {} MB",
            MAX_JOBS_BYTES >> 20
        ),
    }
}

type Choices = Vec<(String, Value)>;

fn options(
    key: &str,
    value: &Value,
    shape: &Value,
    path: &KeyPath,
) -> Result<Vec<(Value, Choices)>, Mistake> {
    Ok(match (value, shape) {
        (Value::Object(inner), Value::Object(_)) => expand(inner, shape, path)?
            .into_iter()
            .map(|variant| (variant.keys.into(), variant.choices))
            .collect(),
        (Value::String(_) | Value::Object(_), Value::Array(_)) => {
            vec![(vec![value.clone()].into(), Vec::new())]
        }
        (Value::Array(_), Value::Array(_)) => vec![(value.clone(), Vec::new())],
        (Value::Array(values), _) if values.is_empty() => {
            return Err(Mistake {
                path: path.clone(),
                message: "an empty list makes no jobs".into(),
            });
        }
        (Value::Array(values), _) => {
            let choice = |one: &Value| (values.len() > 1).then(|| (key.to_owned(), one.clone()));
            values.iter().map(|one| (one.clone(), Vec::from_iter(choice(one)))).collect()
        }
        _ => vec![(value.clone(), Vec::new())],
    })
}
