//! A token classifier's task rows: a text with its entities, or words with their tags.

use ortq_data::WholeRow;
use ortq_evaluate::task::{Expected, Input, LabelledSpan};
use ortq_runtime::Text;
use serde_json::Value;

use super::rows::texts;

pub const WORD_COLUMNS: [&str; 2] = ["tokens", "words"];
const TAG_COLUMNS: [&str; 3] = ["ner_tags", "tags", "labels"];

type Result<T> = std::result::Result<T, String>;

/// `None` if the row has neither form.
pub fn read_entity_row(row: WholeRow) -> Result<Option<(Input, Expected)>> {
    if row.has_cell(&TAG_COLUMNS)
        && let Some(words @ Value::Array(_)) = row.structure(&WORD_COLUMNS)
    {
        let (words, tags) =
            (texts(&words)?, texts(&row.structure(&TAG_COLUMNS).unwrap_or_default())?);
        if words.len() != tags.len() {
            return Err(format!("it has {} `tokens` and {} tags", words.len(), tags.len()));
        }
        // The words replace any `text` that they were split from.
        row.cell(&["text"]);
        let mut start = 0;
        let spans = words.iter().map(|word| {
            let span = start..start + word.len();
            start = span.end + 1;
            span
        });
        let tags = Expected::Tags(spans.zip(tags).collect());
        return Ok(Some((Input::Text(Text::new(words.join(" "))), tags)));
    }
    let has_other_answer =
        row.has_cell(&["answer", "answers", "choices", "contains", "json", "label", "regex"]);
    if !row.has_column("entities") || has_other_answer {
        return Ok(None);
    }
    let text = row.read_text(&["text", "sentence", "prompt"])?.ok_or("`entities` need a `text`")?;
    let entities = match row.structure(&["entities"]) {
        None => Vec::new(),
        Some(Value::Array(entities)) => entities,
        Some(_) => return Err("`entities` must be a list".to_owned()),
    };
    let entities =
        entities.iter().map(|entity| locate_entity(&text, entity)).collect::<Result<_>>()?;
    Ok(Some((Input::Text(Text::new(text)), Expected::Entities(entities))))
}

/// `entity` is `[start, end, label]`, or an object with a `label` and either offsets or a `text`.
/// Offsets count characters.
fn locate_entity(text: &str, entity: &Value) -> Result<LabelledSpan> {
    let find_field = |index: usize, keys: &[&str]| {
        keys.iter().map(|key| &entity[key]).chain([&entity[index]]).find(|value| !value.is_null())
    };
    let label = find_field(2, &["label", "entity_group", "type"]).and_then(Value::as_str);
    let label = label.ok_or("each of `entities` needs a `label`")?.to_owned();
    let entity_text = entity["text"].as_str();
    if let Some((start, end)) = find_field(0, &["start"]).zip(find_field(1, &["end"])) {
        let to_byte = |offset: &Value| {
            let mut boundaries = text.char_indices().map(|(byte, _)| byte).chain([text.len()]);
            boundaries.nth(offset.as_u64()?.try_into().ok()?)
        };
        let span = to_byte(start).zip(to_byte(end)).map(|(start, end)| start..end);
        let span = span.filter(|span| !span.is_empty());
        let span = span.ok_or_else(|| {
            format!("the entity from {start} to {end} is no span of the text's characters")
        })?;
        if entity_text.is_some_and(|expected| expected != &text[span.clone()]) {
            return Err(format!(
                "the `text` of the entity from {start} to {end} is not at those characters"
            ));
        }
        return Ok((span, label));
    }
    let entity_text =
        entity_text.ok_or("each of `entities` needs `start` and `end`, or a `text`")?;
    match text.match_indices(entity_text).collect::<Vec<_>>()[..] {
        [(start, _)] => Ok((start..start + entity_text.len(), label)),
        ref matches => Err(format!(
            "the entity {entity_text:?} occurs {} times in the text; give its `start` and `end`",
            matches.len()
        )),
    }
}
