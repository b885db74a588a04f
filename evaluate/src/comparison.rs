//! A candidate beside its float reference: predictions on text, and replies to prompts.

use std::ops::Range;

use ndarray::{ArrayView2, s};
use ortq_runtime::{Decoder, Generator, Keep, Logits, Reply, StopReason};
use serde::Serialize;

use crate::replies::{Difference, greedy, reply};
use crate::verify::failure;
use crate::{Accumulator, Bin, DecodeDivergence, Divergence, Error};

/// Decoding is slow, so only this many steps of the first windows of each source are decoded.
const DECODED_WINDOWS: usize = 2;
const STEPS_PER_WINDOW: usize = 48;
/// A pass holds a row of logits for each token, and attention scores for each pair of them. So a
/// window longer than this is read through the caches, a chunk at a time.
const LONGEST_IN_ONE_PASS: usize = 1024;
const CHUNK: usize = 256;
/// The limit where a model has no cache to do that with.
const LONGEST_WITHOUT_CACHE: usize = 4096;

/// The result of [`compare`], over all sources together.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// The second half of every window, in one pass or, past 1,024 tokens, in chunks.
    pub prompt: Divergence,
    /// `None` if the candidate has no cache.
    pub decode: Option<DecodeDivergence>,
    /// The same figures for each source of text.
    pub sources: Vec<SourceComparison>,
    /// How `prompt`'s KL is spread over positions.
    pub kl_histogram: Vec<Bin>,
}

/// The part of a [`Comparison`] that one source of text gave.
#[derive(Clone, Debug, Serialize)]
pub struct SourceComparison {
    /// The name that the source was given under.
    pub source: String,
    /// The second half of each of its windows.
    #[serde(flatten)]
    pub prompt: Divergence,
    /// `None` if the candidate has no cache.
    pub decode: Option<DecodeDivergence>,
}

/// Greedy replies of one model, in the order of the prompts.
#[derive(Clone, Debug, Serialize)]
pub struct Replies {
    /// One for each prompt.
    pub generations: Vec<Answer>,
    /// The share of replies that loop.
    pub repetition_rate: f64,
    /// The share of replies that end on a stop token.
    pub stop_rate: f64,
}

/// One model's greedy reply to one prompt.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    /// The request, before any chat template.
    pub prompt: String,
    /// `None` if the model failed, as `error` then says.
    #[serde(flatten)]
    pub reply: Option<Reply>,
    /// Why there is no reply.
    pub error: Option<String>,
    /// Against the reference's reply.
    pub difference: Option<Difference>,
}

impl Comparison {
    /// One sentence for each pass that is over `max_kl` or not finite.
    pub fn failures(&self, max_kl: f64) -> Vec<String> {
        let decode = self.decode.as_ref().map(|decode| ("cached decode steps", &decode.cached));
        let passes = [("prompt pass", &self.prompt)].into_iter().chain(decode);
        passes.filter_map(|(name, divergence)| failure(name, divergence, max_kl)).collect()
    }
}

/// Refuses two models whose token ids do not mean the same. `text` is any sample of ids.
pub fn check_same_vocabulary(
    reference: &mut Generator,
    candidate: &mut Generator,
    text: &[u32],
) -> Result<(), Error> {
    let differ = |how: String| Err(Error::OtherVocabulary(how));
    let width = |model: &mut Generator| {
        model.decoder_mut().logits(&[0], Keep::Last).map(|logits| logits.vocab_size())
    };
    let (expected, found) = (width(reference)?, width(candidate)?);
    if expected != found {
        return differ(format!("their vocabularies have {expected} and {found} tokens"));
    }
    let (reference, candidate) = (reference.tokenizer(), candidate.tokenizer());
    for token in (0..).take(expected) {
        let (expected, found) = (reference.decode(&[token])?, candidate.decode(&[token])?);
        if expected != found {
            return differ(format!("token {token} is {expected:?} in one, {found:?} in the other"));
        }
    }
    let text = reference.decode(text)?;
    if reference.encode(&text, true)? != candidate.encode(&text, true)? {
        return differ("they turn the same text into different tokens".to_owned());
    }
    Ok(())
}

/// Scores each source's windows, holding the logits of one window, or of a chunk of a long one.
///
/// The first half of a window is only context, as in llama.cpp's perplexity tool. If a model has no
/// KV cache, windows of over 4,096 tokens are refused.
pub fn compare(
    reference: &mut Decoder,
    candidate: &mut Decoder,
    sources: &[(String, Vec<Vec<u32>>)],
    progress: &dyn Fn(usize, usize),
) -> Result<Comparison, Error> {
    let tokens = sources.iter().flat_map(|(_, windows)| windows).map(Vec::len).max().unwrap_or(0);
    if tokens > LONGEST_WITHOUT_CACHE && !(reference.has_cache() && candidate.has_cache()) {
        return Err(Error::WindowTooLong { tokens, most: LONGEST_WITHOUT_CACHE });
    }
    let total = sources.iter().map(|(_, windows)| windows.len()).sum();
    let (mut done, mut all, mut by_source) = (0, Scores::default(), Vec::new());
    for (source, windows) in sources {
        let mut scores = Scores::default();
        for (index, tokens) in windows.iter().enumerate().filter(|(_, tokens)| tokens.len() >= 2) {
            progress(done, total);
            let decodes = index < DECODED_WINDOWS && candidate.has_cache();
            let window = Scores::of_window(reference, candidate, tokens, decodes)?;
            scores.merge(&window);
            all.merge(&window);
            done += 1;
        }
        let (source, prompt) = (source.clone(), scores.prompt.summary()?);
        by_source.push(SourceComparison { source, prompt, decode: scores.decode() });
    }
    progress(total, total);
    Ok(Comparison {
        prompt: all.prompt.summary()?,
        decode: all.decode(),
        sources: by_source,
        kl_histogram: all.prompt.histogram(),
    })
}

#[derive(Default)]
struct Scores {
    prompt: Accumulator,
    cached: Accumulator,
    /// The prompt pass at the positions of `cached`.
    uncached: Accumulator,
}

impl Scores {
    fn of_window(
        reference: &mut Decoder,
        candidate: &mut Decoder,
        tokens: &[u32],
        decodes: bool,
    ) -> Result<Self, Error> {
        let scored = (tokens.len() / 2).min(tokens.len() - 2)..tokens.len() - 1;
        let steps = scored.start..scored.end.min(scored.start + STEPS_PER_WINDOW);
        let in_step = decodes && reference.has_cache();
        let mut scores = Self::default();
        if tokens.len() > LONGEST_IN_ONE_PASS && reference.has_cache() && candidate.has_cache() {
            scores.prompt = read_in_step(reference, candidate, tokens, scored, CHUNK)?;
        } else {
            let expected = reference.logits(tokens, Keep::All)?;
            let found = candidate.logits(tokens, Keep::All)?;
            let (expected, rows) = (matrix(&expected)?, s![scored.clone(), ..]);
            let next_tokens = &tokens[scored.start + 1..];
            scores.prompt.add(expected.slice(rows), matrix(&found)?.slice(rows), next_tokens)?;
            drop(found);
            if decodes && !in_step {
                scores.cached = crate::score_steps(candidate, tokens, expected, steps.clone())?;
            }
        }
        if decodes {
            scores.uncached = scores.prompt.part(0..steps.len());
        }
        if in_step {
            scores.cached = read_in_step(reference, candidate, tokens, steps, 1)?;
        }
        Ok(scores)
    }

    fn merge(&mut self, other: &Self) {
        self.prompt.merge(&other.prompt);
        self.cached.merge(&other.cached);
        self.uncached.merge(&other.uncached);
    }

    fn decode(&self) -> Option<DecodeDivergence> {
        let (cached, prompt) = (self.cached.summary().ok()?, self.uncached.summary().ok()?);
        Some(DecodeDivergence { cached, prompt })
    }
}

/// Scores the positions in `scored`, `width` of them in a pass. Both models read through their
/// caches, so that a model differs from itself by nothing.
fn read_in_step(
    reference: &mut Decoder,
    candidate: &mut Decoder,
    tokens: &[u32],
    scored: Range<usize>,
    width: usize,
) -> Result<Accumulator, Error> {
    let mut caches = (reference.cache(scored.end), candidate.cache(scored.end));
    let mut feed = |tokens: &[u32], keep| {
        let expected = reference.feed(&mut caches.0, tokens, keep)?;
        Ok::<_, Error>((expected, candidate.feed(&mut caches.1, tokens, keep)?))
    };
    for context in tokens[..scored.start].chunks(CHUNK) {
        feed(context, Keep::Last)?;
    }
    let mut scores = Accumulator::default();
    for start in scored.clone().step_by(width) {
        let (expected, found) = feed(&tokens[start..scored.end.min(start + width)], Keep::All)?;
        scores.add(matrix(&expected)?, matrix(&found)?, &tokens[start + 1..])?;
    }
    Ok(scores)
}

pub(crate) fn matrix(logits: &Logits) -> Result<ArrayView2<'_, f32>, Error> {
    let rows = logits.rows().len();
    ArrayView2::from_shape((rows, logits.vocab_size()), logits.as_slice())
        .map_err(|_| Error::NothingScored)
}

impl Replies {
    /// The reference's replies. Prompts go through its chat template, if it has one.
    pub fn of_reference(
        reference: &mut Generator,
        prompts: &[String],
        max_new_tokens: usize,
    ) -> Result<Self, Error> {
        let answer = |prompt: &String| {
            let tokens = reference.tokenizer().encode_prompt(prompt)?;
            let reply = Some(reply(reference, &tokens, &greedy(max_new_tokens))?);
            Ok(Answer { prompt: prompt.clone(), reply, error: None, difference: None })
        };
        prompts.iter().map(answer).collect::<Result<_, Error>>().map(Self::new)
    }

    /// The candidate's replies to the same tokens, each compared with the reference's.
    pub fn of_candidate(
        (reference, expected): (&mut Generator, &Self),
        candidate: &mut Generator,
        max_new_tokens: usize,
    ) -> Result<Self, Error> {
        let answer = |expected: &Answer| {
            let prompt = expected.prompt.clone();
            let tokens = reference.tokenizer().encode_prompt(&prompt)?;
            let found = match reply(candidate, &tokens, &greedy(max_new_tokens)) {
                Err(cancelled @ ortq_runtime::Error::Cancelled) => return Err(cancelled.into()),
                found => found,
            };
            let difference = match (&expected.reply, &found) {
                (Some(expected), Ok(found)) => {
                    Difference::find(&tokens, (reference, expected), (candidate, found))?
                }
                _ => None,
            };
            let error = found.as_ref().err().map(ToString::to_string);
            Ok(Answer { prompt, reply: found.ok(), error, difference })
        };
        expected.generations.iter().map(answer).collect::<Result<_, Error>>().map(Self::new)
    }

    fn new(generations: Vec<Answer>) -> Self {
        let share = |holds: fn(&Reply) -> bool| {
            let replies = generations.iter().filter_map(|answer| answer.reply.as_ref());
            replies.filter(|reply| holds(reply)).count() as f64 / generations.len().max(1) as f64
        };
        Self {
            repetition_rate: share(|reply| reply.repetition.is_some()),
            stop_rate: share(|reply| reply.stop_reason == StopReason::StopToken),
            generations,
        }
    }
}
