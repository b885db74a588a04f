//! Tokens a second, for reading a prompt and for decoding after it.

mod encoding;
mod laps;
mod speculation;

use ortq_runtime::{Decoder, GenerationSettings, Generator, Keep};
use serde::{Deserialize, Serialize};

use crate::Error;
pub use encoding::{EncoderSpeed, EncoderWorkload, time_encoder};
use laps::Laps;
pub use speculation::{ReplyKind, SpeculationTiming, time_speculation};

const PROMPT_TOKENS: usize = 128;
const DECODE_STEPS: usize = 16;
/// Without a cache each step reads the whole prompt again.
const UNCACHED_STEPS: usize = 3;
/// Any ordinary text does: a pass takes as long whichever tokens it reads.
const TEXT: &str =
    "The ferry leaves at nine, and the crossing takes about an hour in calm weather. ";

/// How fast a model's own passes are, without choosing tokens or turning them into text.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// The length of the prompt that both figures were taken with.
    pub prompt_tokens: usize,
    /// From one pass over the whole prompt.
    pub prompt_tokens_per_second: f64,
    /// From the median step, which other work on the machine disturbs least.
    pub decode_tokens_per_second: f64,
}

/// How much to generate while timing. A short context cuts each figure down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workload {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Tokens to decode through the KV cache, after the first.
    pub new_tokens: usize,
    /// Tokens to decode with no KV cache, at most `new_tokens`; zero skips that.
    pub uncached_tokens: usize,
}

/// How fast a model generates, as a program that streams its reply sees it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The prompt's length: less than was asked for where the context is short.
    pub prompt_tokens: usize,
    /// The tokens to decode after the first, likewise.
    pub new_tokens: usize,
    /// Of the first prompt, which in a new session also pages in the weights.
    pub first_token_seconds: f64,
    /// Of the second prompt.
    pub prompt_tokens_per_second: f64,
    /// The mean over the new tokens. `None` for a graph with no cache.
    pub decode_tokens_per_second: Option<f64>,
    /// The same when every step reads the whole text again. `None` if that was skipped.
    pub uncached_tokens_per_second: Option<f64>,
}

impl Workload {
    /// A workload of these sizes.
    pub fn new(prompt_tokens: usize, new_tokens: usize, uncached_tokens: usize) -> Self {
        Self { prompt_tokens, new_tokens, uncached_tokens }
    }

    /// The most of it that `room` tokens hold, of which the prompt may have at least half.
    fn within(self, room: usize) -> Self {
        let new_tokens = self.new_tokens.min(room / 2);
        let prompt_tokens = self.prompt_tokens.min(room - new_tokens);
        Self::new(prompt_tokens, new_tokens, self.uncached_tokens.min(new_tokens))
    }
}

/// Times a prompt and the steps after it, with `tokens` repeated as far as needed. The model is
/// fed these and not its own choices, so two models do the same work.
pub fn measure_speed(decoder: &mut Decoder, tokens: &[u32]) -> Result<Speed, Error> {
    let steps = if decoder.has_cache() { DECODE_STEPS } else { UNCACHED_STEPS };
    let length = decoder.context_length().unwrap_or(usize::MAX).min(PROMPT_TOKENS + steps);
    let tokens = repeated(tokens, length);
    if tokens.len() < 2 {
        return Err(Error::NothingScored);
    }
    let prompt_tokens = tokens.len().saturating_sub(steps).max(tokens.len() / 2);
    let (prompt, rest) = tokens.split_at(prompt_tokens);

    // The first run of a session also pages in its weights.
    decoder.logits(&tokens[..1], Keep::Last)?;
    let mut cache = decoder.cache(tokens.len());
    let passes = std::iter::once(prompt).chain(rest.chunks(1));
    let laps = Laps::of(passes.map(|new| decoder.feed(&mut cache, new, Keep::Last)))?;
    Ok(Speed {
        prompt_tokens,
        prompt_tokens_per_second: prompt_tokens as f64 / laps.prompt,
        decode_tokens_per_second: laps.median_rate().ok_or(Error::NothingScored)?,
    })
}

/// Times greedy generation, past any stop token: a first prompt, a second with its reply, and a
/// third without the cache.
///
/// `before_uncached` is called between the last two. That is when to read the peak memory, which
/// uncached passes would raise.
pub fn time_generation(
    generator: &mut Generator,
    workload: Workload,
    before_uncached: impl FnOnce(),
) -> Result<Timing, Error> {
    let room = generator.decoder_mut().context_length().unwrap_or(usize::MAX).saturating_sub(1);
    let Workload { prompt_tokens, new_tokens, uncached_tokens } = workload.within(room);
    let prompt = repeated(&generator.tokenizer().encode(TEXT, false)?, prompt_tokens);
    let has_cache = generator.decoder_mut().has_cache();
    let mut generate = |steps: usize, use_cache| {
        let settings = GenerationSettings {
            max_new_tokens: 1 + steps,
            use_cache,
            ignore_eos: true,
            ..GenerationSettings::default()
        };
        Laps::of(generator.generate(&prompt, &settings)?)
    };

    let first = generate(0, has_cache)?;
    let second = generate(if has_cache { new_tokens } else { 0 }, has_cache)?;
    before_uncached();
    let uncached = (uncached_tokens > 0).then(|| generate(uncached_tokens, false)).transpose()?;
    Ok(Timing {
        prompt_tokens,
        new_tokens,
        first_token_seconds: first.prompt,
        prompt_tokens_per_second: prompt_tokens as f64 / second.prompt,
        decode_tokens_per_second: second.mean_rate(),
        uncached_tokens_per_second: uncached.and_then(|laps| laps.mean_rate()),
    })
}

fn repeated(tokens: &[u32], length: usize) -> Vec<u32> {
    tokens.iter().copied().cycle().take(length).collect()
}
