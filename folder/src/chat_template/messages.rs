//! Messages in the form that a template expects, whichever client's form they came in.

use serde_json::{Value, json};

use crate::error::{Error, Result};

/// The keys under which clients give an assistant's reasoning. Most templates read the first.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Content that comes as parts stays so for a template that reads parts. For any other it becomes one
/// text with a line for each part, since such a template would fail, skip it or print the list.
pub(super) fn prepare(
    messages: &[Value],
    render: impl Fn(Vec<Value>) -> Result<String>,
) -> Result<Vec<Value>> {
    let mut messages: Vec<_> = messages.iter().map(normalized).collect();
    let mut parted = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let texts = text_parts(message).map_err(|kind| {
            let number = index + 1;
            Error::ChatTemplate(format!(
                "message {number} has a part of type {kind}; only text is read"
            ))
        })?;
        parted.extend(texts.map(|texts| (index, texts)));
    }
    if parted.is_empty() {
        return Ok(messages);
    }
    let as_parts = |texts: &[String]| -> Value {
        texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
    };

    // A printed list would have the marks' line breaks escaped.
    let (mut trial, mut marks) = (messages.clone(), Vec::new());
    for (index, texts) in &parted {
        let first = marks.len();
        marks.extend((first..first + texts.len()).map(|number| format!("part\n{number}.")));
        trial[*index]["content"] = as_parts(&marks[first..]);
    }
    let reads_parts = !marks.is_empty()
        && render(trial).is_ok_and(|text| marks.iter().all(|mark| text.contains(mark)));
    for (index, texts) in parted {
        messages[index]["content"] =
            if reads_parts { as_parts(&texts) } else { texts.join("\n").into() };
    }
    Ok(messages)
}

/// As transformers gives it to a template: without null values, and with reasoning under each name.
fn normalized(message: &Value) -> Value {
    let Some(mut message) = message.as_object().cloned() else { return message.clone() };
    message.retain(|_, value| !value.is_null());
    if let Some(reasoning) = REASONING.iter().find_map(|key| message.get(*key)).cloned() {
        let own = std::mem::take(&mut message);
        message.insert("thinking".into(), reasoning.clone());
        message.extend(own);
        message.insert("reasoning_content".into(), reasoning);
    }
    message.into()
}

/// `None` if the content is not a list of parts. The error is the kind of a part that is not text.
fn text_parts(message: &Value) -> Result<Option<Vec<String>>, String> {
    let Some(parts) = message["content"].as_array() else { return Ok(None) };
    // A tool's result may be any list.
    let is_result = matches!(message["role"].as_str(), Some("tool" | "ipython"));
    if is_result && (parts.is_empty() || parts.iter().any(|part| part["type"] != "text")) {
        return Ok(None);
    }
    let text = |part: &Value| match (part["type"].as_str(), part.as_str().or(part["text"].as_str()))
    {
        (None | Some("text" | "input_text" | "output_text"), Some(text)) => Ok(text.to_owned()),
        (Some("text"), None) => Err("\"text\" with no \"text\"".to_owned()),
        (kind, _) => {
            let first_key = || Some(part.as_object()?.keys().next()?.as_str());
            Err(format!("{:?}", kind.or_else(first_key).unwrap_or("unknown")))
        }
    };
    parts.iter().map(text).collect::<Result<_, _>>().map(Some)
}
