//! Beam search, with the scoring and the stopping rules of transformers.

use rand::RngExt;

use super::engine::Engine;
use super::scores;
use super::sequence::{Sequence, check_finite};
use super::settings::{EarlyStopping, GenerationSettings};
use crate::{Cache, Error, Logits, Result};

struct Beam {
    /// The prompt, then the reply.
    tokens: Vec<u32>,
    score: f32,
}

/// A beam with one more token.
struct Candidate {
    parent: usize,
    token: u32,
    score: f32,
    /// What candidates are ordered by: the score, plus noise when sampling.
    rank: f32,
}

/// The best reply's tokens, or the best so far if interrupted. `cache` has read the prompt, giving `logits`.
pub(super) fn search(
    engine: &mut Engine,
    sequence: &mut Sequence,
    cache: &Cache,
    mut logits: Logits,
    settings: &GenerationSettings,
) -> Result<Vec<u32>> {
    let (prompt_length, width) = (sequence.prompt_length, settings.num_beams);
    let mut cache = cache.select([0])?;
    let mut running = vec![Beam { tokens: sequence.tokens.clone(), score: 0.0 }];
    let mut finished: Vec<Beam> = Vec::new();
    for length in 1..=sequence.limit {
        let per_length = |score: f32, length: usize| {
            score / (length as f64).powf(settings.length_penalty) as f32
        };
        let (mut next, mut parents) = (Vec::new(), Vec::new());
        for (place, candidate) in
            candidates(&running, &logits, sequence, settings)?.into_iter().enumerate()
        {
            let tokens = [&running[candidate.parent].tokens[..], &[candidate.token]].concat();
            if length == sequence.limit
                || sequence.is_ended_by(&tokens[prompt_length..], &engine.tokenizer, settings)?
            {
                if place < width {
                    finished.push(Beam { tokens, score: per_length(candidate.score, length) });
                }
            } else {
                next.push((candidate.parent, Beam { tokens, score: candidate.score }));
            }
        }
        finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        finished.truncate(width);
        next.sort_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
        running.clear();
        for (parent, beam) in next.into_iter().take(width) {
            parents.push(parent);
            running.push(beam);
        }

        let Some(leader) = running.first() else { break };
        let could_beat = |worst: &Beam| match settings.early_stopping {
            EarlyStopping::Eager => false,
            EarlyStopping::Never if settings.length_penalty > 0.0 => {
                per_length(leader.score, sequence.limit) > worst.score
            }
            _ => per_length(leader.score, length) > worst.score,
        };
        if !finished.get(width - 1).is_none_or(could_beat) {
            break;
        }
        if engine.is_interrupted() {
            return Ok(leader.tokens[prompt_length..].to_vec());
        }
        cache.reorder(&parents, prompt_length)?;
        let latest: Vec<_> =
            running.iter().filter_map(|beam| beam.tokens.last().copied()).collect();
        logits = engine.decoder.step(&mut cache, &latest)?;
    }
    let best = finished
        .first()
        .ok_or(Error::NoTokenAllowed { step: cache.tokens().len() - prompt_length + 1 })?;
    Ok(best.tokens[prompt_length..].to_vec())
}

/// The best continuations, in order: enough to fill the beams even if each meets every stop token.
fn candidates(
    running: &[Beam],
    logits: &Logits,
    sequence: &mut Sequence,
    settings: &GenerationSettings,
) -> Result<Vec<Candidate>> {
    let per_beam = settings.stop_tokens.len().max(1) + 1;
    let wanted = per_beam * settings.num_beams;
    let keep_best = |candidates: &mut Vec<Candidate>| {
        candidates.sort_by(|a, b| b.rank.total_cmp(&a.rank));
        candidates.truncate(wanted);
        candidates.get(wanted - 1).map_or(scores::FORBIDDEN, |last| last.rank)
    };
    let (mut best, mut edge, mut row) = (Vec::new(), scores::FORBIDDEN, Vec::new());
    for (parent, (beam, logits)) in running.iter().zip(logits.rows()).enumerate() {
        check_finite(logits, beam.tokens.len(), sequence.prompt_length)?;
        logits.clone_into(&mut row);
        scores::log_softmax(&mut row);
        scores::penalize(&mut row, &beam.tokens, sequence.prompt_length, settings);
        if settings.samples() {
            scores::filter(&mut row, settings, per_beam);
        }
        for (token, score) in (0..).zip(&row).filter(|(_, score)| **score > scores::FORBIDDEN) {
            let score = beam.score + score;
            // The highest scores after Gumbel noise are a draw without replacement.
            let noise = if settings.samples() {
                -(-sequence.random.random::<f64>().ln()).ln() as f32
            } else {
                0.0
            };
            if score + noise > edge {
                best.push(Candidate { parent, token, score, rank: score + noise });
                if best.len() == 2 * wanted {
                    edge = keep_best(&mut best);
                }
            }
        }
    }
    keep_best(&mut best);
    Ok(best)
}
