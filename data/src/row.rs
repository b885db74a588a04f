//! Recognizes the text or conversation in one row of a data set.

mod pairs;

use serde_json::{Map, Value, json};

use crate::document::{Conversation, Document};
use crate::message::{get_role, normalize_messages};
use crate::python;
use crate::selector::{self, Part, Selector};

/// A row is parsed whole, so this bounds memory.
pub(crate) const LONGEST_ROW: usize = 32 << 20;

pub(crate) const CONVERSATION: [&str; 4] = ["messages", "conversations", "conversation", "chat"];
const TEXT: [&str; 5] = ["text", "content", "document", "sentence", "code"];
const REQUEST: [&str; 2] = ["question", "prompt"];
const CONTEXT: [&str; 2] = ["input", "context"];
const REPLY: [&str; 3] = ["output", "response", "answer"];
const KEPT_OF_A_CONVERSATION: usize = 1 << 20;
/// About what an empty message takes in memory.
const MESSAGE_OVERHEAD: usize = 256;

type Row = Map<String, Value>;
/// The error is a reason, which the caller gives a place.
type Result<T> = std::result::Result<T, String>;

/// Whether a column of this name makes a row usable.
pub(crate) fn is_main_column(name: &str, selector: Selector) -> bool {
    match selector {
        Selector::Recognized => [&CONVERSATION[..], &["instruction"], &TEXT, &REQUEST]
            .iter()
            .any(|names| is_among(name, names)),
        Selector::TextsOrPairs => {
            is_among(name, &pairs::names()) || is_main_column(name, Selector::Recognized)
        }
        Selector::Whole(names) => is_among(name, names),
        named => is_among(name, &named.columns()),
    }
}

/// Whether a column of this name is read at all.
#[cfg(feature = "parquet")]
pub(crate) fn is_used_column(name: &str, selector: Selector) -> bool {
    let beside = [&CONTEXT[..], &REPLY, &["system", "tools", "completion"]];
    matches!(selector, Selector::Whole(_))
        || is_main_column(name, selector)
        || beside.iter().any(|names| is_among(name, names))
}

/// The column by which [`recognize`] tells the row's form.
pub(crate) fn recognized_column(row: &Row) -> Option<&str> {
    let forms = [&CONVERSATION[..], &["instruction"]].into_iter().chain(TEXT.chunks(1));
    let filled = |names| row.iter().find(|(name, cell)| is_among(name, names) && !is_blank(cell));
    forms.chain([&REQUEST[..]]).find_map(filled).map(|(name, _)| name.as_str())
}

/// Names for a message, in quotes and within bounds.
pub(crate) fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let shorten = |name: &str| format!("{:?}", name.chars().take(40).collect::<String>());
    names.take(20).map(shorten).collect::<Vec<_>>().join(", ")
}

pub(crate) fn no_usable_column<'a>(
    names: impl Iterator<Item = &'a str>,
    selector: Selector,
) -> String {
    let names: Vec<_> = names.collect();
    let missing = selector.columns().into_iter().find(|column| !is_among(column, &names));
    let names = listed(names.into_iter());
    if let Selector::Whole(expected_names) = selector {
        let expected_names = listed(expected_names.iter().copied().take(5));
        return format!("expected a column such as {expected_names}, and found {names}");
    }
    match missing {
        Some(column) => format!("no column {column:?} among {names}"),
        None => format!(
            "no text, messages, conversations or instruction column among {names}: \
             name the one to read with `column`, or several with `template`"
        ),
    }
}

/// The text or chat in one row of a data set, or `None` for a blank row.
///
/// The error says why the row holds neither.
pub fn recognize(row: &Value, selector: Selector) -> Result<Option<Document>> {
    let Value::Object(fields) = row else {
        return from_cell(row, &Row::new(), "the row");
    };
    let unusable = || no_usable_column(fields.keys().map(String::as_str), selector);
    if fields.is_empty() {
        return Ok(None);
    }
    let named =
        |name: &str| fields.get(name).or_else(|| field(fields, &[name])).ok_or_else(unusable);
    match selector {
        Selector::Column(column) => {
            return from_cell(named(column)?, fields, &format!("{column:?}"));
        }
        Selector::Template(template) => return fill(template, named),
        Selector::TextsOrPairs => {
            return match pairs::find(fields) {
                Some([first, second]) => exchange(first, Some(second), &Row::new()),
                None => recognize(row, Selector::Recognized),
            };
        }
        Selector::Whole(names) => return field(fields, names).map(|_| None).ok_or_else(unusable),
        Selector::Recognized => {}
    }
    if let Some(cell) = field(fields, &CONVERSATION).filter(|cell| !is_blank(cell)) {
        return match parsed(cell) {
            Value::Array(messages) => conversation(&messages, fields),
            _ => Err("the conversation is not a list of messages, in JSON or as Python prints one"
                .to_owned()),
        };
    }
    let reply = string(fields, &REPLY);
    if let Some(instruction) = string(fields, &["instruction"]) {
        return exchange(instruction, reply.or(string(fields, &["completion"])), fields);
    }
    if let Some(cell) = TEXT.iter().filter_map(|name| field(fields, &[name])).find(|c| !is_blank(c))
    {
        return from_cell(cell, fields, "the text");
    }
    let (request, completion) = (field(fields, &REQUEST), field(fields, &["completion"]));
    if let Some(mut messages) = request.map_or(Ok(None), |cell| chat_in(cell, "the prompt"))? {
        match completion.map_or(Ok(None), |cell| chat_in(cell, "the completion"))? {
            Some(more) => messages.extend(more),
            None => messages.extend(string(fields, &["completion"]).or(reply).map(answer)),
        }
        return conversation(&messages, fields);
    }
    match (request, completion) {
        (Some(Value::Array(prompt)), completion) => {
            let completion = completion.and_then(Value::as_array).into_iter().flatten();
            let lines: Vec<_> = prompt.iter().chain(completion).cloned().collect();
            from_cell(&lines.into(), fields, "the prompt")
        }
        (Some(Value::String(request)), completion)
            if reply.is_some() || has_chat_column(fields) =>
        {
            exchange(request, reply.or(completion.and_then(Value::as_str)), fields)
        }
        (Some(Value::String(prompt)), completion) => {
            Ok(text(&format!("{prompt}{}", completion.and_then(Value::as_str).unwrap_or(""))))
        }
        _ => match fields.iter().find(|(name, _)| is_main_column(name, selector)) {
            Some((_, cell)) if is_blank(cell) => Ok(None),
            Some((name, _)) => Err(format!("{name:?} is not text")),
            None => match fields.values().next() {
                Some(only)
                    if fields.len() == 1 && (only.is_string() || get_role(&only[0]).is_some()) =>
                {
                    from_cell(only, fields, "the row")
                }
                _ => Err(unusable()),
            },
        },
    }
}

/// Whether the row has a column that a plain text could not include.
fn has_chat_column(row: &Row) -> bool {
    [&CONTEXT, &["system", "tools"]]
        .iter()
        .any(|names| field(row, *names).is_some_and(|cell| !is_blank(cell)))
}

/// A row whose cells are all blank stays blank, whatever the template adds.
fn fill<'a>(template: &str, cell: impl Fn(&str) -> Result<&'a Value>) -> Result<Option<Document>> {
    let (mut filled, mut has_content) = (String::new(), false);
    for part in selector::parts(template) {
        match part {
            Part::Literal(literal) => filled += literal,
            Part::Cell(name) => {
                let value = cell(name)?;
                has_content |= !is_blank(value);
                match value {
                    Value::Null => {}
                    Value::String(content) => filled += content,
                    other => filled += &other.to_string(),
                }
            }
        }
        if filled.len() > LONGEST_ROW {
            return Err(format!("the template makes it longer than {} MB", LONGEST_ROW >> 20));
        }
    }
    Ok(text(&filled).filter(|_| has_content))
}

fn from_cell(cell: &Value, row: &Row, what: &str) -> Result<Option<Document>> {
    if let Some(messages) = chat_in(cell, what)? {
        return conversation(&messages, row);
    }
    match lines(cell) {
        Some(lines) => Ok(text(&lines.join("\n"))),
        None => Err(format!("{what} is neither text nor a list of messages")),
    }
}

/// The messages, if the cell is a list of them or the text of such a list.
fn chat_in(cell: &Value, what: &str) -> Result<Option<Vec<Value>>> {
    let opens_a_chat = |text: &str| {
        let keys = ["'role':", "\"role\":", "'from':", "\"from\":"];
        text.trim_start().starts_with("[{") && keys.iter().any(|key| text.contains(key))
    };
    match parsed(cell) {
        Value::Array(items) if items.iter().any(|item| get_role(item).is_some()) => Ok(Some(items)),
        // Prose may begin with a list, but it goes on after it.
        Value::String(text)
            if opens_a_chat(&text) && (text.trim_end().ends_with("}]") || !text.contains("}]")) =>
        {
            Err(format!("{what} looks like a list of messages, but is cut off or malformed"))
        }
        _ => Ok(None),
    }
}

/// The strings in a cell, however deep in lists; `None` if it holds anything else.
fn lines(cell: &Value) -> Option<Vec<&str>> {
    match cell {
        Value::Null => Some(Vec::new()),
        Value::String(line) => Some(vec![line]),
        Value::Array(items) => Some(items.iter().map(lines).collect::<Option<Vec<_>>>()?.concat()),
        _ => None,
    }
}

fn text(text: &str) -> Option<Document> {
    (!text.trim().is_empty()).then(|| Document::Text(text.replace("\r\n", "\n")))
}

fn exchange(request: &str, reply: Option<&str>, row: &Row) -> Result<Option<Document>> {
    let contexts = CONTEXT.iter().filter_map(|name| string(row, &[name]));
    let request = [request].into_iter().chain(contexts).collect::<Vec<_>>().join("\n\n");
    let mut messages = vec![json!({"role": "user", "content": request})];
    messages.extend(reply.map(answer));
    conversation(&messages, row)
}

fn answer(reply: &str) -> Value {
    json!({"role": "assistant", "content": reply})
}

fn conversation(messages: &[Value], row: &Row) -> Result<Option<Document>> {
    let mut messages = normalize_messages(messages)?;
    for (message, number) in messages.iter_mut().zip(1..) {
        let content = flatten_content(&message["content"]);
        let missing = || format!("message {number} has no text in \"content\" or \"value\"");
        message["content"] = content.ok_or_else(missing)?.into();
    }
    if messages.iter().all(|m| is_blank(&m["content"]) && is_blank(&m["tool_calls"])) {
        return Ok(None);
    }
    keep_the_start(&mut messages);
    if let Some(system) = string(row, &["system"])
        && messages.iter().all(|message| message["role"] != "system")
    {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    let tools = field(row, &["tools"]).map(parsed).filter(|t| t.is_array() && !is_blank(t));
    Ok(Some(Document::Conversation(Conversation { messages, tools })))
}

/// Hundreds of conversations are held at once, and samples come from their start.
fn keep_the_start(messages: &mut Vec<Value>) {
    let mut room = KEPT_OF_A_CONVERSATION;
    messages.retain_mut(|message| {
        let is_kept = room > 0;
        if let Some(Value::String(content)) = message.get_mut("content") {
            content.truncate(content.floor_char_boundary(room));
            content.shrink_to_fit();
            room = room.saturating_sub(content.len() + MESSAGE_OVERHEAD);
        }
        is_kept
    });
}

/// Returns a message's text parts as lines, or `None` if `content` is neither text nor parts.
fn flatten_content(content: &Value) -> Option<String> {
    match content {
        Value::String(text) => Some(text.replace("\r\n", "\n")),
        Value::Array(parts) => {
            let texts = parts.iter().filter_map(|part| part.as_str().or(part["text"].as_str()));
            Some(texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n"))
        }
        _ => None,
    }
}

/// A CSV cell holds a list as JSON, or as Python prints it.
fn parsed(cell: &Value) -> Value {
    let list = cell.as_str().filter(|text| text.trim_start().starts_with('['));
    list.and_then(|text| serde_json::from_str(text).ok().or_else(|| python::parse(text)))
        .unwrap_or_else(|| cell.clone())
}

pub(crate) fn field<'a>(row: &'a Row, names: &[&str]) -> Option<&'a Value> {
    let named = || row.iter().filter(|(name, _)| is_among(name, names)).map(|(_, value)| value);
    named().find(|value| !is_blank(value)).or_else(|| named().next())
}

fn string<'a>(row: &'a Row, names: &[&str]) -> Option<&'a str> {
    field(row, names).filter(|value| !is_blank(value))?.as_str()
}

pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

pub(crate) fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| same_name(name, known))
}

pub(crate) fn same_name(a: &str, b: &str) -> bool {
    a.trim().eq_ignore_ascii_case(b.trim())
}
