//! Text and chats to token ids, as transformers makes them.

mod assembly;
mod chunks;
mod class;
mod completion;
mod definition;
mod encoder;
mod framed;
mod messages;
mod sentencepiece;
mod settings;
mod token_bytes;
mod word_piece;

use std::path::Path;

use self::assembly::{Sources, failed};
pub(crate) use self::completion::complete;
pub use self::encoder::EncoderTokenizer;
pub use self::framed::{Framed, TokenizedText};
use self::settings::Settings;
use crate::chat::Chat;
use crate::chat_escape::ControlTokens;
use crate::chat_template::ChatTemplate;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::fields::Dimension;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    control_tokens: ControlTokens,
    eos: Option<u32>,
    /// How many tokens the model has, if its config says.
    model_tokens: Option<usize>,
    context_length: Option<usize>,
}

impl Tokenizer {
    /// Reads `tokenizer.json` (or `tokenizer.model`, or `vocab.json` and `merges.txt`), its configs
    /// and the chat templates.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let (inner, settings) = Sources::read(folder)?.assemble()?;
        Self::from_parts(folder, inner, &settings)
    }

    fn from_parts(
        folder: &Path,
        inner: tokenizers::Tokenizer,
        settings: &Settings,
    ) -> Result<Self> {
        let eos = settings.text_of("eos_token").and_then(|text| inner.token_to_id(text));
        let template = ChatTemplate::read(folder, &settings.config, settings.roles())?;
        let config = Config::read(folder)?;
        let (model_tokens, context_length) =
            (config.size(Dimension::Vocabulary), config.context_length());
        let source = template.as_ref().map_or("", |template| &template.source);
        let control_tokens = ControlTokens::new(&inner, source);
        Ok(Self { inner, template, control_tokens, eos, model_tokens, context_length })
    }

    /// The ids of plain text. `add_special` adds what the model puts round a text, such as BOS.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special).map_err(failed)?.get_ids().to_vec())
    }

    /// The most tokens that the model can read, if its config says.
    pub fn context_length(&self) -> Option<usize> {
        self.context_length
    }

    /// Whether `text` certainly has more than `max_tokens` tokens. Time and memory are proportional
    /// to `max_tokens`, so this can refuse a text that would be expensive to encode. A text slightly
    /// over the limit, or short enough to encode cheaply, gives `false`.
    pub fn exceeds_token_limit(&self, text: &str, max_tokens: usize) -> Result<bool> {
        chunks::exceeds_token_limit(&self.inner, text, max_tokens)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(failed)
    }

    /// The text of `ids`, with special tokens spelt out.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(failed)
    }

    /// Whether the model takes chats. One without a template takes plain text only.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The chat as the model's template writes it. As in transformers, a template that knows no tools
    /// leaves them out: [`check_tools`](Self::check_tools) tells.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        self.template.as_ref().ok_or(Error::NoChatTemplate)?.render(chat)
    }

    /// Fails if the chat offers tools and the model would not be told of them.
    pub fn check_tools(&self, chat: &Chat) -> Result<()> {
        self.template.as_ref().ok_or(Error::NoChatTemplate)?.check_tools(chat)
    }

    /// The ids of the rendered chat. The template alone places BOS, so there are never two.
    /// Special tokens that the chat's content spells are encoded as text.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let (escaped, sentinel) = self.control_tokens.escape_chat(chat);
        let text = self.render_chat(&escaped)?;
        self.control_tokens.encode_escaped(&self.inner, &text, &sentinel).map_err(failed)
    }

    /// The ids that ask for a reply to `text`: a user's turn, or plain text if there is no template.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        if !self.has_chat_template() {
            return self.encode(text, true);
        }
        let mut chat = Chat::default();
        chat.push("user", text);
        self.encode_chat(&chat)
    }

    /// The tokenizer's EOS, and the marker with which the template ends an assistant's turn.
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        let end_of_turn =
            self.template.as_ref().and_then(ChatTemplate::text_after_reply).and_then(|text| {
                let markers = self.inner.get_added_tokens_decoder().into_iter();
                let leading =
                    markers.filter(|(_, token)| text.trim_start().starts_with(&token.content));
                leading.max_by_key(|(_, token)| token.content.len()).map(|(id, _)| id)
            });
        self.eos.into_iter().chain(end_of_turn)
    }

    /// The tokens that mark structure and are no text, in rising order.
    pub fn special_tokens(&self) -> Vec<u32> {
        let added = self.inner.get_added_tokens_decoder().into_iter();
        let mut ids: Vec<u32> =
            added.filter(|(_, token)| token.special).map(|(id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    /// How many tokens the vocabulary has, before any that were added to it.
    pub fn plain_tokens(&self) -> usize {
        self.inner.get_vocab_size(false)
    }

    /// Whether nearly all ids that both have mean the same. Variants of a model often rename a few.
    pub fn shares_vocabulary(&self, other: &Self) -> bool {
        let both = (0..).map_while(|token| self.spelling(token).zip(other.spelling(token)));
        let same: Vec<_> = both.map(|(own, others)| own == others).collect();
        10 * same.iter().filter(|&&is_same| is_same).count() >= 9 * same.len()
    }

    /// Whether the model can read this token. Some tokenizers have more than their models, such as
    /// a marker for images.
    pub fn is_in_model(&self, token: u32) -> bool {
        self.model_tokens.is_none_or(|count| (token as usize) < count)
    }

    /// For each id, the bytes that its token adds to a text.
    pub fn token_bytes(&self) -> Vec<Vec<u8>> {
        token_bytes::all(&self.inner)
    }

    pub(crate) fn token_id(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// The text of all its chat templates.
    pub(crate) fn template_source(&self) -> &str {
        self.template.as_ref().map_or("", |template| &template.source)
    }

    /// A token's entry in the vocabulary. Models often have more rows than there are tokens.
    pub(crate) fn spelling(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }
}
