//! A conversation, before a template writes it out.

use serde_json::{Map, Value, json};

/// A conversation in transformers' form.
#[derive(Clone, Debug)]
pub struct Chat {
    /// Objects with `role` and `content`, and whatever else the template reads, such as `tool_calls`.
    /// A content is a text, or a list of parts such as `{"type": "text", "text": "Hello"}`.
    pub messages: Vec<Value>,
    /// The JSON schemas of the tools on offer.
    pub tools: Option<Value>,
    /// End with the header of the assistant's turn. On by default.
    pub add_generation_prompt: bool,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Default for Chat {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            tools: None,
            add_generation_prompt: true,
            variables: Map::new(),
        }
    }
}

impl Chat {
    /// Appends a message of `system`, `user`, `assistant` or `tool`.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({"role": role, "content": content}));
    }
}
