//! Rows that hold two texts, such as a query with a passage.

use serde_json::Value;

use super::{Row, field};

/// The names that the two texts of a pair go by.
const COLUMNS: [(&[&str], &[&str]); 4] = [
    (
        &["query", "question", "anchor"],
        &["passage", "positive", "document", "context", "answer", "text", "sentence"],
    ),
    (
        &["sentence1", "text1", "text_a", "question1"],
        &["sentence2", "text2", "text_b", "question2"],
    ),
    (&["premise"], &["hypothesis"]),
    (&["text"], &["text_pair"]),
];

pub(super) fn names() -> Vec<&'static str> {
    COLUMNS.iter().flat_map(|(first, second)| first.iter().chain(*second)).copied().collect()
}

/// Of a list of texts, such as a query's positives, the first stands for all.
pub(super) fn find(row: &Row) -> Option<[&str; 2]> {
    let text = |names| {
        let cell = field(row, names)?;
        let cell = if let Value::Array(texts) = cell { texts.first()? } else { cell };
        cell.as_str().filter(|text| !text.trim().is_empty())
    };
    COLUMNS.iter().find_map(|(first, second)| Some([text(first)?, text(second)?]))
}
