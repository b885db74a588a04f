//! Checked access to a config's keys, which remembers what was read so that nothing is ignored by accident.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, FileProblem, Result};
use crate::files::Object;
use crate::python_json::not_finite;

/// Far above any real model, and low enough that a product of two sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 26;

/// A size that most architectures have, under one of a few names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// How many tokens the model knows.
    Vocabulary,
    /// The width of the residual stream.
    Hidden,
    /// How many layers there are.
    Layers,
    /// How many query heads attention has.
    Heads,
    /// How many heads the keys and values have; fewer than the queries' in grouped-query attention.
    KeyValueHeads,
    /// The channels of one attention head.
    HeadSize,
    /// The most tokens that the model can read.
    Context,
}

impl Dimension {
    /// The usual key, then other architectures' names for it. transformers lets the usual one win.
    pub(crate) fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Vocabulary => &["vocab_size"],
            Self::Hidden => &["hidden_size", "n_embd", "dim"],
            Self::Layers => &["num_hidden_layers", "n_layer", "n_layers"],
            Self::Heads => &["num_attention_heads", "n_head", "n_heads"],
            Self::KeyValueHeads => &["num_key_value_heads"],
            Self::HeadSize => &["head_dim"],
            Self::Context => &["max_position_embeddings", "n_positions", "max_seq_len"],
        }
    }
}

/// The keys of a config, or of one section of it. A value of the wrong kind is an error that names its key.
#[derive(Debug)]
pub struct Fields<'a> {
    file: &'a Path,
    /// Where these fields lie in the file: empty, or a path such as `rope_scaling.`.
    prefix: String,
    values: Object,
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Fields<'a> {
    pub(crate) fn new(file: &'a Path, values: Object) -> Self {
        Self { file, prefix: String::new(), values, read: RefCell::default() }
    }

    /// An error that blames `field`. `problem` continues the sentence: "is missing".
    pub fn error(&self, field: &str, problem: impl Into<String>) -> Error {
        let field = format!("{}{}", self.prefix, field.escape_debug());
        Error::file(self.file, FileProblem::Field { field, problem: problem.into() })
    }

    /// An error that shows the field's value and says that it is not supported.
    pub fn unsupported(&self, field: &str) -> Error {
        let value = self.values.get(field).unwrap_or(&Value::Null).to_string();
        let shown: String = value.chars().take(60).collect();
        self.error(field, format!("is {shown}, which changes the maths and is not supported"))
    }

    /// Whether the key is there, even as null. This does not count as reading it.
    pub fn has(&self, field: &str) -> bool {
        self.values.contains_key(field)
    }

    /// The field's value, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>> {
        self.skip(field);
        let Some(value) = self.values.get(field) else { return Ok(None) };
        if let Some(name) = not_finite(value) {
            return Err(self.error(field, format!("is {name}, but must be finite")));
        }
        serde::Deserialize::deserialize(value)
            .map_err(|error| self.error(field, format!("is wrong: {error}")))
    }

    /// The value of a field that has no default.
    pub fn require<T: DeserializeOwned>(&self, field: &str) -> Result<T> {
        self.get(field)?.ok_or_else(|| self.error(field, "is missing"))
    }

    /// A boolean, or `default`.
    pub fn flag(&self, field: &str, default: bool) -> Result<bool> {
        Ok(self.get(field)?.unwrap_or(default))
    }

    /// A count of at least 1, small enough that two of them can be multiplied.
    pub fn optional_size(&self, field: &str) -> Result<Option<usize>> {
        match self.get(field)? {
            Some(size) if !(1..=LARGEST_SIZE).contains(&size) => {
                Err(self.error(field, format!("is {size}, but must be from 1 to {LARGEST_SIZE}")))
            }
            size => Ok(size),
        }
    }

    /// As [`Fields::size`], for a part of the model that 0 switches off.
    pub fn size_or_zero(&self, field: &str, default: usize) -> Result<usize> {
        if self.get(field)? == Some(0usize) { Ok(0) } else { self.size(field, default) }
    }

    /// The keys, in the file's order. This does not count as reading them.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// As [`Fields::optional_size`], or `default`.
    pub fn size(&self, field: &str, default: usize) -> Result<usize> {
        Ok(self.optional_size(field)?.unwrap_or(default))
    }

    /// The key under which this config gives `dimension`, or the usual one if it is silent.
    pub fn key(&self, dimension: Dimension) -> &'static str {
        let keys = dimension.keys();
        let is_given = |key: &&&str| self.values.get(**key).is_some_and(|value| !value.is_null());
        keys.iter().find(is_given).unwrap_or(&keys[0])
    }

    /// The size of `dimension` under any of its names, or `default`.
    pub fn dimension(&self, dimension: Dimension, default: usize) -> Result<usize> {
        self.size(self.key(dimension), default)
    }

    /// A number above zero that float32 can hold.
    pub fn optional_positive(&self, field: &str) -> Result<Option<f64>> {
        match self.get::<f64>(field)? {
            Some(number) if number <= 0.0 || !(number as f32).is_finite() => {
                Err(self.error(field, format!("is {number:e}, but must be a positive float32")))
            }
            number => Ok(number),
        }
    }

    /// As [`Fields::optional_positive`], or `default`.
    pub fn positive(&self, field: &str, default: f64) -> Result<f64> {
        Ok(self.optional_positive(field)?.unwrap_or(default))
    }

    /// For a feature that null switches off, but that is on when the field is absent.
    pub fn nullable<T>(
        &self,
        field: &str,
        default: T,
        read: fn(&Self, &str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.has(field) { read(self, field) } else { Ok(Some(default)) }
    }

    /// The keys of the object under `field`, unless it is absent or null.
    pub fn section(&self, field: &str) -> Result<Option<Self>> {
        let prefix = format!("{}{field}.", self.prefix);
        Ok(self.get(field)?.map(|values| Self { prefix, ..Self::new(self.file, values) }))
    }

    /// Counts the field as read, whatever it holds: another key has switched it off.
    pub fn skip(&self, field: &str) {
        self.read.borrow_mut().insert(field.to_owned());
    }

    /// The fields that were never read, are switched on, and of which `matters` holds. That is
    /// given the field's name, and its value if it is a number.
    pub fn unread(&self, matters: impl Fn(&str, Option<f64>) -> bool) -> Vec<&str> {
        let read = self.read.borrow();
        let ignored = |(field, value): &(&String, &Value)| {
            !read.contains(*field) && is_on(value) && matters(field, value.as_f64())
        };
        self.values.iter().filter(ignored).map(|(field, _)| field.as_str()).collect()
    }

    /// Fails on the first of `fields` that is switched on.
    pub fn refuse(&self, fields: &[&str]) -> Result<()> {
        let on = fields.iter().find(|field| self.values.get(**field).is_some_and(is_on));
        on.map_or(Ok(()), |field| Err(self.unsupported(field)))
    }

    /// Fails on the first field that has a value, was never read and is not among `inert`.
    pub fn refuse_unread(&self, inert: &[&str]) -> Result<()> {
        let read = self.read.borrow();
        let is_unknown = |(field, value): &(&String, &Value)| {
            !value.is_null() && !read.contains(*field) && !inert.contains(&field.as_str())
        };
        self.values
            .iter()
            .find(is_unknown)
            .map_or(Ok(()), |(field, _)| Err(self.unsupported(field)))
    }

    /// The entry of `supported` that the field holds, unless it is absent or null. Fails on any
    /// other value.
    pub fn require_one_of<'v>(
        &self,
        field: &str,
        supported: &[&'v str],
    ) -> Result<Option<&'v str>> {
        let Some(value) = self.get::<Value>(field)? else { return Ok(None) };
        let entry = supported.iter().find(|entry| value == **entry);
        entry.map(|entry| Some(*entry)).ok_or_else(|| self.unsupported(field))
    }

    /// These fields, and those of `below` that they lack.
    pub(crate) fn over(mut self, below: Self) -> Self {
        for (field, value) in below.values {
            self.values.entry(field).or_insert(value);
        }
        self
    }

    pub(crate) fn edited(mut self, edit: impl FnOnce(&mut Object)) -> Self {
        edit(&mut self.values);
        self
    }

    pub(crate) fn empty_section(&self) -> Self {
        Self::new(self.file, Object::new())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Object(fields) => !fields.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Number(number) => number.as_f64() != Some(0.0),
        _ => true,
    }
}
