//! Python's `%` operator and `str.format`. minijinja lays out each field, but has no `repr`.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, Value};

use super::python::{invalid, repr, string};

/// Formats a text, or gives a number's remainder, which has the sign of the divisor.
pub(super) fn percent(left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        let values =
            if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
        return printf(pattern, values).map(Value::from);
    }
    let undefined = || invalid(format!("cannot compute {left:?} % {right:?}"));
    let whole = |value: &Value| {
        value.as_i64().filter(|_| value.is_integer() || value.kind() == ValueKind::Bool)
    };
    if let (Some(number), Some(divisor)) = (whole(left), whole(right)) {
        let rest = number.checked_rem_euclid(divisor).ok_or_else(undefined)?;
        return Ok(if divisor < 0 && rest != 0 { rest + divisor } else { rest }.into());
    }
    match (f64::try_from(left.clone()), f64::try_from(right.clone())) {
        (Ok(number), Ok(divisor)) if divisor != 0.0 => {
            let rest = number.rem_euclid(divisor);
            Ok(if divisor < 0.0 && rest != 0.0 { rest + divisor } else { rest }.into())
        }
        _ => Err(undefined()),
    }
}

/// `pattern % values`.
fn printf(pattern: &str, values: Vec<Value>) -> Result<String, Error> {
    let fields = match values.as_slice() {
        [only] if only.kind() == ValueKind::Map => Some(only.clone()),
        _ => None,
    };
    let (mut text, mut rest, mut values) = (String::new(), pattern, values.into_iter());
    while let Some((before, field)) = rest.split_once('%') {
        text += before;
        let (key, field) = match field.strip_prefix('(').and_then(|field| field.split_once(')')) {
            Some((key, field)) => (Some(key), field),
            None => (None, field),
        };
        let mut after =
            field.trim_start_matches(|c: char| c.is_ascii_digit() || "#-+ .".contains(c)).chars();
        let layout = &field[..field.len() - after.as_str().len()];
        let kind = after.next().ok_or_else(|| invalid("incomplete format"))?;
        rest = after.as_str();
        if kind == '%' {
            text.push('%');
            continue;
        }
        let value = match key {
            Some(key) => fields
                .as_ref()
                .and_then(|all| all.get_attr(key).ok())
                .filter(|value| !value.is_undefined()),
            None => values.next(),
        };
        let value = value.ok_or_else(|| invalid(format!("too few values for {pattern:?}")))?;
        let (kind, value) = match kind {
            's' => ('s', string(&value).into()),
            'r' => ('s', repr(&value, 0).into()),
            'd' | 'i' if value.kind() == ValueKind::Number && !value.is_integer() => {
                ('d', (f64::try_from(value)? as i128).into())
            }
            _ => (kind, value),
        };
        text += &format(FormatStyle::Printf, &format!("%{layout}{kind}"), &[value])?;
    }
    // Python lets a lone list or dict go unused.
    let is_spare = |value: Value| !matches!(value.kind(), ValueKind::Map | ValueKind::Seq);
    if values.any(is_spare) {
        return Err(invalid(format!("too many values for {pattern:?}")));
    }
    Ok(text + rest)
}

/// `pattern.format(...)`. A field with `!r` or `!s` becomes one for a further argument, already converted.
pub(super) fn format_fields(pattern: &str, arguments: &[Value]) -> Result<String, Error> {
    let (listed, named): (&[Value], Kwargs) = from_args(arguments)?;
    let (mut values, mut unnamed) = (listed.to_vec(), 0..);
    let (mut plain, mut rest) = (String::new(), pattern);
    while let Some((before, field)) = rest.split_once('{') {
        plain = plain + before + "{";
        if let Some(after) = field.strip_prefix('{') {
            plain.push('{');
            rest = after;
            continue;
        }
        let (name, after) = field.split_at(field.find(['!', ':', '}', '.', '[']).unwrap_or(0));
        let index = if name.is_empty() { unnamed.next() } else { name.parse::<usize>().ok() };
        rest = after;
        if after.starts_with("!r") || after.starts_with("!s") {
            let value =
                index.map_or_else(|| named.peek(name).ok(), |index| listed.get(index).cloned());
            let value = value.ok_or_else(|| invalid(format!("too few values for {pattern:?}")))?;
            plain += &values.len().to_string();
            values.push(
                if after.starts_with("!r") { repr(&value, 0) } else { string(&value) }.into(),
            );
            rest = &after[2..];
        } else {
            plain += &index.map_or(name.to_owned(), |index| index.to_string());
        }
    }
    values.push(named.into());
    format(FormatStyle::StrFormat, &(plain + rest), &values)
}
