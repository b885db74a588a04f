//! How much speculative decoding gains on a reply that copies, and loses on one that does not.

use ortq_runtime::{GenerationSettings, Generator, Speculated};
use serde::Serialize;

use super::laps::Laps;
use crate::Error;

/// Model-written.
const PASSAGE: &str = "The harbour office opens at six, when the first pilot comes in to read the tide tables. \
    By seven the fish market has sold most of its catch, and porters wheel empty crates back along the quay. \
    A dredger works the northern channel twice a year, because silt from the river settles behind the breakwater. \
    Visiting yachts may stay three nights without charge; after that they pay by length, at the kiosk beside the crane. \
    In winter the ferry runs only on weekdays, and its captain decides each morning whether the swell allows a crossing.";
const OPENING: &str = "Nobody in the village had expected the letter, and when Marta opened it she";
/// How much of the passage is given again, for the reply to go on from.
const CUE_TOKENS: usize = 6;

/// The kinds of reply that speculation is timed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReplyKind {
    /// Greedy, after a passage and its first words again, which a language model goes on to copy.
    Copied,
    /// A story, sampled so that it does not fall into a loop that would be easy to guess.
    Free,
}

/// One reply, decoded without speculation and then with it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SpeculationTiming {
    /// After the first token, without speculation.
    pub plain_tokens_per_second: f64,
    /// The same with it.
    pub speculative_tokens_per_second: f64,
    /// What came of the guesses.
    pub speculated: Speculated,
}

/// Times `new_tokens` after the first, or as many as the context holds, on a generator that has
/// been given a [drafter](Generator::set_drafter).
pub fn time_speculation(
    generator: &mut Generator,
    kind: ReplyKind,
    new_tokens: usize,
) -> Result<SpeculationTiming, Error> {
    let text = if kind == ReplyKind::Copied { PASSAGE } else { OPENING };
    let mut prompt = generator.tokenizer().encode(text, false)?;
    prompt.truncate(generator.decoder_mut().context_length().unwrap_or(usize::MAX) / 2);
    if kind == ReplyKind::Copied {
        let cue = prompt[..CUE_TOKENS.min(prompt.len() / 2)].to_vec();
        prompt.extend(generator.tokenizer().encode("\n\n", false)?.into_iter().chain(cue));
    }
    let prompt = [generator.tokenizer().encode("", true)?, prompt].concat();
    let settings = GenerationSettings {
        max_new_tokens: 1 + new_tokens,
        do_sample: kind == ReplyKind::Free,
        temperature: 0.8,
        ignore_eos: true,
        ..GenerationSettings::default()
    };
    let time = |generator: &mut Generator| -> Result<_, Error> {
        let mut generation = generator.generate(&prompt, &settings)?;
        let rate = Laps::of(generation.by_ref())?.mean_rate().ok_or(Error::NothingScored)?;
        Ok((rate, generation.finish()?.speculated.unwrap_or_default()))
    };
    let drafter = generator.take_drafter();
    let plain = time(generator);
    drafter.map_or(Ok(()), |drafter| generator.set_drafter(drafter))?;
    let ((plain_tokens_per_second, _), (speculative_tokens_per_second, speculated)) =
        (plain?, time(generator)?);
    Ok(SpeculationTiming { plain_tokens_per_second, speculative_tokens_per_second, speculated })
}
