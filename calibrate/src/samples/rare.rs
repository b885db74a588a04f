//! Inputs that ordinary text rarely holds, and on which activations are largest.
//!
//! A model parks its attention on first tokens and separators, and gives them activations far beyond
//! the usual (attention sinks, Xiao et al., arXiv:2309.17453). A token that only repeats the first is
//! taken for another first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ortq_runtime::Tokenizer;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::drawn::SourceWindows;
use super::windows::opening;
use crate::data_error::Result;

const COMMON_TOKENS: usize = 32;
/// Vocabularies end in hundreds of reserved tokens, which were never trained.
const SPECIAL_TOKENS: usize = 48;

/// Windows of each kind of rare input, made from pieces of `text` and what the tokenizer knows.
///
/// A round is about 20 windows and 800 tokens. None is longer than the longest of `text`, and the
/// same seed gives the same windows.
pub fn rare_inputs(
    tokenizer: &Tokenizer,
    text: &[Vec<u32>],
    rounds: usize,
    seed: u64,
) -> Result<Vec<SourceWindows>> {
    let opening = opening(tokenizer)?;
    let bare = |window: &Vec<u32>| window.strip_prefix(&opening[..]).unwrap_or(window).to_vec();
    let mut special = tokenizer.as_ref().special_tokens();
    special.truncate(SPECIAL_TOKENS);
    let mut separators: Vec<u32> = tokenizer.as_ref().stop_tokens().collect();
    separators.extend(special.iter().take(2));
    let mut maker = Maker {
        tokenizer,
        text: text.iter().map(bare).filter(|window| !window.is_empty()).collect(),
        common: Vec::new(),
        special,
        separators,
        random: ChaCha8Rng::seed_from_u64(seed),
    };
    maker.common = commonest(&maker.text);

    let longest = text.iter().map(Vec::len).max().unwrap_or(0);
    let mut kinds = Vec::new();
    for (name, count, make) in KINDS {
        let mut windows = Vec::new();
        for turn in 0..count * rounds {
            let mut window = [opening.clone(), make(&mut maker, turn)].concat();
            window.retain(|token| tokenizer.as_ref().is_in_model(*token));
            window.truncate(longest);
            if window.len() > opening.len().max(1) && !windows.contains(&window) {
                windows.push(window);
            }
        }
        if !windows.is_empty() {
            kinds.push(SourceWindows { source: name.to_owned(), windows });
        }
    }
    Ok(kinds)
}

/// Texts that end after two random tokens. The same seed gives the same texts.
pub fn random_starts(tokenizer: &Tokenizer, count: usize, seed: u64) -> Result<Vec<Vec<u32>>> {
    let (opening, mut random) = (opening(tokenizer)?, ChaCha8Rng::seed_from_u64(seed));
    let start = |_| [opening.clone(), any_tokens(tokenizer, 2, &mut random)].concat();
    Ok((0..count).map(start).collect())
}

fn any_tokens(tokenizer: &Tokenizer, count: usize, random: &mut ChaCha8Rng) -> Vec<u32> {
    let vocabulary = tokenizer.as_ref().plain_tokens().max(1) as u32;
    (0..count).map(|_| random.random_range(0..vocabulary)).collect()
}

type Make = fn(&mut Maker, usize) -> Vec<u32>;

/// Each with how many windows of it a round has.
const KINDS: [(&str, usize, Make); 6] = [
    ("packed documents", 3, |maker, turn| maker.packed(maker.separators.clone(), turn)),
    ("special tokens", 2, |maker, turn| maker.packed(maker.special.clone(), turn)),
    ("repetition", 7, |maker, turn| maker.repetition(turn)),
    ("white space", 2, |maker, _| maker.white_space()),
    ("very short prompts", 4, |maker, _| maker.piece(2, 6)),
    ("random tokens", 4, |maker, _| any_tokens(maker.tokenizer, 64, &mut maker.random)),
];

struct Maker<'a> {
    tokenizer: &'a Tokenizer,
    text: Vec<Vec<u32>>,
    common: Vec<u32>,
    special: Vec<u32>,
    separators: Vec<u32>,
    random: ChaCha8Rng,
}

impl Maker<'_> {
    /// Some consecutive tokens, from anywhere in the text.
    fn piece(&mut self, shortest: usize, longest: usize) -> Vec<u32> {
        let Some(window) = self.text.choose(&mut self.random) else { return Vec::new() };
        let length = self.random.random_range(shortest..=longest).min(window.len());
        window[self.random.random_range(0..=window.len() - length)..][..length].to_vec()
    }

    /// Short documents with a marker after each. Every other one ends a sentence, as most do.
    fn packed(&mut self, markers: Vec<u32>, turn: usize) -> Vec<u32> {
        const DOCUMENTS: usize = 5;
        if markers.is_empty() {
            return Vec::new();
        }
        let mut window = Vec::new();
        for document in 0..DOCUMENTS {
            let (shortest, longest) = if document == 0 { (0, 8) } else { (3, 14) };
            window.extend(self.piece(shortest, longest));
            if !window.is_empty() && self.random.random() {
                let end = [".", ".", "!", "?", "\n"].choose(&mut self.random);
                window.extend(end.map(|end| self.encoded(end)).unwrap_or_default());
            }
            window.push(markers[(turn * DOCUMENTS + document) % markers.len()]);
        }
        window.extend(self.piece(4, 8));
        window
    }

    /// A common token, any token or a phrase, over and over, and then some text.
    fn repetition(&mut self, turn: usize) -> Vec<u32> {
        let (unit, times) = match turn % 7 {
            0 => (self.piece(2, 5), 8),
            1 | 2 => (self.piece(1, 1), self.random.random_range(3..=32)),
            _ => {
                let rank = (turn / 7 * 4 + turn % 7 - 3) % self.common.len().max(1);
                (
                    self.common.get(rank).into_iter().copied().collect(),
                    self.random.random_range(3..=24),
                )
            }
        };
        [unit.repeat(times), self.piece(4, 8)].concat()
    }

    fn white_space(&mut self) -> Vec<u32> {
        let count = self.random.random_range(2..=24);
        let runs = ["\n", "\n\n", " ", "  ", "    ", "\t", "\t\t", "\r\n"];
        let blank: String =
            (0..count).filter_map(|_| runs.choose(&mut self.random).copied()).collect();
        [self.encoded(&blank), self.piece(4, 10)].concat()
    }

    /// Nothing where the tokenizer cannot spell it.
    fn encoded(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text, false).unwrap_or_default()
    }
}

fn commonest(text: &[Vec<u32>]) -> Vec<u32> {
    let mut counts = BTreeMap::new();
    text.iter().flatten().for_each(|token| *counts.entry(*token).or_insert(0usize) += 1);
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts.into_iter().take(COMMON_TOKENS).map(|(token, _)| token).collect()
}

#[cfg(test)]
mod tests {
    use ortq_testing::TinyModel;

    use super::*;

    #[test]
    fn each_kind_holds_what_it_is_named_for_within_the_texts_length() {
        let folder = tempfile::tempdir().unwrap();
        TinyModel::default().write(folder.path());
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        let text =
            [tokenizer.encode(&"the tide turns and the boats wait. ".repeat(2), true).unwrap()];
        let kinds = rare_inputs(&tokenizer, &text, 2, 1).unwrap();
        assert_eq!(kinds, rare_inputs(&tokenizer, &text, 2, 1).unwrap());
        assert_ne!(kinds, rare_inputs(&tokenizer, &text, 2, 2).unwrap());
        assert_eq!(kinds.len(), KINDS.len());
        let mut windows = kinds.iter().flat_map(|kind| &kind.windows);
        assert!(windows.all(|window| (2..=text[0].len()).contains(&window.len())));

        let of = |name| &kinds.iter().find(|kind| kind.source == name).unwrap().windows;
        let end = tokenizer.as_ref().stop_tokens().next().unwrap();
        assert!(of("packed documents").iter().any(|w| w[1..w.len() - 1].contains(&end)));
        assert!(of("repetition").iter().any(|w| w.windows(3).any(|run| run == [run[0]; 3])));
        assert!(rare_inputs(&tokenizer, &[], 2, 1).unwrap().is_empty());
    }
}
