//! The ways a model reads text, each scored against the reference's logits for that text.
//!
//! `reference` has one row for each of `tokens`.

use std::ops::Range;

use ndarray::{ArrayView2, s};
use ortq_runtime::{Decoder, Keep, Logits};

use crate::{Accumulator, Error};

/// All tokens in one pass, with no cache.
pub fn score_prompt(
    decoder: &mut Decoder,
    tokens: &[u32],
    reference: ArrayView2<f32>,
) -> Result<Accumulator, Error> {
    let mut scores = Scores::new(tokens, reference, &(0..tokens.len()))?;
    scores.add(0..tokens.len(), &decoder.logits(tokens, Keep::All)?)?;
    Ok(scores.accumulator)
}

/// The tokens at `steps` one at a time, after those before them have filled the cache.
pub fn score_steps(
    decoder: &mut Decoder,
    tokens: &[u32],
    reference: ArrayView2<f32>,
    steps: Range<usize>,
) -> Result<Accumulator, Error> {
    let mut scores = Scores::new(tokens, reference, &steps)?;
    let mut cache = decoder.cache(steps.end);
    if steps.start > 0 {
        decoder.feed(&mut cache, &tokens[..steps.start], Keep::Last)?;
    }
    for step in steps {
        scores.add(step..step + 1, &decoder.feed(&mut cache, &tokens[step..=step], Keep::Last)?)?;
    }
    Ok(scores.accumulator)
}

/// All tokens through the cache, `chunk` at a time, as a long prompt is read.
pub fn score_chunks(
    decoder: &mut Decoder,
    tokens: &[u32],
    reference: ArrayView2<f32>,
    chunk: usize,
) -> Result<Accumulator, Error> {
    score_pieces(decoder, tokens, reference, tokens.chunks(chunk.max(1)))
}

/// All tokens through the cache: the first `prompt` of them at once, and then one at a time.
pub(crate) fn score_prompt_and_steps(
    decoder: &mut Decoder,
    tokens: &[u32],
    reference: ArrayView2<f32>,
    prompt: usize,
) -> Result<Accumulator, Error> {
    let (prompt, steps) = tokens.split_at_checked(prompt).ok_or(Error::NothingScored)?;
    score_pieces(decoder, tokens, reference, std::iter::once(prompt).chain(steps.chunks(1)))
}

fn score_pieces<'a>(
    decoder: &mut Decoder,
    tokens: &[u32],
    reference: ArrayView2<f32>,
    pieces: impl Iterator<Item = &'a [u32]>,
) -> Result<Accumulator, Error> {
    let mut scores = Scores::new(tokens, reference, &(0..tokens.len()))?;
    let mut cache = decoder.cache(tokens.len());
    let mut start = 0;
    for piece in pieces {
        scores.add(start..start + piece.len(), &decoder.feed(&mut cache, piece, Keep::All)?)?;
        start += piece.len();
    }
    Ok(scores.accumulator)
}

struct Scores<'a, 'b> {
    tokens: &'a [u32],
    reference: ArrayView2<'b, f32>,
    accumulator: Accumulator,
}

impl<'a, 'b> Scores<'a, 'b> {
    fn new(
        tokens: &'a [u32],
        reference: ArrayView2<'b, f32>,
        positions: &Range<usize>,
    ) -> Result<Self, Error> {
        if reference.nrows() != tokens.len() {
            return Err(Error::Rows { rows: reference.nrows(), tokens: tokens.len() });
        }
        if tokens.get(positions.clone()).is_none_or(<[u32]>::is_empty) {
            return Err(Error::NothingScored);
        }
        Ok(Self { tokens, reference, accumulator: Accumulator::default() })
    }

    fn add(&mut self, positions: Range<usize>, logits: &Logits) -> Result<(), Error> {
        let candidate =
            ArrayView2::from_shape((positions.len(), logits.vocab_size()), logits.as_slice())
                .map_err(|_| Error::Rows {
                    rows: logits.rows().count(),
                    tokens: positions.len(),
                })?;
        let next_tokens = &self.tokens[positions.start + 1..];
        self.accumulator.add(self.reference.slice(s![positions, ..]), candidate, next_tokens)
    }
}
