//! An encoder's attempts: a classifier's label, entities, an answer's span, or the choice that
//! matches a query best.

use ndarray::Axis;
use ortq_folder::Similarity;
use ortq_runtime::{EncodeOptions, Encoder, EncoderTask, Framer, Text};

use super::entities::{attempt_entities, resolve_entities};
use super::{Attempt, Check, Expected, Input, Row};
use crate::Error;

/// Fails on the first row that this model could not be asked, or could never get right.
pub fn check_encoder_rows(framer: &Framer, rows: &[Row]) -> Result<(), Error> {
    let (task, classes) = (framer.task(), &framer.config().labels);
    let chooses = matches!(task, EncoderTask::Embedding | EncoderTask::Reranking);
    let noun = task.noun();
    rows.iter().try_for_each(|row| match (&row.input, &row.expected) {
        (_, expected) if task == EncoderTask::TokenClassification => {
            resolve_entities(expected, classes).map(drop).map_err(|reason| row.error(reason))
        }
        (Input::Text(Text { second: Some(_), .. }), Expected::Reply(checks, _))
            if task == EncoderTask::QuestionAnswering
                && matches!(checks[..], [Check::Exact(_)]) =>
        {
            Ok(())
        }
        _ if task == EncoderTask::QuestionAnswering => Err(row.error(format!(
            "the model is {noun}, so a row needs a `question`, a `context` and an `answer`"
        ))),
        _ if task == EncoderTask::Regression => {
            Err(row.error(format!("the model is {noun}, for which there are no task scores")))
        }
        (Input::Text(_), Expected::Choice(..)) if chooses => Ok(()),
        (Input::Text(_), Expected::Label(label)) if !chooses => match class_of(label, classes) {
            None if !classes.is_empty() => {
                Err(row.error(format!("the label {label:?} is none of the model's: {classes:?}")))
            }
            _ => Ok(()),
        },
        _ => {
            let needed = if chooses { "`choices` and an `answer`" } else { "a `label`" };
            Err(row.error(format!("the model is {noun}, so a row needs a text with {needed}")))
        }
    })
}

/// An attempt for each row. `progress` hears the rows done, and how many there are.
pub fn answer_by_encoder(
    encoder: &mut Encoder,
    rows: &[Row],
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Attempt>, Error> {
    check_encoder_rows(encoder.framer(), rows)?;
    let attempt = |(done, row): (usize, &Row)| {
        progress(done, rows.len());
        let Input::Text(text) = &row.input else { return Err(row.error("it has no text")) };
        match attempt(encoder, text, row) {
            Err(ortq_runtime::Error::NonFiniteOutput { .. }) => Ok(Attempt::not_finite()),
            other => Ok(other?),
        }
    };
    rows.iter().enumerate().map(attempt).collect()
}

fn attempt(encoder: &mut Encoder, text: &Text, row: &Row) -> ortq_runtime::Result<Attempt> {
    match &row.expected {
        Expected::Entities(_) | Expected::Tags(_) => {
            return attempt_entities(encoder, text, &row.expected);
        }
        Expected::Reply(checks, _) if let [Check::Exact(answers)] = &checks[..] => {
            return attempt_answer(encoder, text, answers);
        }
        _ => {}
    }
    let right = row.right_answer();
    let Expected::Choice(choices, _) = &row.expected else {
        let found = encoder.classify(std::slice::from_ref(text), &EncodeOptions::default())?;
        let right = class_of(&right, &found.classes).unwrap_or(&right);
        return Ok(Attempt::of_scores(&found.classes, &found.labels[0].probabilities, right));
    };
    if encoder.task() == EncoderTask::Reranking {
        return Ok(Attempt::of_scores(
            choices,
            &encoder.rerank(&text.first, choices)?.scores,
            &right,
        ));
    }
    let similarity = encoder.framer().config().similarity;
    let mut embed = |texts: &[String], prompt_names: &[&str]| {
        let mut options = EncodeOptions::default();
        let prompt_name = prompt_names.iter().find(|name| encoder.framer().prompt(name).is_ok());
        options.prompt_name = prompt_name.map(|name| (*name).to_owned());
        options.normalize = similarity == Similarity::Cosine;
        encoder.embed_with(texts, &options).map(|embeddings| embeddings.vectors)
    };
    let query = embed(std::slice::from_ref(&text.first), &["query"])?;
    let passages = embed(choices, &["document", "passage", "corpus"])?;
    let scores = match similarity {
        Similarity::Cosine | Similarity::Dot => passages.dot(&query.row(0)),
        Similarity::Euclidean => -(passages - query).pow2().sum_axis(Axis(1)),
        Similarity::Manhattan => -(passages - query).abs().sum_axis(Axis(1)),
    };
    Ok(Attempt::of_scores(choices, &scores.to_vec(), &right))
}

/// SQuAD's exact match. With no `expected_answers`, the model must prefer to give none.
fn attempt_answer(
    encoder: &mut Encoder,
    pair: &Text,
    expected_answers: &[String],
) -> ortq_runtime::Result<Attempt> {
    let answer =
        encoder.answer(std::slice::from_ref(pair), &EncodeOptions::default())?.answers.remove(0);
    let normalized = normalize_answer(&answer.text);
    let is_right = match expected_answers {
        [] => answer.no_answer_score > answer.score,
        _ => expected_answers.iter().any(|expected| normalize_answer(expected) == normalized),
    };
    Ok(Attempt { is_right, answer: answer.text, entity_counts: None })
}

/// In lower case, without punctuation and English articles.
fn normalize_answer(answer: &str) -> String {
    let answer =
        answer.to_lowercase().replace(|character: char| character.is_ascii_punctuation(), "");
    let words = answer.split_whitespace().filter(|word| !["a", "an", "the"].contains(word));
    words.collect::<Vec<_>>().join(" ")
}

/// Data sets give a label by its name or by its number.
fn class_of<'a>(label: &str, classes: &'a [String]) -> Option<&'a String> {
    let named = classes.iter().find(|class| class.to_lowercase() == label.to_lowercase());
    named.or_else(|| classes.get(label.parse::<usize>().ok()?))
}
