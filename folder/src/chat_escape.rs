//! Keeps control tokens that a chat's content spells as text, so that only the template emits them.
//!
//! A random sentinel is inserted into each spelling before the template runs. It hides the spelling
//! from the template and from added-token matching, and is removed before pre-tokenization.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

use serde_json::Value;
use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use crate::chat::Chat;
use crate::reply_format::is_reply_marker;

/// The control tokens of one tokenizer and its chat templates.
pub(crate) struct ControlTokens {
    /// Special tokens, and added tokens that the template uses as markers, such as `</tool_response>`.
    all: SpellingSet,
    /// Special tokens that a reply cannot contain. System and assistant content keeps the others.
    structural: SpellingSet,
    spellings_by_id: HashMap<u32, String>,
}

/// Sorted, and no entry is a prefix of another.
struct SpellingSet(Vec<String>);

struct Escaper<'a> {
    tokens: &'a ControlTokens,
    sentinel: String,
}

impl ControlTokens {
    pub fn new(tokenizer: &tokenizers::Tokenizer, template_source: &str) -> Self {
        let is_marker = |text: &str| {
            text.starts_with(['<', '['])
                && text.ends_with(['>', ']'])
                && template_source.contains(text)
        };
        let mut tokens = tokenizer.get_added_tokens_decoder();
        tokens.retain(|_, token| token.special || is_marker(&token.content));
        let structural =
            tokens.values().filter(|token| token.special && !is_reply_marker(&token.content));
        Self {
            all: SpellingSet::new(tokens.values().map(|token| token.content.as_str())),
            structural: SpellingSet::new(structural.map(|token| token.content.as_str())),
            spellings_by_id: tokens.into_iter().map(|(id, token)| (id, token.content)).collect(),
        }
    }

    /// Returns the escaped chat, and the sentinel for [`Self::encode_escaped`].
    pub fn escape_chat(&self, chat: &Chat) -> (Chat, String) {
        // Digits survive case filters, `tojson` and normalizers. The only 9 is the first digit, so
        // occurrences cannot overlap.
        let sentinel = format!("9{:022o}", RandomState::new().hash_one(0u8));
        let (escaper, mut chat) = (Escaper { tokens: self, sentinel }, chat.clone());
        chat.messages.iter_mut().for_each(|message| escaper.escape_message(message));
        // `bos_token` and its siblings are the template's own tokens.
        let variables = chat.variables.iter_mut().filter(|(name, _)| !name.ends_with("_token"));
        for value in variables.map(|(_, value)| value).chain(&mut chat.tools) {
            escaper.escape_value(value, &self.all);
        }
        (chat, escaper.sentinel)
    }

    /// Tokenizes the rendering of an escaped chat.
    pub fn encode_escaped(
        &self,
        tokenizer: &tokenizers::Tokenizer,
        text: &str,
        sentinel: &str,
    ) -> tokenizers::Result<Vec<u32>> {
        let mut splits = tokenizer
            .get_added_vocabulary()
            .extract_and_normalize(tokenizer.get_normalizer(), text);
        if text.contains(sentinel) {
            splits.normalize(|split| split.replace(sentinel, ""))?;
        }
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        splits.tokenize(|split| self.tokenize_as_text(tokenizer.get_model(), split.get()))?;
        Ok(splits.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// A unigram or BPE vocabulary may itself contain a control token. That match is tokenized
    /// character by character.
    fn tokenize_as_text(&self, model: &impl Model, text: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in model.tokenize(text)? {
            let source = text.get(token.offsets.0..token.offsets.1).unwrap_or_default();
            if self.spellings_by_id.get(&token.id).is_none_or(|spelling| spelling != source) {
                tokens.push(token);
                continue;
            }
            for character in source.chars() {
                tokens.extend(model.tokenize(character.encode_utf8(&mut [0; 4]))?);
            }
        }
        Ok(tokens)
    }
}

impl SpellingSet {
    fn new<'a>(spellings: impl Iterator<Item = &'a str>) -> Self {
        let sorted: BTreeSet<_> = spellings.filter(|spelling| !spelling.is_empty()).collect();
        let mut sorted: Vec<_> = sorted.into_iter().map(str::to_owned).collect();
        sorted.dedup_by(|longer, prefix| longer.starts_with(prefix.as_str()));
        Self(sorted)
    }

    /// Whether `text` starts with an entry, or is a prefix of one that adjacent text could complete.
    /// A prefix that starts with a letter or digit does not count: roles and keys end in those.
    fn matches_start(&self, text: &str) -> bool {
        let index = self.0.partition_point(|spelling| spelling.as_str() <= text);
        self.0[..index].last().is_some_and(|spelling| text.starts_with(spelling.as_str()))
            || !text.starts_with(char::is_alphanumeric)
                && self.0.get(index).is_some_and(|spelling| spelling.starts_with(text))
    }
}

impl Escaper<'_> {
    fn escape_message(&self, message: &mut Value) {
        let ControlTokens { all, structural, .. } = self.tokens;
        let keeps_markers =
            matches!(message["role"].as_str(), Some("system" | "developer" | "assistant"));
        let Some(fields) = message.as_object_mut() else { return self.escape_value(message, all) };
        for (key, value) in fields {
            let spellings = if keeps_markers && key == "content" { structural } else { all };
            self.escape_value(value, spellings);
        }
    }

    fn escape_value(&self, value: &mut Value, spellings: &SpellingSet) {
        match value {
            Value::String(text) => *text = self.escape_text(text, spellings),
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.escape_value(item, spellings));
            }
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    self.escape_value(&mut field, spellings);
                    fields.insert(self.escape_text(&key, spellings), field);
                }
            }
            _ => {}
        }
    }

    fn escape_text(&self, text: &str, spellings: &SpellingSet) -> String {
        // Templates trim content, so trailing whitespace does not end a partial spelling.
        let trimmed = text.trim_end();
        let mut escaped = String::with_capacity(text.len());
        for (index, character) in trimmed.char_indices() {
            escaped.push(character);
            if spellings.matches_start(&trimmed[index..]) {
                escaped += &self.sentinel;
            }
        }
        escaped + &text[trimmed.len()..]
    }
}
