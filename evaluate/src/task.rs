//! The user's own task: rows that a model gets right or wrong, and two models' scores side by side.

mod checks;
mod decoder;
mod encoder;
mod entities;
mod score;

use ortq_runtime::{Chat, Text};
use serde::{Deserialize, Serialize};

pub use self::checks::Check;
pub use self::decoder::{answer_by_generator, check_rows};
pub use self::encoder::{answer_by_encoder, check_encoder_rows};
pub use self::entities::{EntityCounts, LabelledSpan};
pub use self::score::{Flip, TaskScore, TaskVerdict};
use crate::Error;

/// One question with its answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// Where it stands, such as `task.jsonl, line 7`.
    pub place: String,
    /// What the model reads.
    pub input: Input,
    /// What is right.
    pub expected: Expected,
}

/// What a model reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input {
    /// A language model answers it as a user's turn, and continues it with a choice as plain text.
    Text(Text),
    /// Through the model's template.
    Chat(Chat),
}

/// What is right.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Expected {
    /// A greedy reply of at most so many tokens that passes every check.
    Reply(Vec<Check>, usize),
    /// Of these texts, that at this index is the likeliest, or an encoder's best match.
    Choice(Vec<String>, usize),
    /// A classifier's label. A language model chooses among the labels of all rows.
    Label(String),
    /// A token classifier's entities, each with its type.
    Entities(Vec<LabelledSpan>),
    /// The words of the text, each with its tag in the BIO scheme, by name or by number.
    Tags(Vec<LabelledSpan>),
}

/// What one model made of one row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attempt {
    /// Whether it is right.
    pub is_right: bool,
    /// Its reply, choice or label.
    pub answer: String,
    /// Set for a token classifier, whose score is then the F1 of its entities.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entity_counts: Option<EntityCounts>,
}

impl Row {
    /// A row that is named by `place` in errors and reports.
    pub fn new(place: String, input: Input, expected: Expected) -> Self {
        Self { place, input, expected }
    }

    fn error(&self, reason: impl ToString) -> Error {
        Error::TaskRow { place: self.place.clone(), reason: reason.to_string() }
    }

    fn question(&self) -> &str {
        match &self.input {
            Input::Text(text) => &text.first,
            Input::Chat(chat) => {
                chat.messages.last().and_then(|last| last["content"].as_str()).unwrap_or_default()
            }
        }
    }

    fn right_answer(&self) -> String {
        match &self.expected {
            Expected::Reply(checks, _) => {
                checks.iter().map(Check::to_string).collect::<Vec<_>>().join("; ")
            }
            Expected::Choice(choices, index) => choices.get(*index).cloned().unwrap_or_default(),
            Expected::Label(label) => label.clone(),
            Expected::Entities(spans) | Expected::Tags(spans) => {
                entities::describe_entities(self.question(), spans)
            }
        }
    }
}

impl Attempt {
    /// The first of the best wins a tie.
    fn of_scores(choices: &[String], scores: &[f32], right: &str) -> Self {
        let better = |best: usize, other| if scores[other] > scores[best] { other } else { best };
        match choices.get((0..scores.len()).fold(0, better)) {
            Some(best) if scores.iter().all(|score| score.is_finite()) => {
                Self { is_right: best == right, answer: best.clone(), entity_counts: None }
            }
            _ => Self::not_finite(),
        }
    }

    fn not_finite() -> Self {
        Self { is_right: false, answer: "(NaN or infinity)".to_owned(), entity_counts: None }
    }
}
