//! The JSON Schema of job files, derived from the types that read them.

use ortq_quantize::Transforms;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::job::Job;

/// The JSON Schema of job files, for editors.
pub fn job_schema() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let ship = settings.clone().into_generator().subschema_for::<super::ShipLimits>();
    let derived = settings.into_generator().into_root_schema_for::<Job>().to_value();
    let mut job = as_written(&derived);
    let transforms = &mut job["properties"]["transforms"]["properties"];
    for &(alias, key) in Transforms::ALIASES {
        transforms[alias] = transforms[key].clone();
    }
    let mut keys = job["properties"].clone();
    keys["version"] = json!({"const": 1});
    keys["output"] = json!({"type": "string", "description": "The output folder."});
    keys["ship"] = ship.to_value();
    keys["defaults"] = json!({"$ref": "#/definitions/job"});
    keys["jobs"] = json!({"type": "array", "minItems": 1, "items": {"$ref": "#/definitions/job"}});
    for (key, value) in job["properties"].as_object().into_iter().flatten() {
        let reference = format!("#/definitions/job/properties/{key}");
        keys[key] =
            json!({"$ref": reference, "description": value["description"].as_str().unwrap_or(key)});
    }
    json!({
        "$schema": derived["$schema"],
        "title": "ortq job file",
        "type": "object",
        "properties": keys,
        "patternProperties": {"^x-": {"description": "Ignored: a place for anchors."}},
        "additionalProperties": false,
        "definitions": {"job": job},
    })
}

/// A file may leave any key out or empty, give a list for one value, and one value for a list.
fn as_written(schema: &Value) -> Value {
    let mut written = if let Some(properties) = schema["properties"].as_object() {
        let mut keys: Value =
            properties.iter().map(|(key, inner)| (key, as_written(inner))).collect();
        keys["<<"] = json!({"description": "Merges the keys of an anchor."});
        json!({"type": ["object", "null"], "properties": keys, "additionalProperties": false})
    } else {
        let mut one = schema.get("items").unwrap_or(schema).clone();
        if let Some(one) = one.as_object_mut() {
            one.retain(|key, _| key != "description" && key != "default");
        }
        json!({"anyOf": [one, {"type": "array", "items": one}, {"type": "null"}]})
    };
    if let Some(description) = schema.get("description") {
        written["description"] = description.clone();
    }
    written
}
