//! Noticing that a reply goes round in a circle.

use serde::{Deserialize, Serialize};

const LONGEST_PERIOD: usize = 256;
const FEWEST_ROUNDS: usize = 3;
/// Shorter repeats are common in good text: a row of dashes, a list of zeros.
const SHORTEST_SPAN: usize = 32;

/// A run of tokens that came at least three times in a row, over at least 32 tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Loop {
    /// Where in the new tokens the first round starts, from 0.
    pub start: usize,
    /// The tokens in one round.
    pub period: usize,
}

pub(super) struct LoopDetector {
    /// For each period, how many of the latest tokens equal the one that far before them.
    matches: [usize; LONGEST_PERIOD],
}

impl LoopDetector {
    pub fn new() -> Self {
        Self { matches: [0; LONGEST_PERIOD] }
    }

    /// Call after each new token, with all of them.
    pub fn observe(&mut self, tokens: &[u32]) -> Option<Loop> {
        let (latest, earlier) = tokens.split_last()?;
        let mut found = None;
        for ((period, matches), token) in (1..).zip(&mut self.matches).zip(earlier.iter().rev()) {
            *matches = if token == latest { *matches + 1 } else { 0 };
            let span = *matches + period;
            if span >= SHORTEST_SPAN.max(FEWEST_ROUNDS * period) {
                found.get_or_insert(Loop { start: tokens.len() - span, period });
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_loop(tokens: &[u32]) -> Option<(usize, Loop)> {
        let mut detector = LoopDetector::new();
        (1..=tokens.len()).find_map(|length| Some((length, detector.observe(&tokens[..length])?)))
    }

    #[test]
    fn a_loop_is_found_as_soon_as_it_is_long_enough() {
        for (period, span) in [(1, 32), (5, 32), (11, 33), (256, 768)] {
            let tokens: Vec<u32> = (1000..1007).chain((0..period).cycle().take(900)).collect();
            assert_eq!(
                first_loop(&tokens),
                Some((7 + span, Loop { start: 7, period: period as usize }))
            );
        }
    }

    #[test]
    fn a_list_that_counts_and_a_sentence_said_twice_are_no_loops() {
        let list: Vec<u32> = (100..200).flat_map(|number| [number, 1, 2, 3, 4, 5]).collect();
        assert_eq!(first_loop(&list), None);
        assert_eq!(first_loop(&(0..40).cycle().take(100).collect::<Vec<_>>()), None);
    }
}
