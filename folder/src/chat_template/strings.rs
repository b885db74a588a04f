//! Methods of Python's `str`. Positions count characters, as Python's do.

use minijinja::value::{Kwargs, Tuple, from_args};
use minijinja::{Error, ErrorKind, Value};

use super::formatting::format_fields;
use super::python::{self, invalid};

const WIDEST_PADDING: usize = 1 << 20;

pub(super) fn call(text: &str, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let every = |test: fn(char) -> bool| Value::from(!text.is_empty() && text.chars().all(test));
    Ok(match name {
        "split" | "rsplit" => split(text, name == "rsplit", arguments)?,
        "splitlines" => lines(text, arguments)?,
        "partition" | "rpartition" => partition(text, name == "rpartition", arguments)?,
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, name, arguments)?
        }
        "strip" | "lstrip" | "rstrip" => {
            let (set,): (Option<&str>,) = from_args(arguments)?;
            let goes = |c: char| set.map_or(is_space(c), |set| set.contains(c));
            let text = if name == "rstrip" { text } else { text.trim_start_matches(goes) };
            if name == "lstrip" { text } else { text.trim_end_matches(goes) }.into()
        }
        "removeprefix" => text.strip_prefix(only_text(arguments)?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(only_text(arguments)?).unwrap_or(text).into(),
        "ljust" | "rjust" | "center" | "zfill" => pad(text, name, arguments)?.into(),
        "expandtabs" => expand_tabs(text, arguments)?.into(),
        "format" => format_fields(text, arguments)?.into(),
        "format_map" => {
            let (fields,): (&Value,) = from_args(arguments)?;
            let field = |key: Value| Ok((python::string(&key), fields.get_item(&key)?));
            let fields = fields.try_iter()?.map(field).collect::<Result<Kwargs, Error>>()?;
            format_fields(text, &[fields.into()])?.into()
        }
        "title" => title(text).into(),
        "swapcase" => {
            text.chars().map(|c| with_case(c, c.is_lowercase())).collect::<String>().into()
        }
        // Through the capitals, which unfolds ß and the ligatures.
        "casefold" => {
            text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into()
        }
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "isspace" => every(is_space),
        "isdecimal" => every(is_decimal),
        "isprintable" => text.chars().all(|c| c == ' ' || !c.is_control() && !is_space(c)).into(),
        "isidentifier" => {
            let starts = text.starts_with(|c: char| c == '_' || c.is_alphabetic());
            (starts && text.chars().all(|c| c == '_' || c.is_alphanumeric())).into()
        }
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// The ranges left out hold superscripts, fractions, and Roman and circled numbers.
fn is_decimal(c: char) -> bool {
    c.is_numeric() && !matches!(c, '\u{80}'..='\u{ff}' | '\u{2070}'..='\u{33ff}')
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

fn with_case(c: char, upper: bool) -> String {
    if upper { c.to_uppercase().collect() } else { c.to_lowercase().collect() }
}

fn only_text(arguments: &[Value]) -> Result<&str, Error> {
    from_args(arguments).map(|(text,)| text)
}

fn title(text: &str) -> String {
    let starts_word = [true].into_iter().chain(text.chars().map(|before| !is_cased(before)));
    text.chars().zip(starts_word).map(|(c, upper)| with_case(c, upper)).collect()
}

fn split(text: &str, from_right: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let separator = separator.or(named.get("sep")?);
    let most = most.or(named.get("maxsplit")?).and_then(|most| usize::try_from(most).ok());
    named.assert_all_used()?;
    let count = most.map_or(usize::MAX, |most| most.saturating_add(1));
    let mut pieces: Vec<_> = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_right => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, from_right, count),
    };
    if from_right {
        pieces.reverse();
    }
    Ok(pieces.into_iter().map(Value::from).collect())
}

/// At most `count` pieces, in the order in which they are cut. The last keeps its far end's space.
fn words(mut rest: &str, from_right: bool, count: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_right {
            rest.trim_end_matches(is_space)
        } else {
            rest.trim_start_matches(is_space)
        };
        let cut = match from_right {
            true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
            false => rest.split_once(is_space),
        };
        let Some((word, after)) = cut.filter(|_| words.len() + 1 < count) else {
            words.extend((!rest.is_empty()).then_some(rest));
            return words;
        };
        words.push(word);
        rest = after;
    }
}

fn lines(mut rest: &str, arguments: &[Value]) -> Result<Value, Error> {
    const BREAKS: &str = "\n\r\x0b\x0c\x1c\x1d\x1e\u{85}\u{2028}\u{2029}";
    let (keep, named): (Option<Value>, Kwargs) = from_args(arguments)?;
    let keeps_ends = keep.or(named.get("keepends")?).is_some_and(|keep| keep.is_true());
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let (end, next) = match rest.char_indices().find(|(_, c)| BREAKS.contains(*c)) {
            Some((end, _)) if rest[end..].starts_with("\r\n") => (end, end + 2),
            Some((end, c)) => (end, end + c.len_utf8()),
            None => (rest.len(), rest.len()),
        };
        lines.push(Value::from(&rest[..if keeps_ends { next } else { end }]));
        rest = &rest[next..];
    }
    Ok(lines.into())
}

fn partition(text: &str, from_right: bool, arguments: &[Value]) -> Result<Value, Error> {
    let separator = only_text(arguments)?;
    if separator.is_empty() {
        return Err(invalid("empty separator"));
    }
    let parts =
        match if from_right { text.rsplit_once(separator) } else { text.split_once(separator) } {
            Some((before, after)) => [before, separator, after],
            None if from_right => ["", "", text],
            None => [text, "", ""],
        };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

/// The methods that take an optional start and end.
fn search(text: &str, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, _, _) = from_args(arguments)?;
    let span = python::span(text.chars().count(), start, end);
    // Not even the empty text is found in a span that ends before it starts.
    let within = (span.start <= span.end)
        .then(|| text.chars().skip(span.start).take(span.len()).collect::<String>());
    let not_text = || invalid(format!("{name} takes text, not {}", wanted.kind()));
    if name.ends_with("with") {
        let ends = if wanted.as_str().is_some() {
            vec![wanted.clone()]
        } else {
            wanted.try_iter()?.collect()
        };
        let ends =
            ends.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or_else(not_text)?;
        let has = |text: &str, end| {
            if name == "startswith" { text.starts_with(end) } else { text.ends_with(end) }
        };
        return Ok(within.is_some_and(|text| ends.iter().any(|end| has(&text, *end))).into());
    }
    let wanted = wanted.as_str().ok_or_else(not_text)?;
    if name == "count" {
        return Ok(within.map_or(0, |text| text.matches(wanted).count()).into());
    }
    let found = within.and_then(|text| {
        let byte = if name.starts_with('r') { text.rfind(wanted) } else { text.find(wanted) }?;
        Some(span.start + text[..byte].chars().count())
    });
    match found {
        Some(position) => Ok(position.into()),
        None if name.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}

fn checked_width(width: i64) -> Result<usize, Error> {
    match usize::try_from(width).unwrap_or(0) {
        width if width > WIDEST_PADDING => Err(invalid(format!("a width of {width} is too large"))),
        width => Ok(width),
    }
}

fn pad(text: &str, name: &str, arguments: &[Value]) -> Result<String, Error> {
    let (width, filler): (i64, Option<char>) = from_args(arguments)?;
    let width = checked_width(width)?;
    let missing = width.saturating_sub(text.chars().count());
    let fill = |count| filler.unwrap_or(' ').to_string().repeat(count);
    let left = match name {
        "zfill" => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return Ok(format!("{sign}{}{digits}", "0".repeat(missing)));
        }
        "ljust" => 0,
        "rjust" => missing,
        // An odd space goes to the left if the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    Ok(fill(left) + text + &fill(missing - left))
}

fn expand_tabs(text: &str, arguments: &[Value]) -> Result<String, Error> {
    let (size, named): (Option<i64>, Kwargs) = from_args(arguments)?;
    let size = checked_width(size.or(named.get("tabsize")?).unwrap_or(8))?;
    let (mut expanded, mut column) = (String::new(), 0_usize);
    for c in text.chars() {
        if c == '\t' {
            let spaces = column.checked_rem(size).map_or(0, |used| size - used);
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(c);
            column = if "\n\r".contains(c) { 0 } else { column + 1 };
        }
        if expanded.len() > text.len() + WIDEST_PADDING {
            return Err(invalid("the tabs expand to too much space"));
        }
    }
    Ok(expanded)
}
