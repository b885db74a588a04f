//! The bytes that each token adds to a text, which need not be whole characters.

use tokenizers::{DecoderWrapper, Tokenizer};

/// For every id up to the highest. One that is not in use has no bytes.
pub(super) fn all(tokenizer: &Tokenizer) -> Vec<Vec<u8>> {
    let vocabulary = tokenizer.get_vocab(true);
    let is_byte_level = tokenizer.get_decoder().is_some_and(is_byte_level);
    // A damaged file can give one token a huge id.
    let ids = vocabulary.values().map(|&id| id as usize).filter(|&id| id < 4 * vocabulary.len());
    let mut tokens = vec![Vec::new(); ids.max().map_or(0, |last| last + 1)];
    for (spelling, &id) in &vocabulary {
        let Some(token) = tokens.get_mut(id as usize) else { continue };
        let bytes = if is_byte_level { from_byte_level(spelling) } else { from_pieces(spelling) };
        *token = bytes.unwrap_or_else(|| spelling.clone().into_bytes());
    }
    tokens
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        other => matches!(other, DecoderWrapper::ByteLevel(_)),
    }
}

/// GPT-2's alphabet: visible Latin-1 stands for itself, and the other bytes follow from U+0100.
fn from_byte_level(spelling: &str) -> Option<Vec<u8>> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let byte = |character: char| match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_visible(byte)).nth(character as usize - 0x100),
    };
    spelling.chars().map(byte).collect()
}

fn from_pieces(spelling: &str) -> Option<Vec<u8>> {
    match spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(digits) => u8::from_str_radix(digits, 16).ok().map(|byte| vec![byte]),
        None => Some(spelling.replace('▁', " ").into_bytes()),
    }
}
