//! Splits a reply into reasoning, content and tool calls, as its text comes.

use std::sync::Arc;

use serde_json::Value;

use super::calls::CallContext;
use super::{CallFormat, CallSyntax, ReplyFormat, ToolCall, calls, tool_signature};
use crate::text_stream::{certain_length, find_stop_string};

/// A stretch of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// One whole call.
    Call(ToolCall),
}

/// Parses one reply. However the text is cut into pieces, the parts join to the same result.
/// What looks like a call but cannot be read as one stays content.
#[derive(Clone)]
pub struct ReplyParser {
    reasoning: Option<[&'static str; 2]>,
    /// `None` if no tools are on offer.
    calls: Option<CallFormat>,
    context: CallContext,
    state: State,
    held: String,
    /// The white space after a marker belongs to the marker.
    follows_marker: bool,
    /// Closing markers of the current call that have been tried, and did not end it.
    rejected_close_count: usize,
    stop_strings: Arc<[String]>,
    /// Content that may be the start of a stop string.
    pending_content: String,
    is_stopped: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    MayReason,
    Reasoning,
    /// Where a call needs no marker.
    FirstContent,
    Content,
    /// The held text starts with the call's marker, if it has one.
    Call,
}

impl ReplyFormat {
    /// A parser for the reply to this rendered prompt, in which these tools may be called.
    pub fn parser(&self, prompt: &str, tools: &[Value]) -> ReplyParser {
        let is_reasoning = self.is_reasoning_after(prompt);
        ReplyParser {
            reasoning: self.reasoning,
            calls: self.calls.filter(|_| !tools.is_empty()),
            context: CallContext {
                tools: tools.into(),
                is_constrained: false,
                has_verbatim_strings: self.template.has_verbatim_strings,
            },
            state: if is_reasoning { State::Reasoning } else { State::MayReason },
            held: String::new(),
            follows_marker: is_reasoning,
            rejected_close_count: 0,
            stop_strings: Arc::default(),
            pending_content: String::new(),
            is_stopped: false,
        }
    }
}

impl ReplyParser {
    /// Ends the reply where its content, and not its reasoning or a call, contains one of these.
    pub fn with_stop_strings(self, stop_strings: Vec<String>) -> Self {
        Self { stop_strings: stop_strings.into(), ..self }
    }

    /// Declares that a grammar of these tools' calls produces the reply. It writes every value
    /// but a [plain string](super::ParameterType::is_plain_string) as JSON.
    pub fn with_call_grammar(mut self) -> Self {
        self.context.is_constrained = true;
        self
    }

    /// Whether the content has reached a stop string. Later text is discarded.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The parts that `text` settles. `is_last` says that no more will come.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        for part in self.split_parts(text, is_last) {
            match part {
                _ if self.is_stopped => break,
                ReplyPart::Content(text) => {
                    self.pending_content += &text;
                    self.release_content(false, &mut parts);
                }
                other => {
                    self.release_content(true, &mut parts);
                    parts.push(other);
                }
            }
        }
        self.release_content(is_last, &mut parts);
        parts
    }

    /// Emits the pending content before a stop string. Unless `is_complete`, a possible prefix of
    /// one stays pending.
    fn release_content(&mut self, is_complete: bool, parts: &mut Vec<ReplyPart>) {
        let content = &mut self.pending_content;
        if let Some(start) = find_stop_string(content, &self.stop_strings) {
            content.truncate(start);
            self.is_stopped = true;
        }
        let length = match is_complete || self.is_stopped {
            true => content.len(),
            false => certain_length(content, &self.stop_strings),
        };
        if length > 0 {
            parts.push(ReplyPart::Content(content.drain(..length).collect()));
        }
    }

    fn split_parts(&mut self, text: &str, is_last: bool) -> Vec<ReplyPart> {
        self.held += text;
        let mut parts = Vec::new();
        loop {
            if self.follows_marker {
                self.held.drain(..self.held.len() - self.held.trim_start().len());
                self.follows_marker = self.held.is_empty();
            }
            match self.advance(is_last, &mut parts) {
                Some(state) => self.state = state,
                None => return parts,
            }
        }
    }

    /// The next state, or `None` to wait for more text.
    fn advance(&mut self, is_last: bool, parts: &mut Vec<ReplyPart>) -> Option<State> {
        let start = self.held.trim_start();
        match (self.state, self.reasoning, self.calls) {
            (State::MayReason, Some([open, _]), _) => match start.strip_prefix(open) {
                Some(rest) => {
                    self.pass_marker(self.held.len() - rest.len());
                    Some(State::Reasoning)
                }
                None => (is_last || !open.starts_with(start)).then_some(State::FirstContent),
            },
            (State::Reasoning, Some([_, close]), _) => {
                let is_found = self.give_until(close, is_last, ReplyPart::Reasoning, parts);
                is_found
                    .then(|| self.pass_marker(self.held.find(close).unwrap_or(0) + close.len()))?;
                Some(State::FirstContent)
            }
            (State::MayReason | State::Reasoning, None, _) => Some(State::FirstContent),
            (State::FirstContent, _, Some(format)) if format.syntax == CallSyntax::BareJson => {
                let first = start.chars().next().or(is_last.then_some(' '))?;
                Some(if first == '{' { State::Call } else { State::Content })
            }
            (State::FirstContent, ..) => Some(State::Content),
            (State::Content, _, Some(format)) => self
                .give_until(format.open, is_last, ReplyPart::Content, parts)
                .then_some(State::Call),
            (State::Call, _, Some(format)) => self.read_calls(format, is_last, parts),
            (State::Content | State::Call, _, None) => {
                self.give(self.held.len(), ReplyPart::Content, parts);
                None
            }
        }
    }

    /// Gives the text before `marker`, but not the white space next to it. Says if it was found.
    fn give_until(
        &mut self,
        marker: &str,
        is_last: bool,
        part: fn(String) -> ReplyPart,
        parts: &mut Vec<ReplyPart>,
    ) -> bool {
        let found = self.held.find(marker);
        let length = match found {
            None if is_last => self.held.len(),
            _ => {
                let end = found.unwrap_or_else(|| certain_length(&self.held, &[marker]));
                self.held[..end].trim_end().len()
            }
        };
        self.give(length, part, parts);
        found.is_some()
    }

    fn read_calls(
        &mut self,
        format: CallFormat,
        is_last: bool,
        parts: &mut Vec<ReplyPart>,
    ) -> Option<State> {
        let text = self.held.trim_start();
        let body = text.strip_prefix(format.open).unwrap_or(text);
        // Any closing marker may be inside a string. A stop token can also take the last one's place.
        let closes = body.match_indices(format.close).filter(|_| !format.close.is_empty());
        let ends: Vec<_> = closes.map(|(at, close)| (at, at + close.len())).collect();
        let rejected_count = std::mem::replace(&mut self.rejected_close_count, ends.len());
        let ends = ends.into_iter().skip(rejected_count);
        let is_offered = |call: &ToolCall| {
            self.context.tools.iter().filter_map(tool_signature).any(|(name, _)| name == call.name)
        };
        let read = ends.chain(is_last.then_some((body.len(), body.len()))).find_map(|(at, end)| {
            let calls = calls::parse(format, &body[..at], &self.context)?;
            // Without a marker, only the name tells a call from an answer in JSON.
            (body.len() < text.len() || calls.iter().all(is_offered)).then_some((calls, end))
        });
        let Some((calls, end)) = read else {
            self.give(if is_last { self.held.len() } else { 0 }, ReplyPart::Content, parts);
            return None;
        };
        parts.extend(calls.into_iter().map(ReplyPart::Call));
        self.pass_marker(self.held.len() - body.len() + end);
        Some(State::Content)
    }

    fn pass_marker(&mut self, end: usize) {
        self.held.drain(..end);
        self.follows_marker = true;
        self.rejected_close_count = 0;
    }

    fn give(&mut self, length: usize, part: fn(String) -> ReplyPart, parts: &mut Vec<ReplyPart>) {
        if length > 0 {
            parts.push(part(self.held.drain(..length).collect()));
        }
    }
}
