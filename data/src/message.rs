//! Normalizes chat messages, in OpenAI's, transformers' or ShareGPT's form, for a chat template.

use serde_json::{Map, Value, json};

use crate::row::{field, is_blank, listed, same_name};

/// Roles that only some chat templates define. They are passed on unchanged.
const TEMPLATE_ROLES: [&str; 9] = [
    "ipython",
    "environment",
    "tool_response",
    "tool_results",
    "available_tools",
    "document",
    "documents",
    "control",
    "context",
];
const ROLE_KEYS: [&str; 2] = ["role", "from"];
const CONTENT_KEYS: [&str; 3] = ["content", "value", "text"];

pub(crate) fn get_role(message: &Value) -> Option<&str> {
    field(message.as_object()?, &ROLE_KEYS).filter(|role| !is_blank(role))?.as_str()
}

/// Returns the messages, each with a valid `role` and a non-null `content`.
pub(crate) fn normalize_messages(messages: &[Value]) -> Result<Vec<Value>, String> {
    let normalize = |(message, number)| {
        normalize_message(message).map_err(|reason| format!("message {number} {reason}"))
    };
    messages.iter().zip(1_usize..).map(normalize).collect()
}

fn normalize_message(message: &Value) -> Result<Value, String> {
    let (Some(fields), Some(role)) = (message.as_object(), get_role(message)) else {
        return Err("has no \"role\" or \"from\"".to_owned());
    };
    let has_calls = ["tool_calls", "function_call"].iter().any(|key| fields.contains_key(*key));
    let content = match field(fields, &CONTENT_KEYS) {
        Some(Value::Null) => "".into(),
        Some(content) => content.clone(),
        None if has_calls => "".into(),
        None => return Err("has no text in \"content\" or \"value\"".to_owned()),
    };
    let mut normalized = Map::new();
    normalized.insert("role".to_owned(), normalize_role(role)?.into());
    normalized.insert("content".to_owned(), content);
    // Parquet fills absent fields with nulls, which templates treat as present.
    for (key, value) in fields.iter().filter(|(_, value)| !is_blank(value)) {
        if key == "function_call" {
            normalized
                .entry("tool_calls")
                .or_insert(json!([{"type": "function", "function": value}]));
        } else if !ROLE_KEYS.iter().chain(&CONTENT_KEYS).any(|name| same_name(name, key)) {
            normalized.insert(key.clone(), value.clone());
        }
    }
    if let Some(Value::Array(calls)) = normalized.get_mut("tool_calls") {
        calls.iter_mut().for_each(parse_arguments);
    }
    Ok(normalized.into())
}

/// A template prints an unknown role as it is, or omits the message, so a typo would go unnoticed.
fn normalize_role(role: &str) -> Result<&str, String> {
    let role = role.trim();
    match role.to_lowercase().as_str() {
        "system" | "developer" => Ok("system"),
        "user" | "human" | "prompter" => Ok("user"),
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" | "ai" | "bing" | "bard"
        | "function_call" => Ok("assistant"),
        "tool" | "function" | "observation" | "function_response" => Ok("tool"),
        // Granite appends attributes to a role, as in `document {"document_id": "1"}`.
        _ if TEMPLATE_ROLES.contains(&role.split(' ').next().unwrap_or_default()) => Ok(role),
        _ => Err(format!(
            "has the role {}; expected system, developer, user, assistant or tool",
            listed([role].into_iter())
        )),
    }
}

/// OpenAI's `arguments` is a JSON string, which a template would encode a second time.
fn parse_arguments(call: &mut Value) {
    let pointer = if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
    if let Some(arguments) = call.pointer_mut(pointer)
        && let Some(Ok(object @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str)
    {
        *arguments = object;
    }
}
