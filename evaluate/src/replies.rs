//! Greedy replies, and where two of them part.

use ortq_runtime::{Decoder, GenerationSettings, Generator, Keep, Reply};
use serde::{Deserialize, Serialize};

use crate::Error;

/// Nats. Rounding noise of the size that a good int8 model has can overturn a smaller lead.
const NEAR_TIE: f64 = 0.5;

/// The first token at which two greedy replies differ.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// Counted from 1 among the new tokens.
    pub token: usize,
    /// The text of the token that the reference chose.
    pub reference_token: String,
    /// The text of the token that the candidate chose.
    pub candidate_token: String,
    /// The log-probability by which the reference preferred its token to the candidate's as it
    /// chose. Never negative.
    pub reference_margin: f64,
    /// The same for the candidate.
    pub candidate_margin: f64,
    /// Both margins are small, so the replies part by chance and not by damage.
    pub near_tie: bool,
}

impl Difference {
    /// `None` if one reply is the start of the other.
    pub(crate) fn find(
        prompt: &[u32],
        (reference, expected): (&mut Generator, &Reply),
        (candidate, found): (&mut Generator, &Reply),
    ) -> Result<Option<Self>, Error> {
        let Some((index, [theirs, ours])) = first_difference(expected, found) else {
            return Ok(None);
        };
        let (expected, found) = (&expected.token_ids[..=index], &found.token_ids[..=index]);
        // A GPU need not repeat itself to the last bit; what it chose was then level with the other.
        let reference_margin = lead(reference.decoder_mut(), prompt, expected, ours)?.max(0.0);
        let candidate_margin = lead(candidate.decoder_mut(), prompt, found, theirs)?.max(0.0);
        Ok(Some(Self {
            token: index + 1,
            reference_token: token_text(reference, theirs)?,
            candidate_token: token_text(reference, ours)?,
            reference_margin,
            candidate_margin,
            near_tie: reference_margin < NEAR_TIE && candidate_margin < NEAR_TIE,
        }))
    }
}

/// The first token at which one model's greedy replies with and without its cache differ.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheDifference {
    /// Counted from 1 among the new tokens.
    pub token: usize,
    /// The text of the token that was chosen with the cache.
    pub cached_token: String,
    /// The text of the token that was chosen without it.
    pub uncached_token: String,
    /// The logits by which each led the other as it was chosen, added together: how far the two
    /// ways of decoding disagree.
    pub margin: f64,
    /// The margin is small, so the replies part by rounding and not by a fault of the cache.
    pub near_tie: bool,
}

impl CacheDifference {
    /// Both replies are to `prompt`. `None` if one is the start of the other.
    pub fn find(
        generator: &mut Generator,
        prompt: &[u32],
        cached: &Reply,
        uncached: &Reply,
    ) -> Result<Option<Self>, Error> {
        let Some((index, [with, without])) = first_difference(cached, uncached) else {
            return Ok(None);
        };
        let decoder = generator.decoder_mut();
        let read = [prompt, &cached.token_ids[..index]].concat();
        // A repetition penalty shifts the two leads by opposite amounts, which leaves their sum.
        let margin = lead(decoder, prompt, &cached.token_ids[..=index], without)?
            + gap(decoder.logits(&read, Keep::Last)?.last(), without, with)?;
        Ok(Some(Self {
            token: index + 1,
            cached_token: token_text(generator, with)?,
            uncached_token: token_text(generator, without)?,
            margin: margin.abs(),
            near_tie: margin.abs() < 2.0 * NEAR_TIE,
        }))
    }
}

/// Whether each token of `reply` has the top logit in one uncached pass over `prompt` and the
/// reply. If so, a model that rounds alike in passes of any length gives that reply with no cache.
pub fn uncached_reply_agrees(
    decoder: &mut Decoder,
    prompt: &[u32],
    reply: &Reply,
) -> Result<bool, ortq_runtime::Error> {
    let Some((_, earlier)) = reply.token_ids.split_last() else { return Ok(false) };
    let logits = decoder.logits(&[prompt, earlier].concat(), Keep::All)?;
    let mut rows = logits.rows().rev().zip(reply.token_ids.iter().rev());
    Ok(rows.all(|(row, &token)| {
        row.get(token as usize).is_some_and(|chosen| row.iter().all(|logit| logit <= chosen))
    }))
}

/// Its index, and each reply's token there.
fn first_difference(one: &Reply, other: &Reply) -> Option<(usize, [u32; 2])> {
    let pairs = one.token_ids.iter().zip(&other.token_ids).map(|(&a, &b)| [a, b]);
    pairs.enumerate().find(|(_, [a, b])| a != b)
}

/// With no penalties, whatever the model's config says, so that each token is the top logit.
/// The prompt is read in one pass, as [`follow`] reads it.
pub(crate) fn greedy(max_new_tokens: usize) -> GenerationSettings {
    GenerationSettings {
        max_new_tokens,
        prefill_chunk_size: usize::MAX,
        ..GenerationSettings::default()
    }
}

pub(crate) fn reply(
    generator: &mut Generator,
    prompt: &[u32],
    settings: &GenerationSettings,
) -> Result<Reply, ortq_runtime::Error> {
    generator.generate(prompt, settings)?.finish()
}

/// A special token has no text, so it is shown by its id.
pub(crate) fn token_text(generator: &Generator, token: u32) -> Result<String, Error> {
    let text = generator.tokenizer().decode(&[token])?;
    Ok(if text.is_empty() { format!("<token {token}>") } else { text })
}

/// By how much the last token of a greedy `reply` led `other` when it was chosen.
///
/// The reply is read again a token at a time, as it was made. One pass over it all rounds otherwise,
/// and at a near-tie can prefer the other token.
fn lead(decoder: &mut Decoder, prompt: &[u32], reply: &[u32], other: u32) -> Result<f64, Error> {
    let mut last = Vec::new();
    follow(decoder, prompt, reply, |_, scores| scores.clone_into(&mut last))?;
    gap(&last, *reply.last().ok_or(Error::NothingScored)?, other)
}

/// By how much `own` is ahead of `other`.
fn gap(scores: &[f32], own: u32, other: u32) -> Result<f64, Error> {
    let score = |token: u32| {
        let outside = Error::Token { token, vocabulary: scores.len() };
        scores.get(token as usize).map(|score| f64::from(*score)).ok_or(outside)
    };
    Ok(score(own)? - score(other)?)
}

/// Decodes `tokens` after `prompt`, giving the log-probabilities from which each was to be chosen.
pub(crate) fn follow(
    decoder: &mut Decoder,
    prompt: &[u32],
    tokens: &[u32],
    mut observe: impl FnMut(usize, &[f32]),
) -> Result<(), Error> {
    decode(decoder, prompt, tokens.len(), |step, log_probabilities| {
        observe(step, log_probabilities);
        tokens.get(step).copied()
    })
}

/// Decodes up to `most` tokens after `prompt`. `choose` is given each step's log-probabilities, and
/// says which token to read next, if any.
pub(crate) fn decode(
    decoder: &mut Decoder,
    prompt: &[u32],
    most: usize,
    mut choose: impl FnMut(usize, &[f32]) -> Option<u32>,
) -> Result<(), Error> {
    let mut cache = decoder.cache(prompt.len() + most);
    let mut input = prompt.to_vec();
    for step in 0..most {
        let logits = decoder.feed(&mut cache, &input, Keep::Last)?;
        let peak = logits.last().iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.last().iter().map(|logit| f64::from((logit - peak).exp())).sum();
        let shift = peak + total.ln() as f32;
        let log_probabilities: Vec<_> = logits.last().iter().map(|logit| logit - shift).collect();
        let Some(token) = choose(step, &log_probabilities) else { break };
        input = vec![token];
    }
    Ok(())
}
