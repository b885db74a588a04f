//! The quality gate's measurement: a written model against float logits, on every path it will run.

use std::ops::Range;

use ndarray::Array2;
use ortq_runtime::Decoder;
use serde::{Deserialize, Serialize};

use crate::divergence::Bin;
use crate::passes::{score_chunks, score_prompt, score_steps};
use crate::{Accumulator, Divergence, Error, TokenScores};

/// Tokens a pass in the long window. Not a power of two, so chunks straddle the kernels' tiles.
const CHUNK: usize = 200;
/// How many tokens are in the cache when decoding starts, window by window. Kernels change with
/// the prompt's length, and short prompts cost little.
const PREFIXES: [usize; 6] = [1, 48, 7, 130, 20, 80];
const STEPS_PER_WINDOW: usize = 48;
const PROMPT_PASS: &str = "prompt pass";
pub(crate) const STEPS_PASS: &str = "cached decode steps";
pub(crate) const LONG_PASS: &str = "long window";

/// The tokens to verify on.
#[derive(Clone, Debug, Default)]
pub struct VerificationText {
    /// Each window with the name of its source.
    pub windows: Vec<(String, Vec<u32>)>,
    /// One window longer than the rest, or empty.
    pub long_window: Vec<u32>,
    /// How many of the windows' positions are also decoded through the cache.
    pub decode_steps: usize,
}

/// The result of [`verify`]: how far a model is from its float logits, on each path that it runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// Every position of every window, each window in one pass.
    pub prompt: Divergence,
    /// `prompt`, by source of text.
    pub sources: Vec<SourceDivergence>,
    /// `None` if the graph has no cache or no steps were asked for.
    pub decode: Option<DecodeDivergence>,
    /// The long window, read through the cache in chunks. `None` if there was none.
    pub long: Option<Divergence>,
    /// How `prompt`'s KL is spread over positions.
    pub kl_histogram: Vec<Bin>,
}

/// The part of the prompt pass that one source of text gave.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceDivergence {
    /// The name that its windows were given under.
    pub source: String,
    /// Over every position of those windows.
    #[serde(flatten)]
    pub divergence: Divergence,
}

/// The same positions, reached in two ways.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecodeDivergence {
    /// Decoded a token at a time through the KV cache.
    pub cached: Divergence,
    /// Read in one pass. A gap between the two points to the cache or to the one-token kernels.
    pub prompt: Divergence,
}

impl VerificationText {
    /// The token sequences that need reference logits, in the order [`verify`] numbers them.
    pub fn sequences(&self) -> Vec<Vec<u32>> {
        let long = Some(&self.long_window).filter(|tokens| !tokens.is_empty());
        self.windows.iter().map(|(_, tokens)| tokens).chain(long).cloned().collect()
    }

    /// The positions to decode in each window: the steps shared evenly among enough windows.
    fn decode_plan(&self) -> Vec<Range<usize>> {
        let sharers = self.decode_steps.div_ceil(STEPS_PER_WINDOW).min(self.windows.len());
        let mut left = self.decode_steps;
        let plan = |(index, (_, tokens)): (usize, &(String, Vec<u32>))| {
            let steps = left
                .div_ceil(sharers.saturating_sub(index).max(1))
                .min(tokens.len().saturating_sub(1));
            let start = PREFIXES[index % PREFIXES.len()].min(tokens.len() - steps);
            left -= steps;
            start..start + steps
        };
        self.windows.iter().enumerate().map(plan).collect()
    }
}

impl Verification {
    /// Each pass that the gate judges, with its name.
    pub fn passes(&self) -> impl Iterator<Item = (&'static str, &Divergence)> {
        let decode = self.decode.as_ref().map(|decode| (STEPS_PASS, &decode.cached));
        let long = self.long.as_ref().map(|long| (LONG_PASS, long));
        [(PROMPT_PASS, &self.prompt)].into_iter().chain(decode).chain(long)
    }

    /// One sentence for each pass that is over `max_kl` or not finite. Empty means passed.
    pub fn failures(&self, max_kl: f64) -> Vec<String> {
        self.passes().filter_map(|(name, divergence)| failure(name, divergence, max_kl)).collect()
    }
}

/// How the pass of this name misses `max_kl`, if it does.
pub(crate) fn failure(name: &str, divergence: &Divergence, max_kl: f64) -> Option<String> {
    match divergence {
        Divergence { non_finite: non_finite @ 1.., positions, .. } => {
            Some(format!("{name}: NaN or infinite logits at {non_finite} of {positions} positions"))
        }
        Divergence { kl, .. } if *kl <= max_kl => None,
        Divergence { kl, .. } => Some(format!("{name}: KL {kl:.5} is over max_kl {max_kl}")),
    }
}

/// Scores `decoder` on `text`. `reference(index)` gives the float logits of
/// [`text.sequences()[index]`](VerificationText::sequences); only one is held at a time.
pub fn verify<E: From<Error>>(
    decoder: &mut Decoder,
    text: &VerificationText,
    reference: impl FnMut(usize) -> Result<Array2<f32>, E>,
    progress: &dyn Fn(usize, usize),
) -> Result<Verification, E> {
    verify_tokens(decoder, text, reference, progress, &mut TokenScores::default())
}

/// As [`verify`], and adds each token's own score to `token_scores`.
pub fn verify_tokens<E: From<Error>>(
    decoder: &mut Decoder,
    text: &VerificationText,
    mut reference: impl FnMut(usize) -> Result<Array2<f32>, E>,
    progress: &dyn Fn(usize, usize),
    token_scores: &mut TokenScores,
) -> Result<Verification, E> {
    let plan =
        if decoder.has_cache() { text.decode_plan() } else { vec![0..0; text.windows.len()] };
    // A decode step takes about as long as this many tokens of a prompt.
    let cost =
        |steps: &Range<usize>| if steps.is_empty() { 0 } else { steps.start + 8 * steps.len() };
    let total = text.sequences().iter().map(Vec::len).chain(plan.iter().map(cost)).sum();
    let mut done = 0;
    progress(done, total);

    let [mut prompt, mut cached, mut uncached] = <[Accumulator; 3]>::default();
    let mut sources: Vec<(&String, Accumulator)> = Vec::new();
    for (index, ((source, tokens), steps)) in text.windows.iter().zip(plan).enumerate() {
        let reference = reference(index)?;
        let scores = score_prompt(decoder, tokens, reference.view())?;
        token_scores.record(PROMPT_PASS, (source, tokens), 0, &scores);
        if !steps.is_empty() {
            let stepped = score_steps(decoder, tokens, reference.view(), steps.clone())?;
            token_scores.record(STEPS_PASS, (source, tokens), steps.start, &stepped);
            cached.merge(&stepped);
            uncached.merge(&scores.part(steps.clone()));
        }
        prompt.merge(&scores);
        match sources.iter_mut().find(|(name, _)| *name == source) {
            Some((_, earlier)) => earlier.merge(&scores),
            None => sources.push((source, scores)),
        }
        done += tokens.len() + cost(&steps);
        progress(done, total);
    }

    let long = match text.long_window.as_slice() {
        [] => None,
        tokens if decoder.has_cache() => {
            Some(score_chunks(decoder, tokens, reference(text.windows.len())?.view(), CHUNK)?)
        }
        tokens => Some(score_prompt(decoder, tokens, reference(text.windows.len())?.view())?),
    };
    if let Some(scores) = &long {
        token_scores.record(LONG_PASS, (LONG_PASS, &text.long_window), 0, scores);
    }
    progress(total, total);

    let by_source = |(source, scores): (&String, Accumulator)| {
        scores.summary().map(|divergence| SourceDivergence { source: source.clone(), divergence })
    };
    let decode = cached.summary().ok().zip(uncached.summary().ok());
    Ok(Verification {
        prompt: prompt.summary()?,
        sources: sources.into_iter().map(by_source).collect::<Result<_, _>>()?,
        decode: decode.map(|(cached, prompt)| DecodeDivergence { cached, prompt }),
        long: long.as_ref().map(Accumulator::summary).transpose()?,
        kl_histogram: prompt.histogram(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_steps_follow_a_prompt_and_stay_inside_their_windows() {
        for lengths in [&[512; 8][..], &[1, 2, 30, 512], &[40], &[0, 1]] {
            for decode_steps in [0, 1, 50, 256, 10_000] {
                let windows =
                    lengths.iter().map(|&length| (String::new(), vec![0; length])).collect();
                let plan =
                    VerificationText { windows, decode_steps, ..Default::default() }.decode_plan();
                let possible: usize = lengths.iter().map(|length| length.saturating_sub(1)).sum();
                assert_eq!(plan.iter().map(Range::len).sum::<usize>(), decode_steps.min(possible));
                for (steps, &length) in plan.iter().zip(lengths) {
                    assert!(steps.is_empty() || steps.start >= 1 && steps.end <= length);
                }
            }
        }
    }
}
