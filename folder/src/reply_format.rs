//! How a model marks reasoning and tool calls in its replies, told from its chat template.

mod calls;
mod effort;
mod features;
mod history;
mod literal;
mod parameter;
mod parser;

use serde_json::{Map, Value};

use self::features::TemplateFeatures;
pub use self::parameter::{ParameterType, resolve_schema_reference};
pub use self::parser::{ReplyParser, ReplyPart};
use crate::chat::Chat;
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// What opens and what closes reasoning.
const REASONING: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>thought", "<channel|>"]];

/// What opens and closes a string in [`CallSyntax::Gemma`].
pub const GEMMA_QUOTE: &str = "<|\"|>";

/// Also the format that is taught to a model whose template knows no tools.
const HERMES: CallFormat = CallFormat::new("<tool_call>", CallSyntax::Json, "</tool_call>");

/// Each format after the text that gives it away, the more particular first.
const CALL_FORMATS: [(&str, CallFormat); 8] = [
    ("<parameter=", CallFormat::new("<tool_call>", CallSyntax::Xml, "</tool_call>")),
    ("<|tool_call>", CallFormat::new("<|tool_call>", CallSyntax::Gemma, "<tool_call|>")),
    ("[ARGS]", CallFormat::new("[TOOL_CALLS]", CallSyntax::NameThenJson, "")),
    ("[TOOL_CALLS]", CallFormat::new("[TOOL_CALLS]", CallSyntax::JsonList, "")),
    (
        "<|tool_call_start|>",
        CallFormat::new("<|tool_call_start|>", CallSyntax::Python, "<|tool_call_end|>"),
    ),
    ("<|tool_call|>", CallFormat::new("<|tool_call|>", CallSyntax::JsonList, "")),
    ("<tool_call>", HERMES),
    ("<|python_tag|>", CallFormat::new("<|python_tag|>", CallSyntax::BareJson, "")),
];

/// The marks in a model's replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplyFormat {
    /// `None` if the template offers tools, but calls them in a way that is not known here.
    pub calls: Option<CallFormat>,
    /// What opens and what closes reasoning, if the template has any.
    pub reasoning: Option<[&'static str; 2]>,
    template: TemplateFeatures,
}

/// How tool calls are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallFormat {
    /// What comes before a call, or a list of calls.
    pub open: &'static str,
    /// What is between the markers.
    pub syntax: CallSyntax,
    /// What comes after. If empty, calls run to the reply's end.
    pub close: &'static str,
}

/// What stands between the markers of a [`CallFormat`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallSyntax {
    /// `{"name": "f", "arguments": {...}}`: Qwen 2.5 and 3, Granite 4, SmolLM3.
    Json,
    /// A JSON list of those: Granite 3, Mistral.
    JsonList,
    /// `{"name": "f", "parameters": {...}}` as the whole reply, the marker being optional: Llama 3.
    BareJson,
    /// `f[ARGS]{...}`: Ministral 3.
    NameThenJson,
    /// `<function=f><parameter=key>value</parameter></function>`: Qwen 3.5.
    Xml,
    /// `[f(key="value")]`: LFM2.
    Python,
    /// `call:f{key:<|"|>value<|"|>}`: Gemma 4.
    Gemma,
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// The values of its parameters.
    pub arguments: Map<String, Value>,
    /// The same as JSON text, in which integers beyond 64 bits keep their digits.
    pub arguments_json: String,
}

impl CallFormat {
    const fn new(open: &'static str, syntax: CallSyntax, close: &'static str) -> Self {
        Self { open, syntax, close }
    }
}

impl ReplyFormat {
    /// Some templates never write a call, so the vocabulary is asked where they do not tell.
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let source = tokenizer.template_source();
        let find = |has: &dyn Fn(&str) -> bool| CALL_FORMATS.iter().find(|(sign, _)| has(sign));
        let known = find(&|sign| source.contains(sign))
            .or_else(|| find(&|sign| tokenizer.token_id(sign).is_some()));
        let template = TemplateFeatures::detect(tokenizer);
        Self {
            calls: if template.offers_tools { known.map(|known| known.1) } else { Some(HERMES) },
            reasoning: REASONING.into_iter().find(|[_, close]| source.contains(close)),
            template,
        }
    }

    /// A chat in OpenAI's form, as this model's template needs it. Where the template would leave
    /// out the tools, earlier calls or their results, they are written into the messages. System messages
    /// are merged, and parallel calls split, where it takes only one.
    pub fn prepare(&self, chat: &Chat) -> Result<Chat> {
        if self.calls.is_none() && chat.tools.is_some() {
            let reason = "it has the model call tools in a format that ortq cannot read";
            return Err(Error::ChatTemplate(reason.to_owned()));
        }
        history::prepare(self, chat)
    }

    /// Whether the reply to this rendered prompt starts inside its reasoning.
    pub fn is_reasoning_after(&self, prompt: &str) -> bool {
        self.reasoning.is_some_and(|[open, _]| prompt.trim_end().ends_with(open))
    }
}

/// The name and the parameters' schema of a tool, with or without OpenAI's `function` wrapper.
pub fn tool_signature(tool: &Value) -> Option<(&str, &Value)> {
    let function = tool.get("function").unwrap_or(tool);
    Some((function["name"].as_str()?, &function["parameters"]))
}

/// Whether this token delimits reasoning or a tool call in some model's replies.
pub(crate) fn is_reply_marker(token: &str) -> bool {
    let call_markers =
        CALL_FORMATS.iter().flat_map(|(sign, format)| [*sign, format.open, format.close]);
    let mut markers =
        call_markers.chain(REASONING.into_iter().flatten()).chain([GEMMA_QUOTE, "[CALL_ID]"]);
    markers.any(|marker| marker.starts_with(token))
}

#[cfg(test)]
mod tests;
