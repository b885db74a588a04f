//! Extractive question answering, as transformers' pipeline does it with its default arguments.

use std::collections::HashMap;
use std::ops::Range;

use ndarray::{Array1, ArrayView2};
use ortq_folder::{Framed, TokenizedText};

use super::framer::{Framer, sample_of};
use super::network::Network;
use super::results::Truncation;
use crate::{Error, Result};

/// The tokens in a window, with the question and the special tokens.
const DEFAULT_WINDOW_TOKENS: usize = 384;
/// The context tokens that consecutive windows share.
const MAX_OVERLAP_TOKENS: usize = 128;
const MAX_ANSWER_TOKENS: usize = 15;
/// The spans of one window whose probabilities count towards an answer's score.
const CANDIDATES_PER_WINDOW: usize = 12;
/// Bounds the memory that a long context takes.
const WINDOWS_PER_RUN: usize = 32;

/// The result of [`Encoder::answer`](crate::Encoder::answer).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Answers {
    /// One for each question, in the order given.
    pub answers: Vec<Answer>,
    /// How many tokens the model read.
    pub tokens: usize,
    /// The questions that were truncated. A context is always read whole.
    pub truncated: Vec<Truncation>,
}

/// The part of a context that answers a question.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// Its text: whole words of the context.
    pub text: String,
    /// Its bytes in the context.
    pub span: Range<usize>,
    /// The summed probability of the likeliest spans that have this text. Over several windows it
    /// can exceed 1.
    pub score: f32,
    /// The probability that the context holds no answer, from a model trained for that (SQuAD 2).
    pub no_answer_score: f32,
}

/// The `count` likeliest answer spans within the tokens at `context`, each with the sum of its start
/// and end logits, the likeliest first. `logits` has a row of those two for each token.
pub fn rank_answer_spans(
    logits: ArrayView2<f32>,
    context: Range<usize>,
    count: usize,
) -> Vec<(Range<usize>, f32)> {
    let list_spans_from = |start: usize| {
        let ends = start..context.end.min(start + MAX_ANSWER_TOKENS);
        ends.map(move |end| (start..end + 1, logits[[start, 0]] + logits[[end, 1]]))
    };
    let mut spans: Vec<_> = context.clone().flat_map(list_spans_from).collect();
    spans.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    spans.truncate(count);
    spans
}

/// One question's candidate answers, merged by their lower-case text.
struct Candidates<'a> {
    context: &'a str,
    tokens: &'a TokenizedText,
    by_text: HashMap<String, (Range<usize>, f32)>,
    no_answer_score: f32,
}

impl Candidates<'_> {
    /// `framed` holds the context's tokens at `window`.
    fn add_window(&mut self, window: &Range<usize>, framed: &Framed, logits: ArrayView2<f32>) {
        let context = framed.second_text.clone();
        // The softmax is over the context and the opening special token, which stands for no answer.
        let null_index = framed.spans.first().is_some_and(Option::is_none).then_some(0);
        let compute_log_sum = |column: usize| {
            let indices = null_index.into_iter().chain(context.clone());
            let values: Array1<f32> = indices.map(|index| logits[[index, column]]).collect();
            let max = values.fold(f32::MIN, |max, value| max.max(*value));
            max + (values - max).exp().sum().ln()
        };
        let normalizer = compute_log_sum(0) + compute_log_sum(1);
        let null_score =
            null_index.map_or(0.0, |index| (logits.row(index).sum() - normalizer).exp());
        self.no_answer_score = self.no_answer_score.min(null_score);

        for (span, logit) in rank_answer_spans(logits, context.clone(), CANDIDATES_PER_WINDOW) {
            let [start, end] =
                [span.start, span.end].map(|index| index - context.start + window.start);
            let bytes = self.tokens.word_span(start..end, window.clone());
            let text = self.context.get(bytes.clone()).unwrap_or_default().to_lowercase();
            self.by_text.entry(text).or_insert((bytes, 0.0)).1 += (logit - normalizer).exp();
        }
    }

    fn into_best_answer(self) -> Answer {
        let best = self.by_text.into_values().max_by(|(left_span, left), (right_span, right)| {
            let to_key = |span: &Range<usize>| (span.start, span.end);
            left.total_cmp(right).then(to_key(right_span).cmp(&to_key(left_span)))
        });
        let (span, score) = best.unwrap_or_default();
        let text = self.context.get(span.clone()).unwrap_or_default().to_owned();
        Answer { text, span, score, no_answer_score: self.no_answer_score }
    }
}

/// Windows of at most `capacity` of `token_count` tokens, each sharing `overlap` with the one before.
fn split_windows(token_count: usize, capacity: usize, overlap: usize) -> Vec<Range<usize>> {
    let starts = (0..token_count).step_by(capacity - overlap);
    let starts = starts.take_while(|start| *start == 0 || start + overlap < token_count);
    starts.map(|start| start..token_count.min(start + capacity)).collect()
}

/// Appends the answer to `question` to `answers`. A context without tokens gives an empty answer.
pub(super) fn add_answer(
    (network, framer): (&mut Network, &Framer),
    (question, context): (&str, &str),
    max_tokens: Option<usize>,
    answers: &mut Answers,
) -> Result<()> {
    let (tokenizer, index) = (framer.tokenizer(), answers.answers.len());
    let window_tokens = max_tokens.unwrap_or(DEFAULT_WINDOW_TOKENS).min(framer.config().max_tokens);
    let overlap = MAX_OVERLAP_TOKENS.min(window_tokens / 2);
    let capacity = window_tokens.saturating_sub(tokenizer.count_special_tokens(true));
    // The question leaves each window room to advance by a quarter of the overlap.
    let question_limit = capacity.saturating_sub(overlap + overlap.div_ceil(4));
    if question_limit == 0 {
        let requirement = "large enough for the special tokens, a question and overlapping windows";
        return Err(Error::Setting { name: "max_tokens", requirement });
    }
    let question = tokenizer.tokenize_text(question, question_limit)?;
    let tokens = tokenizer.tokenize_text(context, usize::MAX)?;
    let mut candidates =
        Candidates { context, tokens: &tokens, by_text: HashMap::new(), no_answer_score: 1.0 };
    let windows = split_windows(tokens.len(), capacity - question.len(), overlap);
    for windows in windows.chunks(WINDOWS_PER_RUN) {
        let frame =
            |window: &Range<usize>| tokenizer.frame_window(&question, &tokens, window.clone());
        let framed = windows.iter().map(frame).collect::<ortq_folder::Result<Vec<_>>>()?;
        let samples: Vec<_> = framed.iter().map(sample_of).collect();
        let results = network.run(&samples.iter().map(Vec::as_slice).collect::<Vec<_>>(), 0)?;
        for ((window, framed), logits) in windows.iter().zip(&framed).zip(results) {
            if logits.iter().any(|logit| !logit.is_finite()) {
                return Err(Error::NonFiniteOutput { text: index + 1 });
            }
            if window.start == 0 {
                let truncation = Truncation::of(index, framed);
                answers
                    .truncated
                    .extend(truncation.map(|cut| Truncation { kept: question.len(), ..cut }));
            }
            candidates.add_window(window, framed, logits.view());
            answers.tokens += framed.ids.len();
        }
    }
    answers.answers.push(candidates.into_best_answer());
    Ok(())
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    #[test]
    fn windows_overlap_and_the_last_one_reaches_the_end() {
        assert_eq!(split_windows(10, 6, 2), [0..6, 4..10]);
        assert_eq!(split_windows(11, 6, 2), [0..6, 4..10, 8..11]);
        assert_eq!(split_windows(1, 6, 2).len(), 1);
        assert!(split_windows(0, 6, 2).is_empty());
    }

    #[test]
    fn a_span_lies_in_the_context_and_never_ends_before_it_starts() {
        let logits = array![[9.0, 9.0], [1.0, 5.0], [4.0, 0.0], [0.0, 3.0], [9.0, 9.0]];
        assert_eq!(rank_answer_spans(logits.view(), 1..4, 2), [(2..4, 7.0), (1..2, 6.0)]);
    }
}
