//! `tools` and `tool_choice`: what is offered, and what a reply is held to.

use std::collections::{HashMap, HashSet};

use ortq_folder::{CallFormat, ParameterType, tool_signature};
use ortq_runtime::{Constraint, Error, Grammar};
use serde_json::{Map, Value, json};

use super::decoding::Decoding;
use super::fields::Fields;
use crate::refusal::{Refusal, Result};

const CHOICE: &str = "tool_choice";

pub struct Tools {
    /// What the prompt describes.
    pub offered: Vec<Value>,
    /// The indices of those that may be called.
    allowed: Vec<usize>,
    is_required: bool,
    allows_parallel_calls: bool,
}

fn get_name(tool: &Value) -> Option<&str> {
    tool_signature(tool).map(|(name, _)| name)
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

impl Tools {
    pub fn read(fields: &mut Fields, decoding: &mut Decoding) -> Result<Self> {
        let mut offered: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        if !offered.iter().all(|tool| tool["type"] == "function" && get_name(tool).is_some()) {
            let form = r#"must each be {"type": "function", "function": {"name": ...}}"#;
            return Err(Refusal::parameter("tools", form));
        }
        let allows_parallel_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
        let choice: Value = fields.take(CHOICE)?.unwrap_or_else(|| "auto".into());
        if choice == "none" {
            offered.clear();
        }
        offered.iter().try_for_each(|tool| decoding.count_schema("tools", tool))?;
        let subset = &choice["allowed_tools"];
        let (allowed, is_required) = match (choice.as_str(), subset["tools"].as_array()) {
            (Some(mode @ ("none" | "auto" | "required")), _) => {
                ((0..offered.len()).collect(), mode == "required")
            }
            (None, Some(named)) => (find_tools(&offered, named)?, subset["mode"] == "required"),
            (None, None) if choice["type"] == "function" => {
                (find_tools(&offered, std::slice::from_ref(&choice))?, true)
            }
            _ => return Err(Refusal::parameter(CHOICE, "must be none, auto, required or a tool")),
        };
        if is_required && allowed.is_empty() {
            return Err(Refusal::parameter(CHOICE, "requires a call, and there are no `tools`"));
        }
        if allowed.is_empty() {
            offered.clear();
        }
        let allows_parallel_calls = allows_parallel_calls && choice["type"] != "function";
        Ok(Self { offered, allowed, is_required, allows_parallel_calls })
    }

    /// Whether calls need a grammar. `has_answer_format` says that a reply which is no call has one.
    pub fn needs_grammar(&self, has_answer_format: bool) -> bool {
        !self.allowed.is_empty()
            && (self.is_required
                || has_answer_format
                || !self.allows_parallel_calls
                || self.allowed.len() < self.offered.len()
                || self.allowed.iter().any(|&index| is_strict(&self.offered[index])))
    }

    /// Compiles the grammar of a reply that is a call, or else `answer`. Returns it with the tools
    /// as it enforces them: a non-strict tool whose schema cannot be enforced is relaxed.
    pub fn compile_grammar(
        &self,
        format: CallFormat,
        answer: Option<&Constraint>,
        compile: impl Fn(Constraint) -> ortq_runtime::Result<Grammar>,
    ) -> ortq_runtime::Result<(Grammar, Vec<Value>)> {
        let compile_all = |tools: &[Value]| {
            let calls = || Constraint::tool_calls(format, tools, self.allows_parallel_calls);
            compile(match answer {
                _ if self.is_required => calls(),
                Some(answer) => calls().or(answer.clone()),
                None => Constraint::text_or_tool_calls(format, tools, self.allows_parallel_calls),
            })
        };
        let original: Vec<_> =
            self.allowed.iter().map(|&index| self.offered[index].clone()).collect();
        let is_unenforceable = |tool: &Value| {
            let constraint = Constraint::tool_calls(format, std::slice::from_ref(tool), false);
            matches!(compile(constraint), Err(Error::Constraint(_)))
        };
        // First no tool is relaxed, then each that fails alone, then every non-strict one.
        let policies: [&dyn Fn(&Value) -> bool; 3] = [&|_| false, &is_unenforceable, &|_| true];
        let (mut result, mut tools) = (Err(Error::Cancelled), Vec::new());
        for should_relax in policies {
            let candidates =
                original.iter().map(|tool| match !is_strict(tool) && should_relax(tool) {
                    true => relax_tool(tool),
                    false => tool.clone(),
                });
            let candidates: Vec<_> = candidates.collect();
            if candidates != tools {
                (result, tools) = (compile_all(&candidates), candidates);
            }
            if !matches!(result, Err(Error::Constraint(_))) {
                break;
            }
        }
        Ok((result?, tools))
    }
}

/// The indices in `offered` of the tools that `named` refers to, each once.
fn find_tools(offered: &[Value], named: &[Value]) -> Result<Vec<usize>> {
    let indices: HashMap<_, _> = offered.iter().map(get_name).zip(0..offered.len()).rev().collect();
    let mut seen = HashSet::new();
    let names = named.iter().map(get_name).filter(|name| seen.insert(*name));
    let found: Option<_> = names.map(|name| indices.get(&name).copied()).collect();
    found.ok_or_else(|| Refusal::parameter(CHOICE, "names a tool that is not in `tools`"))
}

/// The tool with only the names and types of its parameters, and which are required.
fn relax_tool(tool: &Value) -> Value {
    let (name, schema) = tool_signature(tool).unwrap_or(("", &Value::Null));
    let keys = schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let properties = keys.filter_map(|key| {
        let parameter = ParameterType::of_parameter(schema, key);
        (!parameter.types().is_empty()).then(|| (key.clone(), json!({"type": parameter.types()})))
    });
    let properties: Map<_, _> = properties.collect();
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let required: Vec<_> = required.filter(|key| properties.contains_key(*key)).collect();
    let is_open = properties.is_empty();
    let parameters =
        json!({"properties": properties, "required": required, "additionalProperties": is_open});
    json!({"name": name, "parameters": parameters})
}
