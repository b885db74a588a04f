//! The grammar of tool calls, in each syntax.

use ortq_folder::{CallFormat, CallSyntax, GEMMA_QUOTE, ParameterType, tool_signature};
use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, any_of, text};
use super::schema::ANNOTATIONS;
use super::simplify::simplify_schema;
use crate::{Error, Result};

const XML_VALUE_END: &str = "\n</parameter>\n";
/// A parameter's name, where the schema lists none.
const ANY_KEY: &str = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/";

pub(super) fn calls(
    lark: &mut Lark,
    format: CallFormat,
    tools: &[Value],
    several: bool,
    is_optional: bool,
) -> Result<String> {
    let each = tools.iter().map(|tool| {
        let (name, parameters) =
            tool_signature(tool).ok_or_else(|| refuse("a tool has no name"))?;
        call(lark, format.syntax, name, &arguments_schema(parameters)?)
    });
    let call = any_of(each.collect::<Result<Vec<_>>>()?);
    let call = lark.rule(&call);
    let (open, close) = (lark.marker(format.open)?, lark.marker(format.close)?);
    let more = |again: String| if several { format!("({again})*") } else { String::new() };
    let after_open = match format.syntax {
        CallSyntax::BareJson if is_optional => return Ok(format!("({call} | /[^{{](?s:.*)/)")),
        CallSyntax::BareJson => return Ok(call),
        CallSyntax::JsonList | CallSyntax::Python => {
            format!("\"[\" {call} {} \"]\" {close}", more(format!("\", \" {call}")))
        }
        CallSyntax::Json | CallSyntax::Xml => {
            let body = format!("\"\\n\" {call} \"\\n\" {close}");
            format!("{body} {}", more(format!("\"\\n\" {open} {body}")))
        }
        _ => format!("{call} {close} {}", more(format!("{open} {call} {close}"))),
    };
    Ok(match is_optional {
        true => format!("({ANY_TEXT} | {} {after_open})", lark.any_text_until(format.open)?),
        false => format!("({open} {after_open})"),
    })
}

/// A tool that declares no parameters takes none.
fn arguments_schema(parameters: &Value) -> Result<Value> {
    let mut schema = if parameters.is_null() { json!({}) } else { parameters.clone() };
    let keys = schema.as_object_mut().ok_or_else(|| refuse("a tool's parameters are no object"))?;
    simplify_schema(keys, parameters);
    if keys.get("properties").and_then(Value::as_object).is_none_or(|own| own.is_empty())
        && keys
            .keys()
            .all(|key| key == "properties" || key == "type" || ANNOTATIONS.contains(&key.as_str()))
    {
        keys.insert("additionalProperties".to_owned(), false.into());
    }
    keys.insert("type".to_owned(), "object".into());
    Ok(schema)
}

fn call(lark: &mut Lark, syntax: CallSyntax, name: &str, schema: &Value) -> Result<String> {
    let in_json = |key: &str| text(&format!("{{\"name\": {}, \"{key}\": ", Value::from(name)));
    let between = |lark: &mut Lark, start: String, separator, end| {
        let pairs = pairs(lark, syntax, schema, separator)?;
        Ok(format!("{} {pairs} {}", text(&start), text(end)))
    };
    match syntax {
        CallSyntax::Json | CallSyntax::JsonList => {
            Ok(format!("{} {} \"}}\"", in_json("arguments"), lark.json(schema)?))
        }
        CallSyntax::BareJson => {
            Ok(format!("{} {} \"}}\"", in_json("parameters"), lark.json(schema)?))
        }
        CallSyntax::NameThenJson => {
            Ok(format!("{} {} {}", text(name), lark.marker("[ARGS]")?, lark.json(schema)?))
        }
        CallSyntax::Xml => between(lark, format!("<function={name}>\n"), "", "</function>"),
        CallSyntax::Python => between(lark, format!("{name}("), ", ", ")"),
        CallSyntax::Gemma => between(lark, format!("call:{name}{{"), ",", "}"),
        _ => Err(refuse("this model's tool calls have no grammar")),
    }
}

/// The parameters in the schema's order, each required one and any of the others.
fn pairs(lark: &mut Lark, syntax: CallSyntax, schema: &Value, separator: &str) -> Result<String> {
    let understood =
        ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
    let keywords = schema.as_object().into_iter().flat_map(|keys| keys.keys());
    if let Some(other) = keywords
        .map(String::as_str)
        .find(|key| !understood.contains(key) && !ANNOTATIONS.contains(key))
    {
        return Err(refuse(&format!(
            "this model's calls cannot be held to `{other}` round the parameters"
        )));
    }
    if schema["properties"].as_object().is_none_or(|properties| properties.is_empty())
        && schema["additionalProperties"] == true
    {
        let pair = pair(lark, syntax, None, schema)?;
        let pair = lark.rule(&pair);
        return Ok(format!("({pair} ({} {pair})*)?", text(separator)));
    }
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    // What may follow when no pair has been written yet, and when one has.
    let (mut first, mut later) = (String::new(), String::new());
    for (key, _) in schema["properties"].as_object().into_iter().flatten().rev() {
        let pair = pair(lark, syntax, Some(key), schema)?;
        let (pair, separator) = (lark.rule(&pair), text(separator));
        (first, later) = match required.iter().any(|name| name == key) {
            true => (format!("{pair} {later}"), format!("{separator} {pair} {later}")),
            false if first.is_empty() => (format!("{pair}?"), format!("({separator} {pair})?")),
            false => {
                (format!("{pair} {later} | {first}"), format!("({separator} {pair})? {later}"))
            }
        };
        (first, later) = (lark.rule(&first), lark.rule(&later));
    }
    Ok(first)
}

/// The parameter `key` of the schema `root`, or any parameter. A plain string is written in the
/// syntax's own way, and all else as JSON.
fn pair(lark: &mut Lark, syntax: CallSyntax, key: Option<&str>, root: &Value) -> Result<String> {
    let parameter = ParameterType::of_parameter(root, key.unwrap_or_default());
    let end = if syntax == CallSyntax::Xml { XML_VALUE_END } else { "" };
    let value = if parameter.is_plain_string() && syntax != CallSyntax::Python {
        let [open, close] = if syntax == CallSyntax::Xml { ["", end] } else { [GEMMA_QUOTE; 2] };
        let rest = match parameter.string_constants() {
            Some(constants) => format!("{} {}", lark.any_constant(constants)?, lark.marker(close)?),
            None => lark.any_text_until(close)?,
        };
        let string = format!("{} {rest}", lark.marker(open)?);
        // In XML, any text includes the spelling of null.
        let includes_null = syntax == CallSyntax::Xml && parameter.string_constants().is_none();
        let needs_null = parameter.types().contains(&"null") && !includes_null;
        any_of([string].into_iter().chain(needs_null.then(|| format!("\"null\" {}", text(end)))))
    } else {
        let property = key.map(|key| &root["properties"][key]).filter(|schema| schema.is_object());
        let mut property = property.cloned().unwrap_or_else(|| json!({}));
        if property.to_string().contains("\"$ref\"") {
            for shared in ["$defs", "definitions"].into_iter().filter(|key| root.get(key).is_some())
            {
                property[shared] = root[shared].clone();
            }
        }
        format!("{} {}", lark.json(&property)?, text(end))
    };
    let [before, after] = match syntax {
        CallSyntax::Xml => ["<parameter=", ">\n"],
        CallSyntax::Python => ["", "="],
        _ => ["", ":"],
    };
    Ok(match key {
        Some(key) => format!("{} {value}", text(&format!("{before}{key}{after}"))),
        None => format!("{} {ANY_KEY} {} {value}", text(before), text(after)),
    })
}

fn refuse(reason: &str) -> Error {
    Error::Constraint(reason.to_owned())
}
