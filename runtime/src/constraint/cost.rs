//! Estimates the cost of compiling a constraint, before llguidance starts.
//!
//! llguidance's own limits count lexer operations. They miss the superlinear steps below, which
//! cannot be interrupted either. One unit is roughly a byte of memory, or 50 ns.

use std::collections::HashMap;

use ortq_folder::resolve_schema_reference;
use serde_json::Value;

use super::schema::list_subschemas;
use crate::{Error, Result};

const MAX_COST: f64 = 32e6;
/// Nested subschemas and `$ref`s, over which the compiler recurses.
const MAX_DEPTH: usize = 200;
const NODE_COST: f64 = 200.0;
/// A Unicode class is parsed into hundreds of ranges each time it occurs.
const UNICODE_CLASS_COST: f64 = 16_000.0;
/// Case folding visits each code point of a class, and a class may have all of them.
const FOLDED_CLASS_COST: f64 = 120_000.0;
/// For each pair of optional elements in one regex, which the derivative of a sequence expands.
const OPTIONAL_PAIR_COST: f64 = 100.0;
/// For the disjointness check of each pair of `patternProperties`.
const PATTERN_PAIR_COST: f64 = 2_000.0;
/// Keywords that do not take part in an intersection.
const INERT_KEYWORDS: [&str; 9] = [
    "$defs",
    "definitions",
    "$schema",
    "title",
    "description",
    "default",
    "examples",
    "x-guidance",
    "discriminator",
];

/// The cost of all parts of one grammar.
#[derive(Default)]
pub(super) struct CompileBudget {
    total: f64,
}

impl CompileBudget {
    pub fn add_regex(&mut self, pattern: &str) -> Result<()> {
        self.add(estimate_regex(pattern))
    }

    /// `json_bytes` is the length of `schema` as text.
    pub fn add_schema(&mut self, schema: &Value, json_bytes: usize) -> Result<()> {
        // The compiler copies the parsed document several times.
        let document_cost = json_bytes as f64 * 16.0;
        self.add(document_cost)?;
        let objects = list_objects(schema);
        let declares_id = |object: &&Value| object["$id"].is_string() || object["id"].is_string();
        let mut estimator = Estimator {
            root: schema,
            has_nested_id: objects.iter().skip(1).any(declares_id),
            objects,
            pending_reference: SchemaSize {
                cost: document_cost,
                has_wildcard: true,
                is_recursive: true,
                ..SchemaSize::EMPTY
            },
            budget: self,
            references: HashMap::new(),
        };
        estimator.measure(schema, 0).map(drop)
    }

    fn add(&mut self, cost: f64) -> Result<()> {
        self.total += cost;
        if self.total <= MAX_COST {
            return Ok(());
        }
        Err(Error::Constraint(
            "it is too complex to compile; use fewer optional or case-insensitive regex elements, \
             properties, patterns or combined subschemas"
                .to_owned(),
        ))
    }
}

/// Counts syntax without parsing it, so it never undercounts.
fn estimate_regex(pattern: &str) -> f64 {
    let count = |needles: &[&str]| {
        needles.iter().map(|needle| pattern.matches(needle).count()).sum::<usize>() as f64
    };
    let has_flag = |flag: char| {
        let mut groups = pattern.split("(?").skip(1);
        groups.any(|group| {
            group.chars().take_while(|c| c.is_ascii_alphabetic() || *c == '-').any(|c| c == flag)
        })
    };
    let class_count = count(&["[", r"\p", r"\P", r"\D", r"\W", "--", "&&", "~~"]);
    let optional_count = match has_flag('x') {
        // Whitespace and comments may then separate the characters of an operator.
        true => count(&["?", "*", "{", "|"]),
        false => {
            count(&["?", "*", "{0", "{,", "{ ", "(|", ":|", ">|", "||", "|)", "()"])
                - count(&["(?"])
        }
    };
    pattern.len() as f64 * 100.0
        + count(&[r"\p", r"\P", r"\w", r"\W"]) * UNICODE_CLASS_COST
        + optional_count.powi(2) * OPTIONAL_PAIR_COST
        + if has_flag('i') { class_count * FOLDED_CLASS_COST } else { 0.0 }
}

/// Upper bounds for a compiled schema with its `$ref`s expanded.
#[derive(Clone, Copy)]
struct SchemaSize {
    cost: f64,
    /// Alternatives beyond the first, at any depth. Each gets a copy of an intersected schema.
    extra_branches: f64,
    property_count: f64,
    /// Whether part of it applies to every property of an intersected schema.
    has_wildcard: bool,
    is_recursive: bool,
}

impl SchemaSize {
    const EMPTY: Self = Self {
        cost: 0.0,
        extra_branches: 0.0,
        property_count: 0.0,
        has_wildcard: false,
        is_recursive: false,
    };

    fn add(self, other: Self) -> Self {
        Self {
            cost: self.cost + other.cost,
            extra_branches: self.extra_branches + other.extra_branches,
            property_count: self.property_count + other.property_count,
            has_wildcard: self.has_wildcard || other.has_wildcard,
            is_recursive: self.is_recursive || other.is_recursive,
        }
    }

    fn intersect(self, other: Self) -> Self {
        let count_copies = |copied: Self, into: Self| {
            1.0 + into.extra_branches + if copied.has_wildcard { into.property_count } else { 0.0 }
        };
        let (copies, other_copies) = (count_copies(self, other), count_copies(other, self));
        Self {
            cost: match self.is_recursive && other.is_recursive {
                true => f64::INFINITY,
                false => self.cost * copies + other.cost * other_copies,
            },
            extra_branches: (self.extra_branches * copies + other.extra_branches)
                .max(other.extra_branches * other_copies + self.extra_branches),
            property_count: self.property_count * copies + other.property_count * other_copies,
            ..self.add(other)
        }
    }
}

struct Estimator<'a> {
    root: &'a Value,
    budget: &'a mut CompileBudget,
    /// Every object in `root`, itself first.
    objects: Vec<&'a Value>,
    /// A nested `$id` changes what a pointer refers to.
    has_nested_id: bool,
    /// The size of a `$ref` whose target is still being measured.
    pending_reference: SchemaSize,
    /// By pointer. `None` stands for every reference that cannot be resolved here.
    references: HashMap<Option<&'a str>, SchemaSize>,
}

impl<'a> Estimator<'a> {
    /// Adds the cost of compiling `schema` once to the budget.
    fn measure(&mut self, schema: &'a Value, depth: usize) -> Result<SchemaSize> {
        if depth > MAX_DEPTH {
            return Err(Error::Constraint(format!("it nests more than {MAX_DEPTH} subschemas")));
        }
        let Some(keywords) = schema.as_object() else { return Ok(SchemaSize::EMPTY) };
        // Each listed type compiles the other keywords again, which is exponential in the depth.
        let types = schema["type"].as_array().map_or(&[][..], Vec::as_slice);
        if ["object", "array", "string"]
            .iter()
            .any(|name| types.iter().filter(|listed| *listed == name).count() > 1)
        {
            return Err(Error::Constraint("`type` lists a type twice".to_owned()));
        }
        let own_cost = estimate_own_keywords(schema);
        self.budget.add(own_cost)?;
        let mut node_size = SchemaSize { cost: own_cost, ..SchemaSize::EMPTY };
        let (mut operands, mut has_own_keywords) = (Vec::new(), false);
        for (keyword, value) in
            keywords.iter().filter(|(key, _)| !INERT_KEYWORDS.contains(&key.as_str()))
        {
            let children = list_subschemas(keyword, value).into_iter();
            let children = children.map(|child| self.measure(child, depth + 1));
            let children = children.collect::<Result<Vec<_>>>()?;
            let mut sum = children.iter().copied().fold(SchemaSize::EMPTY, SchemaSize::add);
            let item_count = value.as_array().map_or(0, Vec::len) as f64;
            match keyword.as_str() {
                "$ref" => operands.push(self.measure_reference(value, depth)?),
                "allOf" => operands.extend(children),
                "anyOf" | "oneOf" | "enum" | "const" => {
                    if children.is_empty() {
                        (sum.cost, sum.property_count) = measure_constant(value);
                        self.budget.add(sum.cost)?;
                    }
                    sum.extra_branches += (item_count - 1.0).max(0.0);
                    operands.push(sum);
                }
                _ => {
                    match keyword.as_str() {
                        "properties" => sum.property_count += children.len() as f64,
                        "additionalProperties" | "patternProperties" => {
                            sum.has_wildcard |= sum.cost > 0.0
                        }
                        "prefixItems" | "items" | "type" => sum.extra_branches += item_count,
                        _ => {}
                    }
                    (node_size, has_own_keywords) = (node_size.add(sum), true);
                }
            }
        }
        if schema.get("patternProperties").is_some() {
            self.budget.add(
                node_size.cost * schema["properties"].as_object().map_or(0, |map| map.len()) as f64,
            )?;
        }
        let mut operands = has_own_keywords.then_some(node_size).into_iter().chain(operands);
        let first = operands.next().unwrap_or(node_size);
        operands.try_fold(first, |result, operand| {
            let result = result.intersect(operand);
            self.budget.add(result.cost).map(|()| result)
        })
    }

    fn measure_reference(&mut self, reference: &'a Value, depth: usize) -> Result<SchemaSize> {
        let is_plain =
            !self.has_nested_id && reference.as_str().is_some_and(|text| !text.contains('%'));
        let target = resolve_schema_reference(self.root, reference).filter(|_| is_plain);
        let name = target.and(reference.as_str());
        if let Some(size) = self.references.get(&name) {
            return Ok(*size);
        }
        self.references.insert(name, self.pending_reference);
        // An anchor, a URI or an escaped pointer may name any object, so it counts as the largest.
        let mut size = SchemaSize::EMPTY;
        for candidate in target.map_or_else(|| self.objects.clone(), |target| vec![target]) {
            let measured = self.measure(candidate, depth + 1)?;
            size = if measured.cost > size.cost { measured } else { size };
        }
        self.references.insert(name, size);
        Ok(size)
    }
}

fn list_objects(root: &Value) -> Vec<&Value> {
    let (mut objects, mut pending) = (Vec::new(), vec![root]);
    while let Some(value) = pending.pop() {
        pending.extend(value.as_array().into_iter().flatten());
        if let Value::Object(map) = value {
            objects.push(value);
            pending.extend(map.values());
        }
    }
    objects
}

/// The cost of a constant, and the count of its nested values.
fn measure_constant(value: &Value) -> (f64, f64) {
    let add = |(cost, count), (key_length, child)| {
        let (child_cost, child_count) = measure_constant(child);
        (cost + key_length as f64 + child_cost, count + child_count + 1.0)
    };
    match value {
        Value::Array(items) => items.iter().map(|item| (0, item)).fold((NODE_COST, 0.0), add),
        Value::Object(map) => {
            let own_cost = NODE_COST + (map.len() as f64).powi(2);
            map.iter().map(|(key, item)| (key.len(), item)).fold((own_cost, 0.0), add)
        }
        _ => (NODE_COST + value.as_str().map_or(0, str::len) as f64, 0.0),
    }
}

/// The cost of `schema` without its subschemas.
fn estimate_own_keywords(schema: &Value) -> f64 {
    let list_keys =
        |keyword: &str| schema[keyword].as_object().into_iter().flat_map(|map| map.keys());
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let undeclared = required.filter(|name| schema["properties"].get(name).is_none());
    let names: Vec<_> = list_keys("properties").map(String::as_str).chain(undeclared).collect();
    let property_count = names.len() as f64;
    let pattern_count = list_keys("patternProperties").count() as f64;
    let has_count_limit =
        ["minProperties", "maxProperties"].iter().any(|key| schema.get(key).is_some());
    let branch_count = schema["oneOf"].as_array().map_or(0, Vec::len) as f64;
    NODE_COST
        + names.iter().map(|name| NODE_COST + name.len() as f64).sum::<f64>()
        + property_count.powi(2) * if has_count_limit { NODE_COST + property_count } else { 1.0 }
        + branch_count.powi(2)
        + schema["pattern"].as_str().map_or(0.0, |pattern| 2.0 * estimate_regex(pattern))
        + if schema.get("format").is_some() { 20_000.0 } else { 0.0 }
        + list_keys("patternProperties")
            .map(|key| (pattern_count + 2.0) * (PATTERN_PAIR_COST + estimate_regex(key)))
            .sum::<f64>()
}
