//! Rewrites keywords that llguidance refuses, where an equivalent that it accepts exists.

use std::collections::HashSet;

use ortq_folder::resolve_schema_reference;
use serde_json::{Map, Value};

use super::schema::{ANNOTATIONS, list_subschemas_mut};

/// The largest `f64` below 2^63. llguidance converts bounds to `f64`, and then to `i64`.
const MAX_BOUND: i64 = i64::MAX - 1023;
/// The search for a discriminator reads this many of a branch's required keys, and tries this many.
const MAX_REQUIRED_KEYS: usize = 256;
const MAX_DISCRIMINATORS: usize = 3;
/// JSON Schema's formats. Any other, such as OpenAPI's `binary`, is an annotation.
const STANDARD_FORMATS: [&str; 19] = [
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "idn-email",
    "idn-hostname",
    "ipv4",
    "ipv6",
    "iri",
    "iri-reference",
    "json-pointer",
    "regex",
    "relative-json-pointer",
    "time",
    "uri",
    "uri-reference",
    "uri-template",
    "uuid",
];

/// Simplifies `schema` and its subschemas. `root` resolves their `$ref`s.
pub(super) fn simplify_schema(schema: &mut Map<String, Value>, root: &Value) {
    let vacuous: Vec<_> =
        schema.keys().filter(|keyword| is_vacuous(keyword, schema)).cloned().collect();
    schema.retain(|keyword, _| !vacuous.contains(keyword));
    for (keyword, sign) in
        [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)]
    {
        if let Some(bound) = schema.get_mut(keyword)
            && bound.as_f64().is_some_and(|bound| bound * sign as f64 > MAX_BOUND as f64)
        {
            *bound = (sign * MAX_BOUND).into();
        }
    }
    let branches = schema.get("oneOf").and_then(Value::as_array);
    if !schema.contains_key("anyOf")
        && branches.is_some_and(|branches| are_disjoint(branches, root))
        && let Some(branches) = schema.shift_remove("oneOf")
    {
        schema.insert("anyOf".to_owned(), branches);
    }
    for (keyword, value) in schema {
        for child in
            list_subschemas_mut(keyword, value).into_iter().filter_map(Value::as_object_mut)
        {
            simplify_schema(child, root);
        }
    }
}

/// Whether every instance satisfies this keyword of `schema`.
fn is_vacuous(keyword: &str, schema: &Map<String, Value>) -> bool {
    let value = &schema[keyword];
    let has = |keyword: &str| schema.contains_key(keyword);
    let accepts_all = |value: &Value, implied_type: Option<&str>| {
        *value == true
            || value.as_object().is_some_and(|keywords| {
                keywords.iter().all(|(keyword, value)| match keyword.as_str() {
                    "type" => implied_type.is_some_and(|name| value == name),
                    "minLength" => *value == 0,
                    keyword => ANNOTATIONS.contains(&keyword),
                })
            })
    };
    let requires_no_match =
        schema.get("minContains").is_some_and(|count| *count == 0) && !has("maxContains");
    match keyword {
        "propertyNames" => accepts_all(value, Some("string")),
        "unevaluatedProperties" | "unevaluatedItems" => accepts_all(value, None),
        "uniqueItems" | "not" => *value == false,
        "minProperties" => *value == 0,
        "dependencies" | "dependentRequired" | "dependentSchemas" => {
            value.as_object().is_some_and(|map| {
                map.values().all(|entry| {
                    accepts_all(entry, None) || entry.as_array().is_some_and(Vec::is_empty)
                })
            })
        }
        "if" => !has("then") && !has("else"),
        "then" | "else" => !has("if"),
        "contains" => requires_no_match,
        "minContains" | "maxContains" => !has("contains") || requires_no_match,
        "format" => value.as_str().is_some_and(|name| !STANDARD_FORMATS.contains(&name)),
        "deprecated" | "$vocabulary" => true,
        _ => false,
    }
}

/// Whether the branches are distinct constants, or objects with a discriminator of distinct constants.
fn are_disjoint(branches: &[Value], root: &Value) -> bool {
    let branches: Vec<_> = branches.iter().map(|branch| dereference(branch, root)).collect();
    let is_discriminator = |key: &Value| {
        let properties = branches.iter().map(|branch| {
            let is_required =
                branch["type"] == "object" && branch["required"].as_array()?.contains(key);
            is_required.then_some(dereference(&branch["properties"][key.as_str()?], root))
        });
        properties
            .collect::<Option<Vec<_>>>()
            .is_some_and(|properties| have_distinct_constants(&properties))
    };
    let Some(first) = branches.first() else { return false };
    let required = first["required"].as_array().into_iter().flatten().take(MAX_REQUIRED_KEYS);
    let candidates = required.filter(|key| {
        let property = dereference(&first["properties"][key.as_str().unwrap_or_default()], root);
        property.get("const").or(property.get("enum")).is_some()
    });
    have_distinct_constants(&branches) || candidates.take(MAX_DISCRIMINATORS).any(is_discriminator)
}

fn dereference<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    resolve_schema_reference(root, &schema["$ref"]).unwrap_or(schema)
}

fn have_distinct_constants(schemas: &[&Value]) -> bool {
    let mut seen = HashSet::new();
    let mut insert = |constant: &Value| match constant {
        Value::Array(_) | Value::Object(_) => false,
        // 1 equals 1.0, and 0 equals -0.
        Value::Number(number) => seen.insert(format!("{:?}", number.as_f64().map(|x| x + 0.0))),
        scalar => seen.insert(scalar.to_string()),
    };
    schemas.iter().all(|schema| match (schema.get("const"), schema["enum"].as_array()) {
        (Some(constant), _) => insert(constant),
        (None, Some(constants)) => constants.iter().all(&mut insert),
        (None, None) => schema["type"] == "null" && insert(&Value::Null),
    })
}
