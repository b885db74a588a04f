//! The tokenizer as an encoder's pipeline or sentence-transformers configures it.

use std::ops::Range;
use std::path::Path;

use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{ModelWrapper, NormalizerWrapper};

use super::Tokenizer;
use super::assembly::{Sources, failed};
use super::framed::{self, Framed, TokenizedText};
use super::messages::MessageRenderer;
use crate::encoder::{EncoderConfig, EncoderHead, InputRole, MessageSettings};
use crate::error::{Error, Result};

/// An encoder's tokenizer. Its time and memory follow the tokens that are kept, not a text's size.
pub struct EncoderTokenizer {
    tokenizer: Tokenizer,
    truncates_left: bool,
    token_types: bool,
    unknown_token: Option<u32>,
    /// Set if single texts go through the chat template.
    text_messages: Option<MessageSettings>,
    /// Set if pairs do.
    pair_messages: Option<MessageSettings>,
}

impl EncoderTokenizer {
    /// Reads the tokenizer files in `directory`, with the overrides that `config` holds.
    pub fn open(directory: impl AsRef<Path>, config: &EncoderConfig) -> Result<Self> {
        let (directory, transformer) = (directory.as_ref(), &config.transformer);
        let mut sources = Sources::read(directory)?;
        transformer.override_tokenizer_config(&mut sources.config);
        let (mut inner, settings) = sources.assemble()?;
        if transformer.lower_case {
            let steps = [Some(Lowercase.into()), inner.get_normalizer().cloned()];
            let steps: Vec<NormalizerWrapper> = steps.into_iter().flatten().collect();
            inner.with_normalizer(Some(Sequence::new(steps))).map_err(failed)?;
        }
        if config.head == EncoderHead::QuestionAnswering
            && settings.config["padding_side"] == "left"
        {
            let problem = "`padding_side` is \"left\", which puts the context before the question \
                           and is not supported";
            return Err(Error::invalid(&directory.join(super::settings::FILE), problem));
        }
        let unknown_token = settings.text_of("unk_token").and_then(|text| inner.token_to_id(text));
        let tokenizer = Tokenizer::from_parts(directory, inner, &settings)?;

        let supports_pairs = |settings: &MessageSettings| {
            MessageRenderer { tokenizer: &tokenizer, settings, prompt: "", role: None }
                .supports_pairs()
        };
        // `CrossEncoder` also applies the template of a checkpoint that it did not save itself.
        let is_bare_reranker = !config.has_modules
            && config.head == EncoderHead::SequenceClassification
            && config.labels.len() == 1;
        let pair_messages = transformer
            .messages
            .clone()
            .or_else(|| is_bare_reranker.then(MessageSettings::default));
        Ok(Self {
            truncates_left: settings.config["truncation_side"] == "left",
            token_types: config.token_types,
            unknown_token,
            text_messages: transformer.messages.clone(),
            pair_messages: pair_messages.filter(supports_pairs),
            tokenizer,
        })
    }

    /// Whether a single text, or with `is_pair` a pair, is framed by [`Self::frame_messages`].
    pub fn uses_chat_template(&self, is_pair: bool) -> bool {
        self.text_messages.is_some() || is_pair && self.pair_messages.is_some()
    }

    /// A text or a pair as the chat template renders it, after `prompt` as a system message.
    pub fn frame_messages(
        &self,
        (first, second): (&str, Option<&str>),
        (prompt, role): (&str, Option<InputRole>),
        max_tokens: usize,
    ) -> Result<Framed> {
        let settings = if second.is_some() { &self.pair_messages } else { &self.text_messages };
        let settings = settings.as_ref().ok_or_else(|| {
            let problem = "`modality_config.message` needs one that renders the roles `query` and \
                           `document`, and this one fails on them or leaves one out";
            Error::ChatTemplate(problem.to_owned())
        })?;
        let renderer = MessageRenderer { tokenizer: &self.tokenizer, settings, prompt, role };
        renderer.frame_text((first, second), max_tokens, self.truncates_left)
    }

    /// The tokens of `text` that truncation to `max_tokens` keeps.
    pub fn tokenize_text(&self, text: &str, max_tokens: usize) -> Result<TokenizedText> {
        TokenizedText::new(&self.tokenizer.inner, text, max_tokens, self.truncates_left)
    }

    /// A text or a pair with its special tokens, in at most `max_tokens`.
    pub fn frame_tokens(
        &self,
        first: &TokenizedText,
        second: Option<&TokenizedText>,
        max_tokens: usize,
    ) -> Result<Framed> {
        let inner = &self.tokenizer.inner;
        let framed =
            framed::truncate_and_frame(inner, (first, second), max_tokens, self.truncates_left)?;
        self.resolve_token_types(framed)
    }

    /// The pair of all of `question` and the tokens of `context` at `window`.
    pub fn frame_window(
        &self,
        question: &TokenizedText,
        context: &TokenizedText,
        window: Range<usize>,
    ) -> Result<Framed> {
        let (inner, window) = (&self.tokenizer.inner, &context.tokens[window]);
        let mut framed = framed::add_special_tokens(inner, &question.tokens, Some(window))?;
        question.record_truncation(question.len(), &mut framed);
        self.resolve_token_types(framed)
    }

    fn resolve_token_types(&self, mut framed: Framed) -> Result<Framed> {
        if !self.token_types {
            framed.types.fill(0);
        }
        match framed.types.iter().find(|token_type| **token_type > 1) {
            Some(token_type) => Err(Error::Tokenizer(format!(
                "the `post_processor` assigns token type {token_type}; only 0 and 1 are supported"
            ))),
            None => Ok(framed),
        }
    }

    /// How many special tokens go round a text, or with `is_pair` round a pair.
    pub fn count_special_tokens(&self, is_pair: bool) -> usize {
        framed::count_special_tokens(&self.tokenizer.inner, is_pair)
    }

    /// Whether the token `id` at byte `start` of `text` continues a word, as transformers' token
    /// classification pipeline decides: by WordPiece's prefix, or else by the absence of a space.
    pub fn is_subword(&self, id: u32, text: &str, start: usize) -> bool {
        match self.tokenizer.inner.get_model() {
            _ if Some(id) == self.unknown_token => false,
            ModelWrapper::WordPiece(model) => {
                let spelling = self.tokenizer.spelling(id).unwrap_or_default();
                spelling.starts_with(&model.continuing_subword_prefix)
            }
            _ => text.split_at_checked(start).is_some_and(|(before, after)| {
                !before.is_empty() && !before.ends_with(' ') && !after.starts_with(' ')
            }),
        }
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids)
    }
}
