//! From the text between a format's markers to the calls in it.

use serde_json::Value;

use super::literal::{Members, Reader, format_object, parse_literal};
use super::parameter::ParameterType;
use super::{CallFormat, CallSyntax, ToolCall, tool_signature};

/// What decides how the calls of one reply are read.
#[derive(Clone)]
pub(super) struct CallContext {
    /// The tools on offer, shared between the parsers of one request.
    pub tools: std::sync::Arc<[Value]>,
    /// Whether a grammar of tool calls produced the text.
    pub is_constrained: bool,
    /// Whether the template writes Python string arguments without escapes.
    pub has_verbatim_strings: bool,
}

/// `None` unless all of `text` is one or more calls.
pub(super) fn parse(
    format: CallFormat,
    text: &str,
    context: &CallContext,
) -> Option<Vec<ToolCall>> {
    let (mut reader, mut calls) = (Reader(text), Vec::new());
    while !reader.is_done() {
        match format.syntax {
            CallSyntax::Json | CallSyntax::JsonList | CallSyntax::BareJson => {
                match reader.take("[") {
                    true => calls.extend(reader.read_list("]", read_json_call)?),
                    false => calls.push(read_json_call(&mut reader)?),
                }
            }
            CallSyntax::NameThenJson => {
                let name = reader.read_name("[ARGS]")?.split("[CALL_ID]").next()?;
                calls.push(build_call(name, &reader.read_object(0)?)?);
            }
            CallSyntax::Xml => calls.push(read_xml_call(&mut reader, context)?),
            CallSyntax::Python => {
                reader.take("[").then_some(())?;
                let is_verbatim = context.has_verbatim_strings && !context.is_constrained;
                calls.extend(reader.read_list("]", |reader| {
                    let name = reader.read_name("(")?;
                    build_call(name, &reader.read_keyword_arguments(is_verbatim)?)
                })?);
            }
            CallSyntax::Gemma => {
                reader.take("call:").then_some(())?;
                let name = reader.read_name("{")?;
                calls.push(build_call(name, &reader.read_members(0)?)?);
            }
        }
        let _ = reader.take(";") || reader.take(format.open);
    }
    (!calls.is_empty()).then_some(calls)
}

fn build_call(name: &str, members: &Members) -> Option<ToolCall> {
    let arguments_json = format_object(members);
    let arguments = serde_json::from_str(&arguments_json).ok()?;
    Some(ToolCall { name: name.to_owned(), arguments, arguments_json })
}

fn read_json_call(reader: &mut Reader) -> Option<ToolCall> {
    let members = reader.read_object(0)?;
    let find_member = |name| members.iter().find(|(key, _)| key == name).map(|(_, json)| json);
    let arguments = match find_member("arguments").or(find_member("parameters")) {
        Some(json) => {
            // Some models encode the arguments as a JSON string.
            let text = serde_json::from_str(json).unwrap_or_else(|_| json.clone());
            let mut reader = Reader(&text);
            reader.read_object(0).filter(|_| reader.is_done())?
        }
        None => (members.len() == 1).then(Members::new)?,
    };
    build_call(&serde_json::from_str::<String>(find_member("name")?).ok()?, &arguments)
}

/// A value has no quotes here, so only the tool's schema tells the string `12` from the number.
fn read_xml_call(reader: &mut Reader, context: &CallContext) -> Option<ToolCall> {
    reader.take("<function=").then_some(())?;
    let name = reader.read_until(">")?;
    let mut signatures = context.tools.iter().filter_map(tool_signature);
    let schema = signatures.find(|(tool, _)| *tool == name).map_or(&Value::Null, |tool| tool.1);
    let mut members = Members::new();
    while reader.take("<parameter=") {
        let key = reader.read_until(">")?;
        // The grammar ends a value only at a closing tag on a line of its own.
        let text = match context.is_constrained {
            true => reader.read_until("\n</parameter>\n")?,
            false => reader
                .read_until("</parameter>")
                .map(|text| text.strip_suffix('\n').unwrap_or(text))?,
        };
        let text = text.strip_prefix('\n').unwrap_or(text);
        let parameter = ParameterType::of_parameter(schema, key);
        let is_json = context.is_constrained && !parameter.is_plain_string();
        let literal =
            parse_literal(text).filter(|json| is_json || parameter.prefers_literal(text, json));
        members.push((key.to_owned(), literal.unwrap_or_else(|| Value::from(text).to_string())));
    }
    reader.take("</function>").then(|| build_call(name, &members))?
}
