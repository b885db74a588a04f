//! What an encoder gives its caller.

use std::ops::Range;

use ndarray::{Array2, ArrayView1};
use ortq_folder::Framed;

use super::entities::{Aggregation, Entity, aggregate_entities};
use super::framer::{Framer, Text};
use crate::EncoderTask;

/// A text that was longer than the limit, and was cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Truncation {
    /// Its place among the texts given, from 0.
    pub index: usize,
    /// The tokens that the model read.
    pub kept: usize,
    /// The tokens that it did not. A lower bound unless `unread_bytes` is 0.
    pub dropped: usize,
    /// The bytes that lay so far past the limit that they were not tokenized.
    pub unread_bytes: usize,
}

/// The result of [`Encoder::embed`](crate::Encoder::embed).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Embeddings {
    /// A row for each text.
    pub vectors: Array2<f32>,
    /// How many tokens the model read.
    pub tokens: usize,
    /// The texts that were cut.
    pub truncated: Vec<Truncation>,
}

/// The result of [`Encoder::rerank`](crate::Encoder::rerank).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// One for each passage, in the order given.
    pub scores: Vec<f32>,
    /// How many tokens the model read.
    pub tokens: usize,
    /// The pairs that were cut.
    pub truncated: Vec<Truncation>,
}

/// The result of [`Encoder::classify`](crate::Encoder::classify).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Classified {
    /// Every label that the model knows, in the order of the probabilities.
    pub classes: Vec<String>,
    /// One for each text. Empty for a token classifier and for a regression head.
    pub labels: Vec<Label>,
    /// From a regression head, for each text, its value for each of `classes`.
    pub values: Vec<Vec<f32>>,
    /// From a token classifier, for each text, its entities.
    pub entities: Vec<Vec<Entity>>,
    /// From a token classifier, for each text, its tokens without the special ones round them.
    pub tokens: Vec<Vec<TokenLabel>>,
    /// The texts that were cut.
    pub truncated: Vec<Truncation>,
}

/// What a classifier says of a text or a token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Label {
    /// The likeliest label.
    pub name: String,
    /// Its probability.
    pub probability: f32,
    /// That of every label. They sum to 1, unless the model lets several labels hold or has only one.
    pub probabilities: Vec<f32>,
}

/// One token's label.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLabel {
    /// The token's bytes in its text.
    pub span: Range<usize>,
    /// What the classifier says of it.
    pub label: Label,
    pub(super) is_subword: bool,
}

impl Truncation {
    /// `None` if the text at `index` was not truncated.
    pub(super) fn of(index: usize, framed: &Framed) -> Option<Self> {
        let &Framed { dropped, unread_bytes, .. } = framed;
        (dropped > 0).then_some(Self { index, kept: framed.ids.len(), dropped, unread_bytes })
    }

    pub(super) fn among(texts: &[Framed]) -> Vec<Self> {
        texts.iter().enumerate().filter_map(|(index, framed)| Self::of(index, framed)).collect()
    }

    /// The length of the whole text, such as `700 tokens` or `at least 4000 tokens`.
    pub fn describe_length(&self) -> String {
        let bound = if self.unread_bytes > 0 { "at least " } else { "" };
        format!("{bound}{} tokens", self.kept + self.dropped)
    }
}

impl Classified {
    pub(super) fn new(
        framer: &Framer,
        (texts, framed): (&[Text], &[Framed]),
        logits: &[Array2<f32>],
        aggregation: Aggregation,
    ) -> Self {
        let (task, config) = (framer.task(), framer.config());
        let count = logits.first().map_or(config.labels.len(), Array2::ncols);
        let classes = match config.labels.len() == count {
            true => config.labels.clone(),
            false => (0..count).map(|id| format!("LABEL_{id}")).collect(),
        };
        let is_independent = task == EncoderTask::MultiLabelClassification || count == 1;
        let label = |row: ArrayView1<f32>| Label::new(row, &classes, is_independent);
        let (mut labels, mut values, mut tokens, mut entities) = (vec![], vec![], vec![], vec![]);
        for ((logits, framed), text) in logits.iter().zip(framed).zip(texts) {
            if task == EncoderTask::TokenClassification {
                let to_token = |(index, span): (usize, &Option<Range<usize>>)| {
                    let span = span.clone()?;
                    let is_subword =
                        framer.tokenizer().is_subword(framed.ids[index], &text.first, span.start);
                    Some(TokenLabel { span, label: label(logits.row(index)), is_subword })
                };
                let labelled: Vec<_> =
                    framed.spans.iter().enumerate().filter_map(to_token).collect();
                entities.push(aggregate_entities(&labelled, &classes, aggregation));
                tokens.push(labelled);
            } else if config.regression {
                values.push(logits.row(0).to_vec());
            } else {
                labels.push(label(logits.row(0)));
            }
        }
        Self { classes, labels, values, entities, tokens, truncated: Truncation::among(framed) }
    }
}

/// The characters of `text` that a span of `bytes` covers, as Python and transformers count offsets.
pub fn to_character_span(text: &str, bytes: &Range<usize>) -> Range<usize> {
    let count_characters = |end| text[..text.floor_char_boundary(end)].chars().count();
    count_characters(bytes.start)..count_characters(bytes.end)
}

/// The index of the first maximum.
pub(super) fn find_argmax(values: ArrayView1<f32>) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

impl Label {
    fn new(logits: ArrayView1<f32>, classes: &[String], is_independent: bool) -> Self {
        let best = find_argmax(logits);
        let probabilities = match is_independent {
            true => logits.mapv(sigmoid),
            false => {
                let weights = logits.mapv(|logit| (logit - logits[best]).exp());
                &weights / weights.sum()
            }
        };
        let (name, probability) = (classes[best].clone(), probabilities[best]);
        Self { name, probability, probabilities: probabilities.to_vec() }
    }
}

pub(super) fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}
