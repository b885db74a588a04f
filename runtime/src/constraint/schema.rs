//! Narrows a JSON Schema to the replies that a small model can finish. All stay valid under the original.

use serde_json::{Map, Value, json};

use super::simplify::simplify_schema;
use crate::{Error, Result};

/// Keywords under which closing one object could forbid what another part requires, or hide an overlap.
const COMBINING: [&str; 4] = ["allOf", "oneOf", "patternProperties", "minProperties"];

/// Keywords that do not affect validation.
pub(super) const ANNOTATIONS: [&str; 10] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
    "$id",
];
/// Keywords that map names to subschemas.
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Keywords whose value is a subschema, or a list of them.
const SCHEMA_LISTS: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties"];

/// The subschemas in the `value` of a keyword that llguidance implements.
pub(super) fn list_subschemas<'a>(keyword: &str, value: &'a Value) -> Vec<&'a Value> {
    match value {
        Value::Object(map) if SCHEMA_MAPS.contains(&keyword) => map.values().collect(),
        _ if !SCHEMA_LISTS.contains(&keyword) => Vec::new(),
        Value::Array(list) => list.iter().collect(),
        schema => vec![schema],
    }
}

pub(super) fn list_subschemas_mut<'a>(keyword: &str, value: &'a mut Value) -> Vec<&'a mut Value> {
    match (value, SCHEMA_MAPS.contains(&keyword), SCHEMA_LISTS.contains(&keyword)) {
        (Value::Object(map), true, _) => map.values_mut().collect(),
        (_, _, false) => Vec::new(),
        (Value::Array(list), ..) => list.iter_mut().collect(),
        (schema, ..) => vec![schema],
    }
}

pub(super) fn for_generation(root: &Value) -> Result<Value> {
    let mut schema = match root {
        Value::Bool(true) => Map::new(),
        Value::Object(schema) => schema.clone(),
        _ => return Err(Error::Constraint("a JSON Schema must be an object".to_owned())),
    };
    simplify_schema(&mut schema, root);
    let mut closed = schema.clone();
    if close_objects(&mut closed).is_some() {
        schema = closed;
    }
    // Free white space lets a model that is lost write nothing else. This also replaces any
    // options of the caller's, some of which waive keywords.
    let options =
        json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    schema.insert("x-guidance".to_owned(), options);
    Ok(schema.into())
}

/// An object that lists its properties gets no others, unless it asks for them. `None` if that
/// might change what the schema means.
fn close_objects(schema: &mut Map<String, Value>) -> Option<()> {
    let has = |key: &str| schema.contains_key(key);
    let is_combined = (has("properties") || has("required")) && (has("anyOf") || has("$ref"));
    if is_combined || COMBINING.into_iter().any(has) {
        return None;
    }
    let listed = schema.get("properties").and_then(Value::as_object);
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    if listed.is_some_and(|listed| {
        !listed.is_empty()
            && required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key)))
    }) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    for (keyword, value) in schema {
        let parts = list_subschemas_mut(keyword, value);
        parts.into_iter().filter_map(Value::as_object_mut).try_for_each(close_objects)?;
    }
    Some(())
}
