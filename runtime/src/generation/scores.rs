//! Penalties, filters and the choice of a token. A forbidden token's score is minus infinity.

use rand::{Rng, RngExt};

use super::settings::GenerationSettings;

pub(super) const FORBIDDEN: f32 = f32::NEG_INFINITY;

/// The token after `tokens`, if any is allowed. `scores` start as its logits.
pub(super) fn choose(
    scores: &mut [f32],
    tokens: &[u32],
    prompt_length: usize,
    settings: &GenerationSettings,
    random: &mut impl Rng,
) -> Option<u32> {
    penalize(scores, tokens, prompt_length, settings);
    if !settings.samples() {
        return best(scores);
    }
    filter(scores, settings, 1);
    draw(scores, random)
}

/// Applies the penalties and bans to the scores of the token after `tokens`.
pub(super) fn penalize(
    scores: &mut [f32],
    tokens: &[u32],
    prompt_length: usize,
    settings: &GenerationSettings,
) {
    let mut change = |token: u32, to: &dyn Fn(f32) -> f32| {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = to(*score);
        }
    };
    let reply = &tokens[prompt_length..];
    if settings.repetition_penalty != 1.0 {
        let penalty = settings.repetition_penalty as f32;
        for (token, _) in counts(tokens) {
            change(token, &|score| if score < 0.0 { score * penalty } else { score / penalty });
        }
    }
    if settings.frequency_penalty != 0.0 || settings.presence_penalty != 0.0 {
        for (token, count) in counts(reply) {
            change(token, &|score| {
                score
                    - (settings.frequency_penalty * count as f64 + settings.presence_penalty) as f32
            });
        }
    }
    let size = settings.no_repeat_ngram_size;
    if (1..=tokens.len()).contains(&size) {
        let repeats = tokens.windows(size).filter(|gram| tokens.ends_with(&gram[..size - 1]));
        repeats.for_each(|gram| change(gram[size - 1], &|_| FORBIDDEN));
    }
    let too_early =
        if reply.len() < settings.min_new_tokens { settings.stop_tokens.as_slice() } else { &[] };
    settings
        .suppress_tokens
        .iter()
        .chain(too_early)
        .for_each(|&token| change(token, &|_| FORBIDDEN));
}

fn counts(tokens: &[u32]) -> Vec<(u32, usize)> {
    let mut sorted = tokens.to_vec();
    sorted.sort_unstable();
    sorted.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect()
}

/// Temperature, top-k, top-p and min-p, in transformers' order. The best `spared` tokens stay.
pub(super) fn filter(scores: &mut [f32], settings: &GenerationSettings, spared: usize) {
    // The floor keeps a vanishing temperature from overflowing the scores.
    let temperature = (settings.temperature as f32).max(1e-20);
    scores.iter_mut().for_each(|score| *score /= temperature);

    let top_k = settings.top_k.max(spared);
    if settings.top_k > 0 && top_k < scores.len() {
        let edge = *scores.to_vec().select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1;
        scores.iter_mut().filter(|score| **score < edge).for_each(|score| *score = FORBIDDEN);
    }
    if settings.top_p == 1.0 && settings.min_p == 0.0 {
        return;
    }
    let mut rising: Vec<_> = weights(scores).collect();
    rising.sort_by(|(a, _), (b, _)| scores[*a].total_cmp(&scores[*b]));
    let total: f64 = rising.iter().map(|(_, weight)| weight).sum();
    let mut tail = 0.0;
    for &(token, weight) in &rising[..rising.len().saturating_sub(spared)] {
        tail += weight / total;
        if tail <= 1.0 - settings.top_p || weight < settings.min_p {
            scores[token] = FORBIDDEN;
        }
    }
}

/// Each allowed token with its probability relative to the likeliest one's.
fn weights(scores: &[f32]) -> impl Iterator<Item = (usize, f64)> {
    let top = scores.iter().copied().fold(FORBIDDEN, f32::max);
    let allowed = scores.iter().enumerate().filter(|(_, score)| **score > FORBIDDEN);
    allowed.map(move |(token, score)| (token, f64::from((score - top).exp())))
}

/// The first of the highest-scoring tokens, if any is allowed.
fn best(scores: &[f32]) -> Option<u32> {
    const RUN: usize = 64;
    let (mut best, mut top) = (None, FORBIDDEN);
    for (first, run) in (0..).step_by(RUN).zip(scores.chunks(RUN)) {
        // This vectorizes, and few runs hold a better token.
        if !run.iter().fold(false, |any, &score| any | (score > top)) {
            continue;
        }
        for (token, &score) in (first..).zip(run) {
            if score > top {
                (best, top) = (Some(token), score);
            }
        }
    }
    best
}

/// A token drawn from the softmax of `scores`, using one random number.
fn draw(scores: &[f32], random: &mut impl Rng) -> Option<u32> {
    let mut remaining =
        random.random::<f64>() * weights(scores).map(|(_, weight)| weight).sum::<f64>();
    let drawn = weights(scores).find(|(_, weight)| {
        remaining -= weight;
        remaining < 0.0
    });
    drawn.map(|(token, _)| token as u32).or_else(|| best(scores))
}

pub(super) fn log_softmax(scores: &mut [f32]) {
    let top = scores.iter().copied().fold(FORBIDDEN, f32::max);
    let log_total = weights(scores).map(|(_, weight)| weight).sum::<f64>().ln() as f32;
    scores.iter_mut().for_each(|score| *score = *score - top - log_total);
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use serde::Deserialize;

    use super::*;

    #[test]
    fn penalties_and_filters_equal_those_of_transformers() {
        #[derive(Deserialize)]
        struct Case {
            settings: serde_json::Value,
            history: Vec<u32>,
            logits: Vec<f32>,
            scores: Vec<Option<f32>>,
        }
        let lines = include_str!("../../tests/fixtures/filters.jsonl").lines();
        assert!(lines.clone().count() > 30);
        for line in lines {
            let Case { settings: given, history, mut logits, scores } =
                serde_json::from_str(line).unwrap();
            let mut settings = GenerationSettings::deserialize(&given).unwrap();
            settings.top_k = given["top_k"].as_u64().unwrap_or(0) as usize;
            penalize(&mut logits, &history, 4, &settings);
            filter(&mut logits, &settings, 1);
            for (ours, theirs) in logits.iter().zip(&scores) {
                let same = theirs.map_or(*ours == FORBIDDEN, |theirs| (ours - theirs).abs() < 1e-5);
                assert!(same, "{given}: {logits:?} is not {scores:?}");
            }
        }
    }

    #[test]
    fn frequency_and_presence_count_the_reply_only() {
        let settings = GenerationSettings {
            frequency_penalty: 0.5,
            presence_penalty: 2.0,
            ..Default::default()
        };
        let mut scores = [1.0; 4];
        penalize(&mut scores, &[0, 0, 1, 2, 1, 1], 2, &settings);
        assert_eq!(scores, [1.0, -2.5, -1.5, 1.0]);
    }

    #[test]
    fn the_best_token_is_the_first_of_the_highest_wherever_it_lies() {
        for token in 0..199 {
            let mut scores: Vec<f32> = (0..200).map(|at| (at * 37 % 101) as f32).collect();
            scores[0] = f32::NAN;
            (scores[token], scores[199]) = (101.0, 101.0);
            assert_eq!(best(&scores), Some(token as u32));
        }
        assert_eq!(best(&[FORBIDDEN; 70]), None);
    }

    #[test]
    fn draws_follow_the_softmax() {
        let expected = [0.1f32, 0.0, 0.6, 0.3];
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut shares = [0.0; 4];
        for _ in 0..20_000 {
            shares[draw(&expected.map(|p| p.ln() + 7.0), &mut random).unwrap() as usize] +=
                1.0 / 20_000.0;
        }
        assert_eq!(shares[1], 0.0);
        assert!(
            shares.iter().zip(expected).all(|(share, p): (&f32, _)| (share - p).abs() < 0.012),
            "{shares:?}"
        );
    }
}
