//! Tokenizing a long text a chunk at a time. The tokenizers library takes over 100 bytes of memory
//! for each byte of its input.

use std::ops::Range;

use super::assembly::failed;
use crate::error::Result;

/// A text of up to this size is always tokenized whole.
pub(super) const MIN_CHUNK_BYTES: usize = 16 << 10;
/// An upper bound on the tokens that one chunk boundary adds, by splitting a word or a special token.
const MAX_BOUNDARY_TOKENS: usize = 64;

/// The byte ranges of consecutive chunks of `text`, each of about `chunk_bytes` at most, starting
/// from the end if `from_end`. Where possible a chunk starts with the space before a word, where
/// every pre-tokenizer splits too.
pub(super) fn split_chunks(
    text: &str,
    chunk_bytes: usize,
    from_end: bool,
) -> impl Iterator<Item = Range<usize>> {
    let mut remaining = 0..text.len();
    std::iter::from_fn(move || {
        if remaining.len() <= chunk_bytes {
            return Some(std::mem::take(&mut remaining)).filter(|chunk| !chunk.is_empty());
        }
        let target =
            if from_end { remaining.end - chunk_bytes } else { remaining.start + chunk_bytes };
        let is_before_word = |index: &usize| matches!(text.as_bytes()[*index..], [b' ', next, ..] if !next.is_ascii_whitespace());
        let mut candidates = (0..chunk_bytes / 2).map(|distance| match from_end {
            true => target + distance,
            false => target - distance,
        });
        let boundary = candidates.find(is_before_word).unwrap_or(text.floor_char_boundary(target));
        Some(match from_end {
            true => boundary..std::mem::replace(&mut remaining.end, boundary),
            false => std::mem::replace(&mut remaining.start, boundary)..boundary,
        })
    })
}

pub(super) fn exceeds_token_limit(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    max_tokens: usize,
) -> Result<bool> {
    if text.len() <= MIN_CHUNK_BYTES.max(max_tokens) {
        return Ok(false);
    }
    let mut token_count = 0;
    for chunk in split_chunks(text, MIN_CHUNK_BYTES, false) {
        let encoding = tokenizer.encode_fast(&text[chunk], false).map_err(failed)?;
        token_count += encoding.len().saturating_sub(MAX_BOUNDARY_TOKENS);
        if token_count > max_tokens {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::split_chunks;

    fn collect_chunks(text: &str, from_end: bool) -> Vec<&str> {
        split_chunks(text, 8, from_end).map(|chunk| &text[chunk]).collect()
    }

    #[test]
    fn chunks_start_before_words_and_never_split_characters() {
        assert_eq!(collect_chunks("the old harbour wall", false), ["the old", " harbour", " wall"]);
        assert_eq!(collect_chunks("the old harbour wall", true), [" wall", " harbour", "the old"]);
        assert_eq!(collect_chunks("日本語です", false), ["日本", "語で", "す"]);
        assert_eq!(collect_chunks("日本語です", true), ["語です", "日本"]);
        assert!(collect_chunks("", false).is_empty());
    }
}
