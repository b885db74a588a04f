//! What the columns of a task's row mean. An error is a reason, which the reader gives a place.

use ortq_data::{Conversation, PromptParts, WholeRow};
use ortq_evaluate::task::{Check, Expected, Input};
use ortq_folder::tool_signature;
use ortq_runtime::{Chat, Text};
use serde_json::{Map, Value};

pub const INPUTS: [&str; PromptParts::MAIN_COLUMNS.len()] = PromptParts::MAIN_COLUMNS;
const ANSWERS: [&str; 4] = ["answer", "answerKey", "expected", "target"];
const CHOICES: [&str; 3] = ["choices", "options", "endings"];
const LETTERS: [&str; 10] = ["A", "B", "C", "D", "E", "F", "G", "H", "I", "J"];
const MOST_CHOICES: usize = 100;
const USUAL_NEW_TOKENS: usize = 128;

type Result<T> = std::result::Result<T, String>;

pub fn input(row: WholeRow) -> Result<Input> {
    let Conversation { messages, tools, .. } = row.read_conversation()?;
    let mut chat = Chat { messages, tools, ..Chat::default() };
    match chat.messages.last().and_then(|last| last["role"].as_str()) {
        Some("assistant") => {
            return Err("`messages` must end before the assistant's answer".to_owned());
        }
        None | Some("system") => {}
        Some(_) => return Ok(Input::Chat(chat)),
    }
    let prompt = row.read_prompt()?.ok_or("it needs a `prompt` or `messages`")?;
    if !chat.messages.is_empty() || chat.tools.is_some() {
        chat.push("user", &prompt.join_all());
        return Ok(Input::Chat(chat));
    }
    // Choices are scored against a single text, which ends with the question.
    let has_choices = row.has_cell(&CHOICES) || row.has_cell(&LETTERS[..1]);
    Ok(Input::Text(match prompt.as_pair().filter(|_| !has_choices) {
        Some((first, second)) => Text::pair(first, second),
        None => Text::new(prompt.join_all()),
    }))
}

pub fn expected(row: WholeRow) -> Result<Expected> {
    let checks = checks(row)?;
    let (answer, label) = (row.read_text_or_list(&ANSWERS), row.cell(&["label"]));
    // SQuAD gives `{"text": [...], "answer_start": [...]}`.
    let answer = answer.or_else(|| {
        row.structure(&["answers"]).map(|answers| answers.get("text").cloned().unwrap_or(answers))
    });
    let answer = answer.as_ref();
    if checks.is_empty()
        && let Some(choice) = choice(row, answer.or(label))?
    {
        return Ok(choice);
    }
    let exact = answer.map(texts).transpose()?.map(Check::Exact);
    let checks: Vec<_> = exact.into_iter().chain(checks).collect();
    if checks.is_empty() {
        let missing =
            "it needs one of `answer`, `contains`, `regex`, `json`, `tool_call` or `label`";
        return Ok(Expected::Label(text(label.ok_or(missing)?)?));
    }
    let limit = row.cell(&["max_new_tokens"]).map_or(Some(USUAL_NEW_TOKENS), whole_number);
    Ok(Expected::Reply(checks, limit.ok_or("`max_new_tokens` must be a whole number")?))
}

fn checks(row: WholeRow) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    if let Some(cell) = row.read_text_or_list(&["contains"]) {
        checks.extend(texts(&cell)?.into_iter().map(Check::Contains));
    }
    if let Some(cell) = row.cell(&["regex"]) {
        checks.push(Check::regex(&text(cell)?).map_err(|why| format!("`regex`: {why}"))?);
    }
    match row.structure(&["json"]) {
        None => {}
        Some(Value::Object(wanted)) => checks.push(Check::Json(wanted)),
        Some(flag) => match text(&flag)?.to_lowercase().as_str() {
            "true" => checks.push(Check::Json(Map::new())),
            "false" => {}
            _ => {
                return Err("`json` must be true, or an object that the reply must hold".to_owned());
            }
        },
    }
    row.structure(&["tool_call"]).map(|call| tool_call(row, &call)).transpose().map(|call| {
        checks.extend(call);
        checks
    })
}

fn tool_call(row: WholeRow, call: &Value) -> Result<Check> {
    let call = call.get("function").unwrap_or(call);
    let name = call.as_str().or(call["name"].as_str()).ok_or("`tool_call` needs a `name`")?;
    let tools = row.structure(&["tools"]).unwrap_or_default();
    if !tools
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(tool_signature)
        .any(|(own, _)| own == name)
    {
        return Err(format!("{name:?} is not among the row's `tools`"));
    }
    let arguments = match &call["arguments"] {
        Value::Null => Some(Map::new()),
        Value::String(text) => serde_json::from_str(text).ok(),
        other => other.as_object().cloned(),
    };
    Ok(Check::ToolCall(name.to_owned(), arguments.ok_or("a call's `arguments` must be an object")?))
}

/// `None` if the row has no choices.
fn choice(row: WholeRow, answer: Option<&Value>) -> Result<Option<Expected>> {
    let lettered =
        || LETTERS.iter().map_while(|letter| row.cell(&[letter])).cloned().collect::<Vec<_>>();
    let listed = row
        .structure(&CHOICES)
        .or_else(|| Some(lettered()).filter(|own| own.len() > 1).map(Value::from));
    let Some(listed) = listed else { return Ok(None) };
    // ARC and OpenBookQA give `{"text": [...], "label": [...]}`.
    let (cells, names) =
        (listed.get("text").unwrap_or(&listed), listed.get("label").map(texts).transpose()?);
    let choices = texts(cells)?;
    if !(2..=MOST_CHOICES).contains(&choices.len()) {
        return Err(format!("`choices` must be a list of 2 to {MOST_CHOICES} texts"));
    }
    let answer = answer.ok_or("`choices` need an `answer`")?;
    let given = text(answer)?;
    let by_text = choices.iter().position(|own| own.trim() == given.trim());
    let by_name = match &names {
        Some(names) => names.iter().position(|name| *name == given),
        None => LETTERS
            .iter()
            .position(|letter| letter.eq_ignore_ascii_case(given.trim()))
            .or(whole_number(answer)),
    };
    // JSON's types tell the number 1 from the choice "1". A table's cells have none.
    let is_typed = row.cell(&CHOICES).is_some_and(|cell| cell[0].is_string());
    let index = match (by_text, by_name.filter(|&index| index < choices.len())) {
        (_, Some(index)) if names.is_some() || is_typed && answer.is_number() => index,
        (Some(a), Some(b)) if a != b && !is_typed => {
            return Err(format!(
                "the answer {given} could mean {:?} or {:?}; give its letter",
                choices[a], choices[b]
            ));
        }
        (by_text, by_name) => by_text.or(by_name).ok_or_else(|| {
            format!("the answer {given:?} is no choice's text, letter, or index counted from 0")
        })?,
    };
    Ok(Some(Expected::Choice(choices, index)))
}

fn text(cell: &Value) -> Result<String> {
    match cell {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(cell.to_string()),
        _ => Err(format!("expected a text, found {:.60}", cell.to_string())),
    }
}

pub(super) fn texts(cell: &Value) -> Result<Vec<String>> {
    cell.as_array().map_or(std::slice::from_ref(cell), Vec::as_slice).iter().map(text).collect()
}

/// pandas writes `2.0` in a column that has blanks.
fn whole_number(cell: &Value) -> Option<usize> {
    text(cell).ok()?.trim().trim_end_matches(".0").parse().ok()
}
