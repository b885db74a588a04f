//! A text or a pair as an encoder reads it: truncated to a length, with its special tokens round it.

use std::ops::Range;

use tokenizers::{Encoding, ModelWrapper, PostProcessor, Tokenizer};

use super::assembly::failed;
use super::chunks::{MIN_CHUNK_BYTES, split_chunks};
use crate::error::Result;

/// About four times what English needs, so the first chunk nearly always holds every kept token.
const CHUNK_BYTES_PER_TOKEN: usize = 16;
const MAX_CHUNK_BYTES: usize = 1 << 20;

/// The tokens of one text or pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Framed {
    /// Their ids, the special tokens included.
    pub ids: Vec<u32>,
    /// For each, its `token_type_ids` entry: 1 in the second text of a BERT pair, and else 0.
    pub types: Vec<u32>,
    /// For each, its bytes in its own text; `None` for the special tokens round the texts.
    pub spans: Vec<Option<Range<usize>>>,
    /// The indices of the tokens of a pair's second text.
    pub second_text: Range<usize>,
    /// How many tokens did not fit. A lower bound unless `unread_bytes` is 0.
    pub dropped: usize,
    /// How many bytes lay so far past the limit that they were not tokenized.
    pub unread_bytes: usize,
}

/// One text's tokens without special tokens, up to a limit. It can be framed any number of times.
#[derive(Clone, Debug, Default)]
pub struct TokenizedText {
    pub(super) tokens: Vec<TextToken>,
    /// The tokens in the bytes that were read, kept or not.
    token_count: usize,
    read_bytes: usize,
    unread_bytes: usize,
}

#[derive(Clone, Debug)]
pub(super) struct TextToken {
    pub id: u32,
    pub span: Range<usize>,
    /// Whether it is the first token of a word, as the pre-tokenizer splits words.
    pub starts_word: bool,
}

impl TokenizedText {
    /// Keeps the first `max_tokens`, or the last if `keeps_end`, and stops reading once it has them.
    pub(super) fn new(
        tokenizer: &Tokenizer,
        text: &str,
        max_tokens: usize,
        keeps_end: bool,
    ) -> Result<Self> {
        let chunk_bytes = max_tokens
            .saturating_mul(CHUNK_BYTES_PER_TOKEN)
            .clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
        let (mut tokens, mut read_bytes) = (Vec::new(), 0);
        for chunk in split_chunks(text, chunk_bytes, keeps_end) {
            if tokens.len() > max_tokens {
                break;
            }
            read_bytes += chunk.len();
            // The post-processor trims these offsets, even though it adds no special tokens.
            let encoding = tokenizer.encode(&text[chunk.clone()], false).map_err(failed)?;
            let words = encoding.get_word_ids();
            let offsets = encoding.get_ids().iter().zip(encoding.get_offsets()).enumerate();
            let chunk_tokens = offsets.map(|(index, (&id, &(start, end)))| {
                let [start, end] =
                    [start, end].map(|at| text.floor_char_boundary(chunk.start + at));
                let starts_word = index == 0 || words[index] != words[index - 1];
                TextToken { id, span: start..end, starts_word }
            });
            let chunk_tokens = chunk_tokens.collect();
            tokens = match keeps_end {
                true => join_chunks(tokenizer, text, chunk_tokens, tokens),
                false => join_chunks(tokenizer, text, tokens, chunk_tokens),
            };
        }
        let token_count = tokens.len();
        let kept = select_kept(token_count, max_tokens, keeps_end);
        let tokens = tokens.drain(kept).collect();
        Ok(Self { tokens, token_count, read_bytes, unread_bytes: text.len() - read_bytes })
    }

    /// How many tokens were kept.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether no token was kept.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The bytes of the whole words that the tokens at `indices` belong to, as far as those words
    /// lie within the tokens at `bounds`.
    pub fn word_span(&self, indices: Range<usize>, bounds: Range<usize>) -> Range<usize> {
        let starts_word = |index: &usize| self.tokens[*index].starts_word;
        let start = (bounds.start..=indices.start).rfind(starts_word).unwrap_or(bounds.start);
        let end = (indices.end..bounds.end).find(starts_word).unwrap_or(bounds.end);
        self.tokens[start].span.start..self.tokens[end - 1].span.end
    }

    /// The token count of the whole text, extrapolated over the unread bytes.
    fn estimate_token_count(&self) -> usize {
        self.token_count + self.token_count * self.unread_bytes / self.read_bytes.max(1)
    }

    /// Records in `framed` that it holds `kept_count` of this text's tokens.
    pub(super) fn record_truncation(&self, kept_count: usize, framed: &mut Framed) {
        framed.dropped += self.token_count - kept_count;
        framed.unread_bytes += self.unread_bytes;
    }
}

/// Concatenates the tokens of adjacent chunks. WordPiece makes one unknown token of an overlong word,
/// so the parts of such a word on both sides of the boundary become one token again.
fn join_chunks(
    tokenizer: &Tokenizer,
    text: &str,
    mut earlier: Vec<TextToken>,
    mut later: Vec<TextToken>,
) -> Vec<TextToken> {
    if let (ModelWrapper::WordPiece(model), Some(last), Some(first)) =
        (tokenizer.get_model(), earlier.last(), later.first())
        && last.span.end == first.span.start
        && text[..last.span.end].ends_with(char::is_alphanumeric)
        && text[first.span.start..].starts_with(char::is_alphanumeric)
        && last.span.len().max(first.span.len()) > model.max_input_chars_per_word
    {
        let id = if last.span.len() > first.span.len() { last.id } else { first.id };
        let start_index = earlier.iter().rposition(|token| token.starts_word).unwrap_or(0);
        let continuation_count = later[1..].iter().take_while(|token| !token.starts_word).count();
        let span = earlier[start_index].span.start..later[continuation_count].span.end;
        earlier.truncate(start_index);
        later.splice(..=continuation_count, [TextToken { id, span, starts_word: true }]);
    }
    earlier.append(&mut later);
    earlier
}

fn select_kept(token_count: usize, max_tokens: usize, keeps_end: bool) -> Range<usize> {
    let kept_count = token_count.min(max_tokens);
    if keeps_end { token_count - kept_count..token_count } else { 0..kept_count }
}

pub(super) fn count_special_tokens(tokenizer: &Tokenizer, is_pair: bool) -> usize {
    tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(is_pair))
}

/// The longer text of a pair loses tokens first, as with `truncation=True` in transformers.
pub(super) fn truncate_and_frame(
    tokenizer: &Tokenizer,
    (first, second): (&TokenizedText, Option<&TokenizedText>),
    max_tokens: usize,
    keeps_end: bool,
) -> Result<Framed> {
    let capacity = max_tokens.saturating_sub(count_special_tokens(tokenizer, second.is_some()));
    let first_limit = match second {
        None => capacity,
        Some(second) => {
            // Where both lose tokens, the longer text gets the odd one.
            let is_longer = first.estimate_token_count() > second.estimate_token_count();
            let half = if is_longer { capacity.div_ceil(2) } else { capacity / 2 };
            half.max(capacity.saturating_sub(second.len()))
        }
    };
    let first_tokens = &first.tokens[select_kept(first.len(), first_limit, keeps_end)];
    let second_limit = capacity - first_tokens.len();
    let second_tokens =
        second.map(|text| &text.tokens[select_kept(text.len(), second_limit, keeps_end)]);
    let mut framed = add_special_tokens(tokenizer, first_tokens, second_tokens)?;
    first.record_truncation(first_tokens.len(), &mut framed);
    if let Some((text, tokens)) = second.zip(second_tokens) {
        text.record_truncation(tokens.len(), &mut framed);
    }
    Ok(framed)
}

pub(super) fn add_special_tokens(
    tokenizer: &Tokenizer,
    first: &[TextToken],
    second: Option<&[TextToken]>,
) -> Result<Framed> {
    // A post-processor trims offsets by the spaces in each token's spelling. They are trimmed
    // already, so the spellings are left empty.
    let to_encoding = |tokens: &[TextToken], type_id: u32| -> Encoding {
        let to_entry = |TextToken { id, span, .. }: &TextToken| {
            (*id, String::new(), (span.start, span.end), None, type_id)
        };
        tokens.iter().map(to_entry).collect()
    };
    let encodings = (to_encoding(first, 0), second.map(|tokens| to_encoding(tokens, 1)));
    let encoding = tokenizer.post_process(encodings.0, encodings.1, true).map_err(failed)?;
    let to_span =
        |(&(start, end), &special): (&(usize, usize), &u32)| (special == 0).then_some(start..end);
    let offsets = encoding.get_offsets().iter().zip(encoding.get_special_tokens_mask());
    let spans: Vec<_> = offsets.map(to_span).collect();
    let mut text_indices = (0..spans.len()).filter(|index| spans[*index].is_some());
    let second_start = text_indices.nth(first.len()).unwrap_or(spans.len());
    Ok(Framed {
        ids: encoding.get_ids().to_vec(),
        types: encoding.get_type_ids().to_vec(),
        second_text: second_start..second_start + second.map_or(0, <[_]>::len),
        spans,
        ..Framed::default()
    })
}
