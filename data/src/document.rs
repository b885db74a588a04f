//! What one row holds: a text or a conversation.

use serde_json::{Value, json};

/// What one row holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Document {
    /// Text that a model reads as it is.
    Text(String),
    /// A chat, which a model reads through its chat template.
    Conversation(Conversation),
}

/// A chat, in the form that Hugging Face chat templates expect.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// The turns in order. Each is an object whose `role` and `content` are strings.
    pub messages: Vec<Value>,
    /// The list of tools that the assistant may call, if the row has one.
    pub tools: Option<Value>,
}

impl Conversation {
    /// Whether the user spoke last, so that the assistant's turn comes next.
    pub fn awaits_reply(&self) -> bool {
        self.messages.last().is_some_and(|message| message["role"] == "user")
    }

    fn turns(&self) -> impl Iterator<Item = (&str, String)> {
        self.messages.iter().map(|message| {
            let mut content = message["content"].as_str().unwrap_or_default().to_owned();
            if let Some(calls) = message.get("tool_calls") {
                content += &calls.to_string();
            }
            (message["role"].as_str().unwrap_or_default(), content)
        })
    }

    /// The turns as `User: ...` and `Assistant: ...` paragraphs, for a model with no template.
    pub fn plain_text(&self) -> String {
        let turns = self.turns().map(|(role, content)| {
            let mut letters = role.chars();
            let initial: String = letters.next().into_iter().flat_map(char::to_uppercase).collect();
            format!("{initial}{}: {content}", letters.as_str())
        });
        turns.collect::<Vec<_>>().join("\n\n")
    }

    /// The same text as strictly alternating turns of a user and the assistant.
    pub fn alternating(&self) -> Vec<Value> {
        let mut merged = vec![("user", String::new())];
        for (role, content) in self.turns() {
            let role = if role == "assistant" { "assistant" } else { "user" };
            match merged.last_mut() {
                Some((last, text)) if *last == role => {
                    *text += if text.is_empty() { "" } else { "\n\n" };
                    *text += &content;
                }
                _ => merged.push((role, content)),
            }
        }
        merged.into_iter().map(|(role, text)| json!({"role": role, "content": text})).collect()
    }
}
