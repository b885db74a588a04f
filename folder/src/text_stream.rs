//! Decoding token by token, into pieces that join to the text of all the tokens at once.

use crate::error::Result;
use crate::tokenizer::Tokenizer;

/// Turns a reply's tokens into text as they come, special tokens included. Use one stream for one
/// reply, with one tokenizer. The default stream starts a new text.
#[derive(Clone, Debug, Default)]
pub struct TextStream {
    /// The tokens of the last piece given out, then those held back. Decoders treat the first token
    /// of a text specially (they strip its space), so new tokens are decoded behind old ones.
    window: Vec<u32>,
    given: usize,
}

impl TextStream {
    /// A stream whose text goes on from that of `prompt`, and so keeps the space before its first word.
    pub fn continuing(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        // Any token of the text will do to decode behind, if no later one can change how it reads.
        for &token in prompt.iter().rev() {
            let (text, spelt) = (tokenizer.decode(&[token])?, tokenizer.decode_all(&[token])?);
            let is_whole = tokenizer.spelling(token).is_some_and(|name| !is_byte(&name))
                && !text.ends_with(char::REPLACEMENT_CHARACTER);
            if is_whole && text == spelt {
                return Ok(Self { window: vec![token], given: 1 });
            }
        }
        Ok(Self::default())
    }

    /// The text that `token` settles; empty while a character is incomplete.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        let Some(name) = tokenizer.spelling(token) else { return Ok(String::new()) };
        self.window.push(token);
        if is_byte(&name) {
            return Ok(String::new());
        }
        let text = self.held_back(tokenizer, &[])?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.given);
        self.given = self.window.len();
        Ok(text)
    }

    /// The text not yet given out, as it would stand if the tokens in `next` followed.
    pub fn held_back(&self, tokenizer: &Tokenizer, next: &[u32]) -> Result<String> {
        let old = tokenizer.decode_all(&self.window[..self.given])?;
        let whole = tokenizer.decode_all(&[&self.window, next].concat())?;
        Ok(whole.chars().skip(old.chars().count()).collect())
    }
}

/// A run of SentencePiece's byte tokens is decoded as one: a later byte can spoil the earlier ones.
fn is_byte(name: &str) -> bool {
    name.len() == 6 && name.starts_with("<0x") && name.ends_with('>')
}

/// How much of `text` cannot be the start of one of `markers`, whatever follows it.
pub fn certain_length(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let mut starts = text.char_indices().map(|(start, _)| start);
    starts
        .find(|&start| markers.iter().any(|marker| marker.as_ref().starts_with(&text[start..])))
        .unwrap_or(text.len())
}

/// The byte offset of the earliest of `stop_strings` in `text`.
pub fn find_stop_string(text: &str, stop_strings: &[String]) -> Option<usize> {
    stop_strings.iter().filter_map(|stop| text.find(stop)).min()
}
