//! Released names for what `ortq-folder` now does. They keep this crate's error type.

use std::path::Path;

pub use ortq_folder::Chat;
use ortq_folder::Config;

use crate::Result;

/// The most tokens that the model in `folder` can read, if its config says.
pub fn context_length(folder: impl AsRef<Path>) -> Result<Option<usize>> {
    Ok(Config::read(folder)?.context_length())
}

/// A model's tokenizer and chat template: an [`ortq_folder::Tokenizer`], which `as_ref` gives.
pub struct Tokenizer(ortq_folder::Tokenizer);

impl Tokenizer {
    /// Reads `tokenizer.json` (or `vocab.json` and `merges.txt`), its configs and the chat template.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(ortq_folder::Tokenizer::open(folder)?))
    }

    /// The ids of plain text, with the model's BOS and the like if `add_special`.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        Ok(self.0.encode(text, add_special)?)
    }

    /// Fails if `text` is far too long for the model's context, in time and memory proportional to
    /// that context. Call it on a prompt or a rendered chat of unbounded size, before encoding it.
    pub fn check_length(&self, text: &str) -> Result<()> {
        match self.0.context_length() {
            Some(context) if self.0.exceeds_token_limit(text, context)? => {
                Err(crate::Error::PromptTooLong { bytes: text.len(), context })
            }
            _ => Ok(()),
        }
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        Ok(self.0.decode(ids)?)
    }

    /// Whether the model takes chats, and not only plain text.
    pub fn has_chat_template(&self) -> bool {
        self.0.has_chat_template()
    }

    /// The chat as the model's template writes it. Tools that it would leave out are an error.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        self.0.check_tools(chat)?;
        Ok(self.0.render_chat(chat)?)
    }

    /// The ids of the rendered chat.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.0.check_tools(chat)?;
        Ok(self.0.encode_chat(chat)?)
    }

    /// The ids that ask for a reply to `text`: a user's turn, or plain text if there is no template.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_prompt(text)?)
    }
}

impl AsRef<ortq_folder::Tokenizer> for Tokenizer {
    fn as_ref(&self) -> &ortq_folder::Tokenizer {
        &self.0
    }
}
