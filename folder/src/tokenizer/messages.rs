//! A text or a pair through the chat template, as sentence-transformers' `message` modality does it.

use serde_json::{Value, json};

use super::Tokenizer;
use super::framed::{Framed, TokenizedText};
use crate::chat::Chat;
use crate::encoder::{InputRole, MessageSettings};
use crate::error::Result;

/// A template that contains one of these is given content as a list of parts.
const STRUCTURED_MARKERS: [&str; 5] =
    ["content[0]", ".type", "'type'", "\"type\"", "message.content["];

#[derive(Clone, Copy)]
pub(super) struct MessageRenderer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub settings: &'a MessageSettings,
    /// The content of the system message, if it is not empty.
    pub prompt: &'a str,
    pub role: Option<InputRole>,
}

impl MessageRenderer<'_> {
    fn render_text(&self, first: &str, second: Option<&str>) -> Result<String> {
        let Self { tokenizer, settings, prompt, role } = *self;
        let is_structured = settings.is_structured.unwrap_or_else(|| {
            STRUCTURED_MARKERS.iter().any(|marker| tokenizer.template_source().contains(marker))
        });
        let to_message = |(role, text): (&str, &str)| -> Value {
            match is_structured {
                true => json!({"role": role, "content": [{"type": "text", "text": text}]}),
                false => json!({"role": role, "content": text}),
            }
        };
        let mut turns = Vec::from_iter((!prompt.is_empty()).then_some(("system", prompt)));
        match second {
            Some(second) => turns.extend([("query", first), ("document", second)]),
            None => turns.push(("user", first)),
        }
        let mut chat = Chat {
            messages: turns.into_iter().map(to_message).collect(),
            add_generation_prompt: settings.add_generation_prompt,
            variables: settings.variables.clone(),
            ..Chat::default()
        };
        if let Some(role) = role {
            chat.variables.entry("task").or_insert(role.name().into());
        }
        tokenizer.render_chat(&chat)
    }

    /// Whether both texts of a pair reach the rendered prompt.
    pub fn supports_pairs(&self) -> bool {
        let renderings = [("a", "b"), ("c", "b"), ("a", "c")]
            .map(|(query, document)| self.render_text(query, Some(document)));
        matches!(renderings, [Ok(base), Ok(query), Ok(document)] if base != query && base != document)
    }

    pub fn frame_text(
        &self,
        (first, second): (&str, Option<&str>),
        max_tokens: usize,
        keeps_end: bool,
    ) -> Result<Framed> {
        let rendered = self.render_text(first, second)?;
        let text = TokenizedText::new(&self.tokenizer.inner, &rendered, max_tokens, keeps_end)?;
        let mut framed = Framed {
            ids: text.tokens.iter().map(|token| token.id).collect(),
            types: vec![0; text.len()],
            spans: text.tokens.iter().map(|token| Some(token.span.clone())).collect(),
            ..Framed::default()
        };
        text.record_truncation(text.len(), &mut framed);
        if self.settings.restore_suffix && text.len() == max_tokens {
            let suffix = self.find_suffix(second.is_some())?;
            framed
                .ids
                .iter_mut()
                .rev()
                .zip(suffix.into_iter().rev())
                .for_each(|(id, last)| *id = last);
        }
        Ok(framed)
    }

    /// The tokens with which the template ends, whatever the content.
    fn find_suffix(&self, is_pair: bool) -> Result<Vec<u32>> {
        let encode_filler = |filler| {
            self.tokenizer.encode(&self.render_text(filler, is_pair.then_some(filler))?, false)
        };
        let (mut short, long) = (encode_filler("0")?, encode_filler("1 2 3 4")?);
        let pairs = short.iter().rev().zip(long.iter().rev());
        let common_count = pairs.take_while(|(left, right)| left == right).count();
        let is_suffix = common_count < short.len().min(long.len());
        Ok(if is_suffix { short.split_off(short.len() - common_count) } else { Vec::new() })
    }
}
