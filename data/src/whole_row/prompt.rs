//! The columns that make up a prompt, in prompt files and task files alike.

use serde_json::{Value, json};

use super::{Result, WholeRow, convert_to_text, parse_structure};
use crate::document::Conversation;
use crate::message::{get_role, normalize_messages};
use crate::row::{CONVERSATION, is_blank};

/// The main columns after those of chats and `instruction`, in order of precedence.
const TEXT_COLUMNS: &[&str] = PromptParts::MAIN_COLUMNS.split_at(4).1;
const SECOND_TEXT_COLUMNS: [&str; 6] =
    ["text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"];
const CONTEXT_COLUMNS: [&str; 5] = ["context", "passage", "document", "sentence", "text"];

/// The texts of a row's prompt. At least one of `instruction` and `text` is set.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PromptParts {
    /// The column `instruction`.
    pub instruction: Option<String>,
    /// The passage that `text` refers to.
    pub context: Option<String>,
    /// The column `prompt`, `question`, `text` or a synonym, followed by any `input`.
    pub text: Option<String>,
    /// The second text of a pair.
    pub second_text: Option<String>,
}

impl PromptParts {
    /// The columns of which a row with a prompt has at least one.
    pub const MAIN_COLUMNS: [&str; 15] = [
        "messages",
        "conversations",
        "conversation",
        "instruction",
        "prompt",
        "question",
        "query",
        "text",
        "sentence",
        "input",
        "sentence1",
        "premise",
        "question1",
        "text1",
        "text_a",
    ];

    /// Returns the instruction, the context and the text as paragraphs, then the second text.
    pub fn join_all(&self) -> String {
        let parts = [&self.instruction, &self.context, &self.text];
        let paragraphs: Vec<_> = parts.into_iter().filter_map(Option::as_deref).collect();
        let mut joined = paragraphs.join("\n\n");
        joined.extend(self.second_text.iter().flat_map(|text| ["\n", text]));
        joined
    }

    /// Returns the text with its second text or its context, if those two are the only parts.
    pub fn as_pair(&self) -> Option<(&str, &str)> {
        match (&self.instruction, &self.text, &self.context, &self.second_text) {
            (None, Some(first), Some(second), None) | (None, Some(first), None, Some(second)) => {
                Some((first, second))
            }
            _ => None,
        }
    }
}

impl WholeRow<'_> {
    /// Reads `system`, `tools`, and the messages in a chat column or in `prompt`. Roles are checked.
    pub fn read_conversation(self) -> Result<Conversation> {
        let tools = self.structure(&["tools"]).filter(|tools| !is_blank(tools));
        if tools.as_ref().is_some_and(|tools| !tools.is_array()) {
            return Err("`tools` must be a list".to_owned());
        }
        let is_chat = |_: &str, cell: &Value| get_role(&parse_structure(cell)[0]).is_some();
        let column = self.read_first(&["messages"], |_, cell| !is_blank(cell));
        let column = column.or_else(|| self.read_first(&CONVERSATION, is_chat));
        let column = column.or_else(|| {
            self.read_first(&["prompt"], |name, cell| {
                (cell.is_array() || self.0.is_untyped) && is_chat(name, cell)
            })
        });
        let mut messages = match column.map(|(name, cell)| (name, parse_structure(cell))) {
            Some((_, Value::Array(messages))) => normalize_messages(&messages)?,
            Some((name, _)) => {
                return Err(format!("`{name}` must be a list of objects with a `role`"));
            }
            None => Vec::new(),
        };
        if let Some(system) = self.read_text(&["system", "system_prompt"])? {
            let message = json!({"role": "system", "content": system});
            match messages.first().filter(|first| first["role"] == "system") {
                Some(first) if *first == message => {}
                Some(_) => return Err("`system` differs from the system message".to_owned()),
                None => messages.insert(0, message),
            }
        }
        Ok(Conversation { messages, tools })
    }

    /// Reads the prompt's texts from the columns that are still unread.
    pub fn read_prompt(self) -> Result<Option<PromptParts>> {
        let read_unread = |names: &[&str]| {
            let is_unread = |name: &str, cell: &Value| {
                !is_blank(cell) && !self.0.read_columns.borrow().contains(name)
            };
            self.read_first(names, is_unread).map(convert_to_text).transpose()
        };
        // A `prompt` that was built from the other columns already contains them.
        let read_uncovered = |names: &[&str]| {
            let is_new = |name: &str, cell: &Value| !is_blank(cell) && !self.is_covered(name, cell);
            self.read_first(names, is_new).map(convert_to_text).transpose()
        };
        let is_assembled = self.has_cell(&["prompt"]);
        let read_part =
            |names: &[&str]| if is_assembled { read_uncovered(names) } else { read_unread(names) };
        let text = read_unread(TEXT_COLUMNS)?;
        let instruction = read_part(&["instruction"])?;
        if text.is_none() && instruction.is_none() {
            return Ok(None);
        }
        let (context, input) = (read_part(&CONTEXT_COLUMNS)?, read_part(&["input"])?);
        let text = text.into_iter().chain(input).reduce(|text, input| format!("{text}\n\n{input}"));
        Ok(Some(PromptParts {
            instruction,
            context,
            text,
            second_text: read_unread(&SECOND_TEXT_COLUMNS)?,
        }))
    }
}
