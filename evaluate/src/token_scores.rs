//! Every token that a gate has scored, so that the few which a mean hides can be found.

use crate::{Accumulator, own_kernels, verify};

/// The score of each token of each pass. It keeps a few numbers a token, and no logits.
#[derive(Clone, Debug, Default)]
pub struct TokenScores {
    passes: Vec<ScoredPass>,
}

#[derive(Clone, Debug)]
struct ScoredPass {
    name: &'static str,
    source: String,
    tokens: Vec<u32>,
    /// The position of the first score.
    start: usize,
    scores: Accumulator,
}

/// A position at which a model's prediction was scored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ScoredToken<'a> {
    /// The pass that gave this score, as the gate's failures name it.
    pub pass: &'static str,
    /// The name that the text was given under.
    pub source: &'a str,
    /// All that the model had read. The last of them is the token.
    pub tokens: &'a [u32],
    /// KL(reference ‖ candidate) of what follows it, in nats.
    pub kl: f64,
    /// The token that the reference and the candidate each found likeliest next.
    pub top_tokens: [u32; 2],
}

impl ScoredToken<'_> {
    /// Whether its pass decoded one token at a time through the cache.
    pub fn is_decode_step(&self) -> bool {
        [verify::STEPS_PASS, own_kernels::STEPS_PASS].contains(&self.pass)
    }

    /// Whether it is in the long window, which joins the text of several sources.
    pub fn is_in_long_window(&self) -> bool {
        self.pass == verify::LONG_PASS
    }

    /// Whether its pass ran on ortq's kernels and not on ONNX Runtime's.
    pub fn used_custom_kernels(&self) -> bool {
        [own_kernels::PROMPT_PASS, own_kernels::STEPS_PASS].contains(&self.pass)
    }
}

impl TokenScores {
    /// `scores` are of `tokens` from the position `start` on.
    pub(crate) fn record(
        &mut self,
        name: &'static str,
        (source, tokens): (&str, &[u32]),
        start: usize,
        scores: &Accumulator,
    ) {
        let (source, tokens, scores) = (source.to_owned(), tokens.to_vec(), scores.clone());
        self.passes.push(ScoredPass { name, source, tokens, start, scores });
    }

    /// The scores of the first pass that read these tokens from their start.
    pub(crate) fn of(&self, tokens: &[u32]) -> Option<&Accumulator> {
        let pass = self.passes.iter().find(|pass| pass.start == 0 && pass.tokens == tokens);
        pass.map(|pass| &pass.scores)
    }

    /// Up to `count` tokens with the highest KL, worst first. One fault often spoils the tokens
    /// after it too, so each text gives only its worst.
    pub fn worst(&self, count: usize) -> Vec<ScoredToken<'_>> {
        let mut ranked: Vec<_> = self.passes.iter().filter_map(ScoredPass::worst).collect();
        ranked.sort_by(|(_, a), (_, b)| b.kl.total_cmp(&a.kl));
        let mut chosen: Vec<(&[u32], ScoredToken)> = Vec::new();
        for (text, token) in ranked {
            let repeats = |(other, earlier): &(&[u32], ScoredToken)| {
                *other == text || earlier.tokens == token.tokens
            };
            if chosen.len() < count && !chosen.iter().any(repeats) {
                chosen.push((text, token));
            }
        }
        chosen.into_iter().map(|(_, token)| token).collect()
    }
}

impl ScoredPass {
    /// With the whole of its text.
    fn worst(&self) -> Option<(&[u32], ScoredToken<'_>)> {
        let (index, kl, top_tokens) = self.scores.worst()?;
        let tokens = self.tokens.get(..=self.start + index)?;
        let token = ScoredToken { pass: self.name, source: &self.source, tokens, kl, top_tokens };
        Some((&self.tokens, token))
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    /// The reference favours token 0, and the candidate token 1 by each of `errors`.
    fn scores(errors: &[f32]) -> Accumulator {
        let reference = Array2::from_shape_fn((errors.len(), 2), |(_, id)| f32::from(id == 0));
        let candidate = Array2::from_shape_fn(reference.dim(), |(row, id)| [1.0, errors[row]][id]);
        let mut scores = Accumulator::default();
        scores.add(reference.view(), candidate.view(), &[]).unwrap();
        scores
    }

    #[test]
    fn each_text_gives_its_worst_token_by_whichever_pass_found_it() {
        let mut all = TokenScores::default();
        all.record("prompt", ("a", &[5, 6, 7, 8]), 0, &scores(&[0.0, 3.0, 2.5, 0.0]));
        all.record("steps", ("a", &[5, 6, 7, 8]), 1, &scores(&[0.0, 4.0]));
        all.record("prompt", ("b", &[9, 9]), 0, &scores(&[0.5, 0.0]));
        all.record("prompt", ("c", &[1, 2, 3]), 0, &scores(&[0.0, f32::NAN, f32::NAN]));

        let worst = all.worst(9);
        let found: Vec<_> = worst.iter().map(|one| (one.pass, one.source, one.tokens)).collect();
        let expected: [(_, _, &[u32]); 3] =
            [("prompt", "c", &[1, 2]), ("steps", "a", &[5, 6, 7]), ("prompt", "b", &[9])];
        assert_eq!(found, expected);
        assert_eq!((worst[0].kl, worst[1].top_tokens), (f64::INFINITY, [0, 1]));
        assert_eq!(all.worst(1).len(), 1);
    }
}
