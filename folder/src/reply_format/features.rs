//! What a chat template can render, detected by rendering sample chats.

use serde_json::{Value, json};

use crate::chat::Chat;
use crate::tokenizer::Tokenizer;

const BACKSLASH_ARGUMENT: &str = r"first\argument";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TemplateFeatures {
    pub offers_tools: bool,
    pub writes_calls: bool,
    /// It renders one call in an assistant message, and fails on or drops a second.
    pub has_single_call_limit: bool,
    /// It renders a leading system message, and fails on or drops any other.
    pub has_single_system_limit: bool,
    /// It writes a string argument without escaping it.
    pub has_verbatim_strings: bool,
}

impl TemplateFeatures {
    pub fn detect(tokenizer: &Tokenizer) -> Self {
        let renders = |chat: &Chat, expected: &str| {
            tokenizer.render_chat(chat).is_ok_and(|text| text.contains(expected))
        };
        let renders_last_system = |roles: &[&str]| {
            let mut chat = Chat::default();
            roles.iter().for_each(|role| chat.push(role, "Hello"));
            chat.push("system", "the last instruction");
            chat.push("user", "Hello");
            renders(&chat, "the last instruction")
        };
        let offers_tools = tokenizer.check_tools(&build_tool_chat(&[])).is_ok();
        Self {
            offers_tools,
            writes_calls: offers_tools && tokenizer.template_source().contains("tool_calls"),
            has_single_call_limit: renders(&build_tool_chat(&["marker"]), "marker")
                && !renders(&build_tool_chat(&["other", "marker"]), "marker"),
            has_single_system_limit: renders_last_system(&[])
                && !(renders_last_system(&["system"])
                    && renders_last_system(&["system", "user", "assistant"])),
            has_verbatim_strings: renders(
                &build_tool_chat(&[BACKSLASH_ARGUMENT]),
                BACKSLASH_ARGUMENT,
            ),
        }
    }
}

/// A chat that offers one tool, with a call and a result for each of `arguments`.
fn build_tool_chat(arguments: &[&str]) -> Chat {
    let parameters = json!({
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}},
        "required": ["key"],
    });
    let function = json!({"name": "find", "description": "Finds", "parameters": parameters});
    let tools = Some(json!([{"type": "function", "function": function}]));
    let mut chat = Chat { tools, ..Chat::default() };
    chat.push("user", "Hello");
    // Mistral's templates require ids of nine characters.
    let ids = (0..arguments.len()).map(|index| format!("{index:09}"));
    let calls = ids.clone().zip(arguments).map(|(id, argument)| {
        let function = json!({"name": "find", "arguments": {"key": argument}});
        json!({"id": id, "type": "function", "function": function})
    });
    if !arguments.is_empty() {
        let calls: Value = calls.collect();
        chat.messages.push(json!({"role": "assistant", "content": "", "tool_calls": calls}));
    }
    chat.messages.extend(ids.map(|id| json!({"role": "tool", "tool_call_id": id, "content": "1"})));
    chat
}
