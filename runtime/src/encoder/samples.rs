//! Any text as the kind of input that an encoder meets: queries, passages and pairs.

use std::collections::VecDeque;

use super::framer::{Framer, Text};
use crate::{EncoderTask, Result};

/// About what English takes.
const BYTES_A_TOKEN: usize = 4;
/// In calibration most tokens should come from long texts, and some special tokens from short ones.
const CALIBRATION_TOKENS: [usize; 8] = [512, 128, 512, 16, 512, 256, 512, 48];
/// A judge needs many texts more than long ones.
const TRIAL_TOKENS: [usize; 6] = [48, 24, 96, 32, 12, 64];
const QUERY_WORDS: [usize; 3] = [10, 4, 7];
/// Where no word ends, as in Chinese.
const QUERY_CHARACTERS: usize = 120;
/// An answer needs a context of several sentences to be chosen from.
const TRIAL_CONTEXT_TOKENS: [usize; 4] = [96, 48, 160, 64];
/// A generated question replaces this many words of its context with a question word.
const ANSWER_WORDS: usize = 2;
/// The words of a context that a question is made from, so that truncation keeps its answer.
const MAX_SCANNED_WORDS: usize = 256;
const QUESTION_WORDS: [&str; 5] = ["What", "Who", "Where is", "When", "How many"];
/// A classifier may be meant for pairs, so one sample of prose in this many is one.
const PAIR_EVERY: usize = 4;

/// What samples are made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Learning ranges: texts of every length, and pairs as they are given.
    Calibration,
    /// Judging a model: many short texts, and each of a reranker's queries with eight passages.
    Trial,
}

impl Framer {
    /// Up to `count` samples of at most `max_tokens`, which draw on `texts` in turn. With `is_prose`,
    /// texts are cut into pieces of varied length; without, each stays whole.
    ///
    /// An embedder reads each of its prompts on some. A reranker's query, where a text has none, is
    /// a few words of one passage, and is also asked of others. A missing question is made from
    /// words of its context.
    pub fn samples(
        &self,
        (texts, is_prose): (&[Text], bool),
        purpose: Purpose,
        count: usize,
        max_tokens: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let lengths: &[usize] = match purpose {
            _ if !is_prose => &[usize::MAX],
            Purpose::Calibration => &CALIBRATION_TOKENS,
            Purpose::Trial if self.task() == EncoderTask::QuestionAnswering => {
                &TRIAL_CONTEXT_TOKENS
            }
            Purpose::Trial => &TRIAL_TOKENS,
        };
        let limit = max_tokens.min(self.config().max_tokens);
        let lengths: Vec<_> = lengths
            .iter()
            .map(|&length| if is_prose { length.min(limit) } else { length })
            .collect();
        let takes_pairs =
            !matches!(self.task(), EncoderTask::Embedding | EncoderTask::TokenClassification);
        // Passages on another subject all get the lowest score, however coarse the model.
        let in_order = self.task() == EncoderTask::Reranking && purpose == Purpose::Trial;
        let mut pieces = pieces(texts, &lengths, [takes_pairs, in_order], count);
        match self.task() {
            EncoderTask::Reranking => pieces = with_queries(&pieces, purpose),
            EncoderTask::QuestionAnswering => add_questions(&mut pieces),
            _ if takes_pairs && is_prose => pair_some(&mut pieces),
            _ => {}
        }
        let prompts = self.config().prompts.values().map(String::as_str);
        let prompts = [self.default_prompt()].into_iter().chain(prompts).cycle();
        // A query's passages must share its prompt.
        let prompts =
            prompts.map(|prompt| if takes_pairs { self.default_prompt() } else { prompt });
        pieces.iter().zip(prompts).map(|(text, prompt)| self.sample(text, prompt, limit)).collect()
    }
}

/// The first piece of every text comes before the second of any, unless `in_order`.
fn pieces(
    texts: &[Text],
    lengths: &[usize],
    [takes_pairs, in_order]: [bool; 2],
    count: usize,
) -> Vec<Text> {
    let mut unread: VecDeque<(&str, Option<&str>)> = VecDeque::new();
    for Text { first, second } in texts {
        match second {
            Some(second) if !takes_pairs => unread.extend([(&**first, None), (&**second, None)]),
            _ => unread.push_back((first, second.as_deref())),
        }
    }
    let mut pieces = Vec::new();
    while let Some((text, second)) = unread.pop_front().filter(|_| pieces.len() < count) {
        let bytes = lengths[pieces.len() % lengths.len()].saturating_mul(BYTES_A_TOKEN);
        let (piece, rest) =
            text.split_at(if second.is_some() { text.len() } else { end(text, bytes) });
        if !piece.trim().is_empty() {
            pieces.push(Text { first: piece.trim().to_owned(), second: second.map(str::to_owned) });
        }
        if !rest.is_empty() {
            unread.insert(if in_order { 0 } else { unread.len() }, (rest, None));
        }
    }
    pieces
}

/// Within `bytes`, the end of a line or else of a word, if that keeps at least half.
fn end(text: &str, bytes: usize) -> usize {
    if text.len() <= bytes {
        return text.len();
    }
    let start = &text[..text.ceil_char_boundary(bytes.max(1))];
    let last = |mark: char| start.rfind(mark).filter(|at| 2 * at >= start.len());
    last('\n').or_else(|| last(' ')).unwrap_or(start.len())
}

fn with_queries(pieces: &[Text], purpose: Purpose) -> Vec<Text> {
    let passages_a_query = if purpose == Purpose::Trial { 8 } else { 2 };
    let mut pairs = Vec::new();
    for (group, words) in pieces.chunks(passages_a_query).zip(QUERY_WORDS.into_iter().cycle()) {
        let opening = group[0].first.split_whitespace().take(words).collect::<Vec<_>>().join(" ");
        let query = match group[0].second {
            Some(_) => group[0].first.clone(),
            None => opening.chars().take(QUERY_CHARACTERS).collect(),
        };
        pairs.extend(group.iter().map(|piece| match &piece.second {
            Some(_) if purpose == Purpose::Calibration => piece.clone(),
            second => Text::pair(&query, second.as_ref().unwrap_or(&piece.first)),
        }));
    }
    pairs
}

/// Makes each single text the context of a cloze question: a question word in place of some of its
/// words, and then the words that follow those.
fn add_questions(pieces: &mut [Text]) {
    for (index, piece) in pieces.iter_mut().enumerate().filter(|(_, piece)| piece.second.is_none())
    {
        let words: Vec<_> = piece.first.split_whitespace().take(MAX_SCANNED_WORDS).collect();
        let start =
            (words.len() * (index % 4) / 4 + ANSWER_WORDS).min(words.len().saturating_sub(1));
        let end = words.len().min(start + QUERY_WORDS[index % QUERY_WORDS.len()]);
        let clause: String = words[start..end].join(" ").chars().take(QUERY_CHARACTERS).collect();
        let question = format!("{} {clause}?", QUESTION_WORDS[index % QUESTION_WORDS.len()]);
        piece.second = Some(std::mem::replace(&mut piece.first, question));
    }
}

fn pair_some(pieces: &mut [Text]) {
    for piece in pieces.iter_mut().step_by(PAIR_EVERY).filter(|piece| piece.second.is_none()) {
        let second = piece.first.split_off(end(&piece.first, piece.first.len() / 2));
        piece.second = Some(second);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_is_cut_at_words_and_every_text_has_its_turn() {
        let texts =
            [Text::new("one two three four"), Text::pair("q", "a"), Text::new("日本語です")];
        let cut = |options| -> Vec<_> {
            pieces(&texts, &[2], options, 5).into_iter().map(|piece| piece.first).collect()
        };
        assert_eq!(cut([true, false]), ["one two", "q", "日本語", "three", "です"]);
        assert_eq!(cut([true, true]), ["one two", "three", "four", "q", "日本語"]);
        assert_eq!(cut([false, false]), ["one two", "q", "a", "日本語", "three"]);
    }

    #[test]
    fn a_trial_asks_one_query_of_several_passages() {
        let given = [Text::pair("why", "because"), Text::pair("when", "then")];
        assert_eq!(with_queries(&given, Purpose::Calibration), given);
        assert_eq!(with_queries(&given, Purpose::Trial)[1], Text::pair("why", "then"));
    }
}
