//! Constrained decoding, by llguidance: at each step only the tokens that keep a reply valid are allowed.

mod cost;
mod grammar;
mod lark;
mod schema;
mod simplify;
mod tools;
mod vocabulary;

use ortq_folder::{CallFormat, ReplyFormat};
use serde_json::Value;

pub use self::grammar::Grammar;
pub use self::vocabulary::Vocabulary;
use crate::Error;

const LONGEST_CAUSE: usize = 400;

/// The form that a reply must have.
///
/// ```no_run
/// # fn reply(generator: &mut ortq_runtime::Generator) -> Result<(), ortq_runtime::Error> {
/// let schema = serde_json::json!({"type": "array", "items": {"type": "integer"}});
/// generator.set_constraint(Some(&ortq_runtime::Constraint::json_schema(schema)))?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Constraint {
    /// The reply is any one of these.
    forms: Vec<Form>,
    reasoning: Option<Reasoning>,
}

#[derive(Clone, Debug)]
enum Form {
    Json(Value),
    Regex(String),
    Calls { format: CallFormat, tools: Vec<Value>, several: bool, is_optional: bool },
}

#[derive(Clone, Copy, Debug)]
struct Reasoning {
    markers: [&'static str; 2],
    is_open: bool,
}

impl Constraint {
    /// JSON that is valid under this JSON Schema.
    pub fn json_schema(schema: Value) -> Self {
        Self::of(Form::Json(schema))
    }

    /// Text that this regular expression, in the syntax of the `regex` crate, matches whole.
    pub fn regex(pattern: impl Into<String>) -> Self {
        Self::of(Form::Regex(pattern.into()))
    }

    /// A call of one of these tools, or `several` calls, with arguments that fit their schemas.
    pub fn tool_calls(format: CallFormat, tools: &[Value], several: bool) -> Self {
        Self::of(Form::Calls { format, tools: tools.to_vec(), several, is_optional: false })
    }

    /// Any text, which may end in calls as [`Constraint::tool_calls`] allows them.
    pub fn text_or_tool_calls(format: CallFormat, tools: &[Value], several: bool) -> Self {
        Self::of(Form::Calls { format, tools: tools.to_vec(), several, is_optional: true })
    }

    /// A reply of this form or of the other.
    pub fn or(mut self, other: Self) -> Self {
        self.forms.extend(other.forms);
        self
    }

    /// Lets a model that reasons do so first, in its reply to this rendered prompt.
    pub fn after_reasoning(mut self, format: &ReplyFormat, prompt: &str) -> Self {
        let markers = format.reasoning.filter(|[_, close]| !prompt.trim_end().ends_with(close));
        let is_open = format.is_reasoning_after(prompt);
        self.reasoning = markers.map(|markers| Reasoning { markers, is_open });
        self
    }

    fn of(form: Form) -> Self {
        Self { forms: vec![form], reasoning: None }
    }
}

/// llguidance quotes its grammar after the cause, which for us is generated text.
fn refused(error: impl std::fmt::Display) -> Error {
    let text = error.to_string();
    let is_quote = |line: &&str| {
        line.trim_start()
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .trim_start()
            .starts_with('|')
    };
    let lines: Vec<_> = text.lines().filter(|line| !is_quote(line)).collect();
    let text = crate::error::one_line(lines.join(" "));
    let cause = text.strip_prefix("at ").and_then(|rest| Some(rest.split_once("): ")?.1));
    let cause =
        cause.unwrap_or(&text).trim_end_matches("<non-verbose/>").trim_end_matches([' ', '^']);
    // A long pattern is quoted before what is wrong with it.
    let end = cause.char_indices().rev().nth(LONGEST_CAUSE).map_or(0, |(at, _)| at);
    Error::Constraint(match cause {
        "NoExtensionBias" => "no text could meet it".to_owned(),
        _ => format!("{}{}", if end > 0 { "..." } else { "" }, &cause[end..]),
    })
}
