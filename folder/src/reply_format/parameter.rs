//! The JSON types that a tool parameter's schema allows, however the schema spells them.
//!
//! The call parser and the call grammar both use it, so they agree on which values are unquoted.

use serde_json::Value;

/// The work allowed for one parameter: about a unit for each constant, and `SCHEMA_COST` for each
/// subschema. It ends the traversal of cyclic or exponential `$ref`s.
const MAX_COST: usize = 8192;
const SCHEMA_COST: usize = 32;
const JSON_TYPES: [&str; 7] = ["string", "integer", "number", "boolean", "null", "array", "object"];
/// Keywords that restrict a string beyond its type and its constants.
const STRING_KEYWORDS: [&str; 6] = ["pattern", "format", "minLength", "maxLength", "not", "if"];

/// What one parameter of a tool may be.
#[derive(Clone, Debug)]
pub struct ParameterType {
    types: Vec<&'static str>,
    /// The only strings allowed, if the schema lists them.
    string_constants: Option<Vec<String>>,
    has_string_constraints: bool,
}

/// The target of a `$ref` that is a JSON pointer into `root`.
pub fn resolve_schema_reference<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

fn get_type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|x| x.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

impl ParameterType {
    /// The type of the parameter `key` under a tool's `parameters` schema.
    pub fn of_parameter(parameters: &Value, key: &str) -> Self {
        let mut traversal = Traversal { root: parameters, remaining: MAX_COST };
        traversal
            .visit(parameters, Some(key))
            .unwrap_or_else(|| Self { has_string_constraints: true, ..Self::from_types(|_| true) })
    }

    /// The names of the JSON types allowed. `number` comes with `integer`.
    pub fn types(&self) -> &[&'static str] {
        &self.types
    }

    /// The only strings allowed, if the schema lists them.
    pub fn string_constants(&self) -> Option<&[String]> {
        self.string_constants.as_deref()
    }

    /// Whether it is any string or one of a list, or else null. A grammar writes such a value in
    /// the model's own string syntax, and any other as JSON.
    pub fn is_plain_string(&self) -> bool {
        matches!(self.types[..], ["string"] | ["string", "null"]) && !self.has_string_constraints
    }

    /// Whether the unquoted `text`, which parses to `json`, is that value and not a string.
    pub(super) fn prefers_literal(&self, text: &str, json: &str) -> bool {
        let Ok(value) = serde_json::from_str::<Value>(json) else { return false };
        if !self.types.contains(&"string") {
            return true;
        }
        // Templates write `true` or `True`, and `null` or `None`: `NULL` and ` 1` are strings.
        let is_canonical = matches!(value, Value::Array(_) | Value::Object(_))
            || text == json
            || matches!(text, "True" | "False" | "None");
        is_canonical
            && !value.is_string()
            && self.types.contains(&get_type_name(&value))
            && !self.string_constants.iter().flatten().any(|constant| constant == text)
    }

    fn from_types(is_allowed: impl Fn(&str) -> bool) -> Self {
        let types: Vec<_> = JSON_TYPES.into_iter().filter(|name| is_allowed(name)).collect();
        let string_constants = (!types.contains(&"string")).then(Vec::new);
        Self { types, string_constants, has_string_constraints: false }
    }

    fn from_constants(values: &[Value]) -> Self {
        let strings = values.iter().filter_map(Value::as_str).map(str::to_owned);
        Self {
            string_constants: Some(strings.collect()),
            ..Self::from_types(|name| values.iter().any(|value| get_type_name(value) == name))
        }
    }

    fn intersect(self, other: Self) -> Self {
        let types =
            Self::from_types(|name| self.types.contains(&name) && other.types.contains(&name));
        let string_constants = match (self.string_constants, other.string_constants) {
            (Some(mut first), Some(second)) => {
                let second: std::collections::HashSet<_> = second.into_iter().collect();
                first.retain(|constant| second.contains(constant));
                Some(first)
            }
            (first, second) => first.or(second),
        };
        let has_string_constraints = self.has_string_constraints || other.has_string_constraints;
        Self { string_constants, has_string_constraints, ..types }
    }

    fn union(self, other: Self) -> Self {
        let types =
            Self::from_types(|name| self.types.contains(&name) || other.types.contains(&name));
        let string_constants =
            self.string_constants.zip(other.string_constants).map(|(mut first, second)| {
                first.extend(second);
                first
            });
        let has_string_constraints = self.has_string_constraints || other.has_string_constraints;
        Self { string_constants, has_string_constraints, ..types }
    }
}

struct Traversal<'a> {
    root: &'a Value,
    remaining: usize,
}

impl Traversal<'_> {
    /// The type that `schema` allows or, with a `key`, the type that it allows for that property.
    /// `None` once `MAX_COST` is spent.
    fn visit(&mut self, schema: &Value, key: Option<&str>) -> Option<ParameterType> {
        let lists = ["enum", "type"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        let constants = lists.flatten().chain(schema.get("const")).chain(schema.get("$ref"));
        let constants_cost: usize =
            constants.map(|value| 1 + value.as_str().map_or(0, str::len) / 64).sum();
        self.remaining = self.remaining.checked_sub(SCHEMA_COST + constants_cost)?;
        let mut result = match key {
            Some(key) => {
                let property = schema["properties"].get(key);
                self.visit(property.unwrap_or(&schema["additionalProperties"]), None)?
            }
            None => read_own_keywords(schema),
        };
        if let Some(reference) = schema.get("$ref") {
            match resolve_schema_reference(self.root, reference) {
                Some(target) => result = result.intersect(self.visit(target, key)?),
                None => result.has_string_constraints = true,
            }
        }
        for part in schema["allOf"].as_array().into_iter().flatten() {
            result = result.intersect(self.visit(part, key)?);
        }
        for branches in [&schema["anyOf"], &schema["oneOf"]].into_iter().filter_map(Value::as_array)
        {
            let mut union = ParameterType::from_types(|_| false);
            for branch in branches {
                union = union.union(self.visit(branch, key)?);
            }
            result = result.intersect(union);
        }
        Some(result)
    }
}

fn read_own_keywords(schema: &Value) -> ParameterType {
    let declares = |name: &str| match &schema["type"] {
        Value::String(declared) => declared.eq_ignore_ascii_case(name),
        Value::Array(declared) => declared.iter().any(|declared| declared == name),
        _ => *schema != false,
    };
    let mut result =
        ParameterType::from_types(|name| declares(name) || name == "integer" && declares("number"));
    result.has_string_constraints = STRING_KEYWORDS.iter().any(|key| schema.get(key).is_some());
    let constants = [
        schema["enum"].as_array().map(Vec::as_slice),
        schema.get("const").map(std::slice::from_ref),
    ];
    constants
        .into_iter()
        .flatten()
        .map(ParameterType::from_constants)
        .fold(result, ParameterType::intersect)
}
