//! Writes a constraint in llguidance's dialect of Lark. Methods give expressions for use in rules.

use ortq_folder::Tokenizer;
use serde_json::Value;

use super::cost::CompileBudget;
use super::{Constraint, Form, Reasoning, schema, tools};
use crate::Result;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    /// In rising order. No text can spell these, so a grammar names them by id.
    special_tokens: Vec<u32>,
    rules: Vec<String>,
    budget: CompileBudget,
}

pub(super) fn write(constraint: &Constraint, tokenizer: &Tokenizer) -> Result<String> {
    let mut lark = Lark {
        tokenizer,
        special_tokens: tokenizer.special_tokens(),
        rules: Vec::new(),
        budget: CompileBudget::default(),
    };
    let forms = constraint.forms.iter().map(|form| match form {
        Form::Json(own) => lark.json(own),
        Form::Regex(pattern) => lark.budget.add_regex(pattern).map(|()| regex(pattern)),
        Form::Calls { format, tools, several, is_optional } => {
            tools::calls(&mut lark, *format, tools, *several, *is_optional)
        }
    });
    let answer = any_of(forms.collect::<Result<Vec<_>>>()?);
    let start = match constraint.reasoning {
        None => answer,
        Some(Reasoning { markers: [open, close], is_open }) => {
            let rest = format!("{} /\\n{{1,2}}/?", lark.any_text_until(close)?);
            match is_open {
                true => format!("{rest} {answer}"),
                false => format!("({} {rest})? {answer}", lark.marker(open)?),
            }
        }
    };
    Ok(format!("start: {start}\n{}", lark.rules.join("\n")))
}

impl Lark<'_> {
    /// Names an expression, so that it can be used twice without being written twice.
    pub fn rule(&mut self, expression: &str) -> String {
        self.rule_with("", expression)
    }

    pub fn json(&mut self, own: &Value) -> Result<String> {
        let schema = schema::for_generation(own)?;
        let json = schema.to_string();
        self.budget.add_schema(&schema, json.len())?;
        Ok(self.rule(&format!("%json {json}")))
    }

    /// One of these strings, unquoted.
    pub fn any_constant(&mut self, constants: &[String]) -> Result<String> {
        let constants = Value::from(constants);
        let json_bytes = constants.to_string().len();
        let expression = any_of(constants.as_array().into_iter().flatten().map(Value::to_string));
        self.budget.add_schema(&serde_json::json!({"enum": constants}), json_bytes)?;
        Ok(expression)
    }

    /// A text of the model's format, which may hold special tokens.
    pub fn marker(&self, marker: &str) -> Result<String> {
        let (mut parts, mut rest) = (Vec::new(), marker);
        for token in self.special_tokens_in(marker)? {
            let spelling = self.tokenizer.decode_all(&[token])?;
            let Some((before, after)) = rest.split_once(&spelling) else { continue };
            parts.extend([text(before), format!("<[{token}]>")]);
            rest = after;
        }
        parts.push(text(rest));
        Ok(parts.join(" "))
    }

    /// Up to and including the first `marker`.
    pub fn any_text_until(&mut self, marker: &str) -> Result<String> {
        Ok(match self.is_special(marker)? {
            true => format!("{ANY_TEXT} {}", self.marker(marker)?),
            false => self.rule_with("[lazy]", &format!("{ANY_TEXT} {}", text(marker))),
        })
    }

    fn is_special(&self, marker: &str) -> Result<bool> {
        Ok(!self.special_tokens_in(marker)?.is_empty())
    }

    fn special_tokens_in(&self, marker: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode(marker, false)?;
        tokens.retain(|token| self.special_tokens.binary_search(token).is_ok());
        Ok(tokens)
    }

    fn rule_with(&mut self, attribute: &str, expression: &str) -> String {
        let name = format!("rule_{}", self.rules.len());
        self.rules.push(format!("{name}{attribute}: {expression}"));
        name
    }
}

/// Exactly this text.
pub(super) fn text(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

pub(super) fn any_of(expressions: impl IntoIterator<Item = String>) -> String {
    format!("({})", expressions.into_iter().collect::<Vec<_>>().join(" | "))
}

/// `\d` is kept to ASCII: whoever asks for digits goes on to parse them.
fn regex(pattern: &str) -> String {
    // Two slashes would start a comment.
    format!("/{}/", llguidance::regex_to_lark(if pattern.is_empty() { "()" } else { pattern }, "d"))
}
