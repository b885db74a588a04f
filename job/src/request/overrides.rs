//! One job from the keys that a job file would hold, as a command line gives them.

use serde::de::{self, Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::job::Job;
use super::keys::{KeyPath, Mistake};
use super::matrix;
use crate::error::{Error, Result};
use crate::yaml;

impl Job {
    /// The job with these keys of a job file, where null leaves a key at its default. Each of
    /// `assignments`, such as `gate.tokens=1024`, then sets one key to a YAML value.
    pub fn from_keys(keys: &Value, assignments: &[String]) -> Result<Self> {
        let mut merged = Map::new();
        let assigned = assignments.iter().map(|assignment| parse_assignment(assignment));
        for layer in [Ok(keys.clone())].into_iter().chain(assigned) {
            let layer = layer?;
            let layer = layer.as_object().ok_or_else(|| Error::usage("a job is a map of keys"))?;
            matrix::overlay(&mut merged, layer);
        }
        let refuse = |mistake: Mistake| Error::usage(mistake.to_string());
        let variants = matrix::expand(&merged, &Job::shape().into(), &KeyPath::default());
        match variants.map_err(refuse)?.as_slice() {
            [only] => Job::from_variant(only.keys.clone()).map_err(refuse),
            _ => Err(Error::usage(
                "a list of values makes several jobs; put them in a file for `ortq run`",
            )),
        }
    }
}

impl<'de> Deserialize<'de> for Job {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_keys(&Value::deserialize(deserializer)?, &[]).map_err(de::Error::custom)
    }
}

/// `a.b=c` as `{a: {b: c}}`.
fn parse_assignment(assignment: &str) -> Result<Value> {
    let refuse = |why: &str| Error::usage(format!("--set {assignment}: {why}"));
    let (path, value) = assignment.split_once('=').ok_or_else(|| refuse("expected KEY=VALUE"))?;
    let value = yaml::parse(value).map_err(|why| refuse(&why))?;
    Ok(path.trim().rsplitn(4, '.').fold(value, |inner, key| json!({key: inner})))
}
