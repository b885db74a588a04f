//! Guesses from the text itself: what followed its last tokens where they came before.

/// Longer matches are all trusted alike.
const LONGEST_MATCH: usize = 16;
/// A token is guessed if it and those before it are at least this likely to be accepted. One more
/// token in a pass costs a tenth to a third of a step, so a guess then pays on any processor.
const LEAST_CHANCE: f32 = 0.4;
/// How far each outcome moves the estimate for its length.
const LEARNING_RATE: f32 = 0.125;

pub(super) struct Ngrams {
    /// For a match of each length from 1, how often the text has gone on as it did before.
    chances: [f32; LONGEST_MATCH],
    /// That of the tokens observed last.
    latest: Option<Match>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Match {
    length: usize,
    /// The place of the token that followed it.
    next: usize,
}

impl Ngrams {
    pub fn new() -> Self {
        // A third for two tokens, and four fifths for sixteen.
        let chances = std::array::from_fn(|index| (index + 1) as f32 / (index + 5) as f32);
        Self { chances, latest: None }
    }

    /// Call after each new token, with all of them. A match is judged whether or not it led to a
    /// guess, so learning that the text does not repeat costs no pass.
    pub fn observe(&mut self, tokens: &[u32]) {
        if let Some(Match { length, next }) = self.latest {
            let outcome = f32::from(tokens.get(next) == tokens.last());
            self.chances[length - 1] += LEARNING_RATE * (outcome - self.chances[length - 1]);
        }
        self.latest = longest_match(tokens);
    }

    /// Up to `most` tokens that are likely to follow `tokens`, which were the last observed.
    pub fn guess(&self, tokens: &[u32], most: usize) -> Vec<u32> {
        let Some(Match { length, next }) = self.latest else { return Vec::new() };
        let mut chance = 1.0;
        let likely = (length..length + most).take_while(|&length| {
            chance *= self.chances[length.min(LONGEST_MATCH) - 1];
            chance >= LEAST_CHANCE
        });
        // Past the end of the text, a copy goes on with the tokens that it has just copied.
        tokens[next..].iter().copied().cycle().take(likely.count()).collect()
    }
}

/// The longest end of `tokens` that came before; of several, the latest.
fn longest_match(tokens: &[u32]) -> Option<Match> {
    let last = tokens.last()?;
    let matches = (1..tokens.len()).filter(|&next| tokens[next - 1] == *last).map(|next| {
        let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        Match { length: pairs.take_while(|(earlier, later)| earlier == later).count(), next }
    });
    matches.max_by_key(|found| found.length)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// The passes that decoding `tokens` from `start` takes, and the guesses that they check.
    fn passes_and_guesses(tokens: &[u32], start: usize) -> (usize, usize) {
        let (mut ngrams, mut pending) = (Ngrams::new(), Vec::new());
        let (mut passes, mut guesses) = (0, 0);
        for length in start..tokens.len() {
            ngrams.observe(&tokens[..length]);
            if pending.first() == Some(&tokens[length - 1]) {
                pending.remove(0);
            } else {
                pending = ngrams.guess(&tokens[..length], 15);
                (passes, guesses) = (passes + 1, guesses + pending.len());
            }
        }
        (passes, guesses)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(longest_match(&[1, 2, 3, 9, 2, 4, 1, 2]), Some(Match { length: 2, next: 2 }));
        assert_eq!(longest_match(&[2, 3, 2, 4, 2]), Some(Match { length: 1, next: 3 }));
        assert_eq!(longest_match(&[1, 2, 3]), None);
    }

    #[test]
    fn a_copy_takes_few_passes() {
        let copied: Vec<u32> = (0..100).chain(0..100).collect();
        let (passes, _) = passes_and_guesses(&copied, 101);
        assert!(passes < 20, "{passes}");
    }

    #[test]
    fn text_whose_matches_mislead_is_hardly_guessed_at() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let tokens: Vec<u32> = (0..1500).map(|_| random.random_range(0..10)).collect();
        let (passes, guesses) = passes_and_guesses(&tokens, 500);
        // Even at a third of a step for each guess, 1,000 tokens take under 1,050 steps.
        assert!(passes + guesses / 3 < 1050, "{passes} {guesses}");
    }
}
