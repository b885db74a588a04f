//! Rewrites a chat for a template that would drop or refuse its tools, calls or system messages.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{CallFormat, CallSyntax, ReplyFormat};
use crate::chat::Chat;
use crate::error::{Error, Result};

pub(super) fn prepare(format: &ReplyFormat, chat: &Chat) -> Result<Chat> {
    let (tools, variables) = (chat.tools.clone(), chat.variables.clone());
    let mut prepared = Chat { messages: Vec::new(), tools, variables, ..*chat };
    let mut follows_result = false;
    for (number, message) in (1..).zip(&chat.messages) {
        let refuse = |problem| Error::ChatTemplate(format!("message {number} {problem}"));
        let mut message = message.as_object().cloned().ok_or_else(|| refuse("is no object"))?;
        let calls = match message.shift_remove("tool_calls") {
            Some(Value::Array(calls)) => calls.into_iter().map(with_parsed_arguments).collect(),
            None | Some(Value::Null) => Some(Vec::new()),
            Some(_) => None,
        };
        let calls: Vec<_> =
            calls.ok_or_else(|| refuse("has a tool call whose arguments are no JSON object"))?;
        let mut message = Value::Object(message);
        if message["content"].is_null() {
            message["content"] = "".into();
        }
        match format.calls {
            _ if calls.is_empty() => {}
            Some(own) if !format.template.writes_calls => append(&mut message, &write(own, &calls)),
            _ => message["tool_calls"] = calls.into(),
        }
        let is_result = message["role"] == "tool" && !format.template.offers_tools;
        if is_result {
            let text = format!("<tool_response>\n{}\n</tool_response>", text_of(&message));
            match prepared.messages.last_mut().filter(|_| follows_result) {
                Some(earlier) => append(earlier, &text),
                None => prepared.push("user", &text),
            }
        } else {
            prepared.messages.push(message);
        }
        follows_result = is_result;
    }
    if format.template.has_single_system_limit {
        merge_system_messages(&mut prepared.messages);
    }
    if format.template.has_single_call_limit {
        prepared.messages = split_parallel_calls(prepared.messages);
    }
    if !format.template.offers_tools
        && let Some(tools) = prepared.tools.take()
        && let Some(first) = prepared.messages.first_mut()
    {
        // Not in a system turn of its own, which some templates refuse.
        append(first, &describe(&tools));
    }
    Ok(prepared)
}

/// Joins all system messages, in order, into one at the start.
fn merge_system_messages(messages: &mut Vec<Value>) {
    let system_messages: Vec<_> =
        messages.extract_if(.., |message| message["role"] == "system").collect();
    let mut system_messages = system_messages.into_iter();
    if let Some(mut merged) = system_messages.next() {
        system_messages.for_each(|message| append(&mut merged, &text_of(&message)));
        messages.insert(0, merged);
    }
}

/// Gives each call its own assistant message, followed by its result: the one with its id, or else
/// the next in order.
fn split_parallel_calls(messages: Vec<Value>) -> Vec<Value> {
    let (mut messages, mut output) = (messages.into_iter().peekable(), Vec::new());
    while let Some(mut message) = messages.next() {
        let calls = match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                output.push(message);
                continue;
            }
        };
        let mut results: Vec<_> =
            std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")).collect();
        let indices: HashMap<_, _> =
            calls.iter().map(|call| call["id"].as_str()).zip(0..).collect();
        results.sort_by_key(|result| {
            indices.get(&result["tool_call_id"].as_str()).copied().unwrap_or(usize::MAX)
        });
        let mut results = results.into_iter();
        for call in &calls {
            message["tool_calls"] = json!([call]);
            output
                .push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            output.extend(results.next());
        }
        output.extend(results);
    }
    output
}

/// Clients send arguments as a text of JSON, and templates expect an object.
fn with_parsed_arguments(mut call: Value) -> Option<Value> {
    let arguments = call.get_mut("function")?.get_mut("arguments")?;
    match arguments.as_str().map(str::trim) {
        Some("") => *arguments = json!({}),
        Some(text) => *arguments = serde_json::from_str(text).ok()?,
        None => {}
    }
    arguments.is_object().then_some(call)
}

fn text_of(message: &Value) -> String {
    let text = |value: &Value| match value.as_str().or(value["text"].as_str()) {
        Some(text) => text.to_owned(),
        None => value.to_string(),
    };
    match &message["content"] {
        Value::Array(parts) => parts.iter().map(text).collect::<Vec<_>>().join("\n"),
        other => text(other),
    }
}

fn append(message: &mut Value, more: &str) {
    match &mut message["content"] {
        Value::Array(parts) => parts.push(json!({"type": "text", "text": more})),
        Value::String(text) if text.is_empty() => more.clone_into(text),
        Value::String(text) => text.extend(["\n\n", more]),
        other => *other = format!("{other}\n\n{more}").into(),
    }
}

fn describe(tools: &Value) -> String {
    let lines: Vec<_> = tools.as_array().into_iter().flatten().map(Value::to_string).collect();
    format!(
        "These tools are at hand:\n{}\nTo use one, reply in this form:\n<tool_call>\n\
         {{\"name\": \"its name\", \"arguments\": {{\"a parameter\": \"its value\"}}}}\n</tool_call>",
        lines.join("\n")
    )
}

/// Only the syntaxes of the models whose templates do not write calls themselves.
fn write(CallFormat { open, syntax, close }: CallFormat, calls: &[Value]) -> String {
    let one = |call: &Value| {
        let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
        if syntax != CallSyntax::Python {
            return format!("{{\"name\": {name}, \"arguments\": {arguments}}}");
        }
        let pairs = arguments.as_object().into_iter().flatten();
        let pairs: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        format!("{}({})", name.as_str().unwrap_or_default(), pairs.join(", "))
    };
    let calls = calls.iter().map(one);
    match syntax {
        CallSyntax::JsonList | CallSyntax::Python => {
            format!("{open}[{}]{close}", calls.collect::<Vec<_>>().join(", "))
        }
        _ => calls.map(|call| format!("{open}\n{call}\n{close}")).collect::<Vec<_>>().join("\n"),
    }
}
