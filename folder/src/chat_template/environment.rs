//! The Jinja environment that transformers gives a chat template.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::python::{self, invalid};
use super::{collections, formatting, source, strings};

/// Instructions a template may run: far above any real chat, and an end to a runaway loop.
pub(super) const FUEL: u64 = 20_000_000;

/// An environment that holds this one template.
pub(super) fn compile(name: &str, text: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(call_method);
    environment.set_fuel(Some(FUEL));
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::string(value))?));
    minijinja_contrib::add_to_environment(&mut environment);
    add_filters(&mut environment);
    add_tests(&mut environment);
    environment.add_function(source::PERCENT, formatting::percent);
    environment.add_function("raise_exception", |message: Value| {
        Err::<String, _>(invalid(python::string(&message)))
    });
    environment
        .add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment.add_template_owned(name.to_owned(), source::adapt(text))?;
    Ok(environment)
}

/// Python's methods: ours where minijinja's own are missing or take fewer arguments.
fn call_method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let ours = match value.as_str() {
        Some(text) => strings::call(text, name, arguments),
        None => collections::call(value, name, arguments),
    };
    match ours {
        Err(error) if error.kind() == ErrorKind::UnknownMethod => {
            pycompat::unknown_method_callback(state, value, name, arguments)
        }
        other => other,
    }
}

fn add_filters(environment: &mut Environment) {
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("string", python::string);
    environment.add_filter("center", |value: &Value, width: Option<i64>| {
        strings::call(&python::string(value), "center", &[width.unwrap_or(80).into()])
    });
    environment.add_filter("wordcount", |value: &Value| {
        let text = python::string(value);
        text.split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
            .count()
    });
    environment.add_filter("truncate", truncate);
    for name in ["escape", "e", "forceescape"] {
        environment.add_filter(name, |value: &Value| {
            let entities =
                [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")];
            entities
                .iter()
                .fold(python::string(value), |text, (sign, entity)| text.replace(sign, entity))
        });
    }
    // Jinja's undefined has length 0, which templates use to test for tools.
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| {
            let length = if value.is_undefined() { Some(0) } else { value.len() };
            length.ok_or_else(|| invalid(format!("a value of type {} has no length", value.kind())))
        });
    }
}

/// minijinja's filter takes by name only what Jinja's also takes by position.
fn truncate(state: &mut State, value: &Value, listed: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let listed = listed.into_values();
    let (listed, named): (&[Value], Kwargs) = from_args(&listed)?;
    let listed = ["length", "killwords", "end", "leeway"].into_iter().zip(listed.iter().cloned());
    let named = named.args().filter_map(|name| Some((name, named.peek(name).ok()?)));
    minijinja_contrib::filters::truncate(state, value, listed.chain(named).collect())
}

/// The tests whose answers follow from Python's types.
fn add_tests(environment: &mut Environment) {
    use ValueKind::{Bool, Map, Number, Plain, Seq, String, Undefined};
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), Seq | Map | String | Undefined)
    });
    // Functions are plain objects, and macros are maps that have a `caller`.
    environment.add_test("callable", |value: &Value| {
        value.kind() == Plain
            || value.kind() == Map
                && value.get_attr("caller").is_ok_and(|caller| caller.kind() == Bool)
    });
    environment.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool));
}
