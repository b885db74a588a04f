//! OpenAI's messages, in the form that chat templates read.

use serde_json::{Map, Value};

use super::fields::Fields;
use crate::refusal::{Refusal, Result};

const KEY: &str = "messages";

/// `context` is the model's, in tokens.
pub fn read(fields: &mut Fields, context: usize) -> Result<Vec<Value>> {
    let messages: Vec<Map<String, Value>> = fields.require(KEY)?;
    if messages.is_empty() {
        return Err(Refusal::parameter(KEY, "is empty"));
    }
    if messages.len() >= context {
        return Err(Refusal::prompt_too_long(&format!("{} messages", messages.len()), context));
    }
    // The arguments of earlier calls are JSON inside a string, which the template gets parsed.
    let calls =
        messages.iter().filter_map(|message| message.get("tool_calls")?.as_array()).flatten();
    for arguments in calls.filter_map(|call| call["function"]["arguments"].as_str()) {
        fields.budget.reserve_values(arguments.as_bytes())?;
    }
    let read = |(index, message)| {
        for_template(message)
            .map_err(|problem| Refusal::parameter(&format!("{KEY}[{index}]"), problem))
    };
    messages.into_iter().enumerate().map(read).collect()
}

fn for_template(mut message: Map<String, Value>) -> std::result::Result<Value, String> {
    // Clients send an earlier answer back with all its empty fields, and templates test for keys.
    message.retain(|_, value| !value.is_null());
    if let Some(key) = ["audio", "function_call"].into_iter().find(|key| message.contains_key(*key))
    {
        return Err(format!("has `{key}`, which is not supported"));
    }
    let mut message = Value::Object(message);
    match message["role"].as_str() {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err("needs a `role`: system, developer, user, assistant or tool".to_owned()),
    }
    match &message["content"] {
        Value::String(_) => {}
        Value::Null if message["role"] == "assistant" => {}
        Value::Array(parts) => {
            let texts = parts.iter().map(text_of).collect::<std::result::Result<Vec<_>, _>>()?;
            message["content"] = texts.join("\n").into();
        }
        _ => return Err("needs a `content`: a text, or a list of parts".to_owned()),
    }
    Ok(message)
}

fn text_of(part: &Value) -> std::result::Result<&str, String> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => {
            part[kind].as_str().ok_or_else(|| format!("has a part without its `{kind}`"))
        }
        _ => Err(format!("has a part of type {}, and only text is supported", part["type"])),
    }
}
