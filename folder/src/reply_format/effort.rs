//! Maps OpenAI's `reasoning_effort` to the variables that a chat template reads.

use serde_json::Value;

use super::ReplyFormat;
use crate::chat::Chat;
use crate::error::Result;
use crate::tokenizer::Tokenizer;

const LEVEL_VARIABLE: &str = "reasoning_effort";
const BOOLEAN_SWITCHES: [&str; 5] =
    ["enable_thinking", "thinking", "enable_reasoning", "reasoning", "think"];

impl ReplyFormat {
    /// Sets the template variable that gives `chat` this `effort`. Returns `false` if the template
    /// has none that does, or if `chat` already sets it to another value.
    ///
    /// A template with only a switch takes `none` and `medium`.
    pub fn apply_reasoning_effort(
        &self,
        tokenizer: &Tokenizer,
        chat: &mut Chat,
        effort: &str,
    ) -> Result<bool> {
        let prompt = tokenizer.render_chat(chat)?;
        let source = tokenizer.template_source();
        let changes_prompt = |name: &str, values: [Value; 2]| {
            let render_with = |value| {
                let mut chat = chat.clone();
                chat.variables.insert(name.to_owned(), value);
                tokenizer.render_chat(&chat).ok()
            };
            source.contains(name)
                && matches!(values.map(render_with), [Some(first), Some(second)] if first != second)
        };
        let is_known_level = matches!(effort, "low" | "medium" | "high")
            || ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{effort}{quote}")));
        let is_level = is_known_level
            && ["high", "low"]
                .into_iter()
                .any(|other| changes_prompt(LEVEL_VARIABLE, [effort.into(), other.into()]));
        let is_enabled = effort != "none";
        let mut assignments: Vec<(&str, Value)> = BOOLEAN_SWITCHES
            .into_iter()
            .filter(|name| changes_prompt(name, [false.into(), true.into()]))
            .map(|name| (name, is_enabled.into()))
            .collect();
        if is_level {
            assignments.push((LEVEL_VARIABLE, effort.into()));
        } else if is_enabled && effort != "medium" {
            return Ok(false);
        } else if assignments.is_empty() {
            let may_reason = source.contains(LEVEL_VARIABLE)
                || self.reasoning.is_some_and(|[_, close]| !prompt.trim_end().ends_with(close));
            return Ok(if is_enabled { self.is_reasoning_after(&prompt) } else { !may_reason });
        }
        let mut assignments = assignments.into_iter();
        Ok(assignments
            .all(|(name, value)| *chat.variables.entry(name).or_insert(value.clone()) == value))
    }
}
