//! Results that point into a text: tokens, entities and answers. Offsets count characters, as
//! Python's and transformers' do.

use std::ops::Range;

use serde_json::{Value, json};

use super::output::{Column, number, numbers};
use crate::{Answer, Entity, Text, TokenLabel, to_character_span};

fn count_characters(text: &str, bytes: &Range<usize>) -> [usize; 2] {
    let Range { start, end } = to_character_span(text, bytes);
    [start, end]
}

fn slice_text<'a>(text: &'a str, bytes: &Range<usize>) -> &'a str {
    text.get(bytes.clone()).unwrap_or_default()
}

/// A column with a list for each text, of one cell for each of its `items`.
fn build_list_column<T>(
    name: &'static str,
    (texts, items): (&[Text], &[Vec<T>]),
    to_cell: impl Fn(&str, &T) -> Value,
) -> Column {
    let to_list = |(text, items): (&Text, &Vec<T>)| {
        items.iter().map(|item| to_cell(&text.first, item)).collect()
    };
    Column::json(name, name, texts.iter().zip(items).map(to_list))
}

pub fn build_token_columns(
    texts: &[Text],
    tokens: &[Vec<TokenLabel>],
    entities: &[Vec<Entity>],
) -> Vec<Column> {
    let tokens = (texts, tokens);
    vec![
        build_list_column("tokens", tokens, |text, token| json!(slice_text(text, &token.span))),
        build_list_column("spans", tokens, |text, token| {
            json!(count_characters(text, &token.span))
        }),
        build_list_column("labels", tokens, |_, token| json!(token.label.name)),
        build_list_column("probabilities", tokens, |_, token| numbers(&token.label.probabilities)),
        build_list_column(
            "entities",
            (texts, entities),
            |text, Entity { span, label, score, .. }| {
                let ([start, end], text) = (count_characters(text, span), slice_text(text, span));
                json!({"text": text, "label": label, "score": number(*score), "start": start, "end": end})
            },
        ),
    ]
}

pub fn build_answer_columns(pairs: &[Text], answers: &[Answer]) -> Vec<Column> {
    let to_span = |(pair, answer): (&Text, &Answer)| {
        json!(count_characters(pair.second.as_deref().unwrap_or_default(), &answer.span))
    };
    let no_answer_scores = answers.iter().map(|answer| number(answer.no_answer_score));
    vec![
        Column::json("answer", "answers", answers.iter().map(|answer| json!(answer.text))),
        Column::json("span", "spans", pairs.iter().zip(answers).map(to_span)),
        Column::json("score", "scores", answers.iter().map(|answer| number(answer.score))),
        Column::json("no_answer_score", "no_answer_scores", no_answer_scores),
    ]
}
