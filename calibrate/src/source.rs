//! One source of text, as a job or a flag names it.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use ortq_data::{Dataset, Origin, Selector};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::data_error::DataError;

/// Where text comes from, how its rows are read, and how much of the mix it gets.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Source {
    /// The files or the data set to read.
    pub origin: Origin,
    /// Its share of the samples, relative to the other sources' weights.
    pub weight: f64,
    /// The column that holds the text, in place of the one that the settings name or imply.
    pub column: Option<String>,
    /// Text with `{column}` where a row's cell goes, in place of `column`.
    pub template: Option<String>,
}

/// A source written with keys.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    /// A file, a folder, a glob or `builtin`.
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    /// The id of a data set on the Hugging Face Hub, in place of `path`.
    #[serde(skip_serializing_if = "Option::is_none")]
    dataset: Option<String>,
    /// The data set's config, where it has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    config: Option<String>,
    /// The data set's split; `train` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    split: Option<String>,
    /// This source's share of the samples, relative to the others'; 1 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<f64>,
    /// The column that holds the text.
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<String>,
    /// Text with `{column}` where a row's cell goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    template: Option<String>,
}

impl Source {
    /// The corpus that is compiled into ortq: prose, code and chats in many languages.
    pub fn builtin() -> Self {
        Origin::Builtin.into()
    }

    /// A file, a folder or a glob, with a weight of 1.
    pub fn path(path: impl Into<PathBuf>) -> Self {
        Origin::Path(path.into()).into()
    }

    /// Whether this is the built-in corpus, which needs no files.
    pub fn is_builtin(&self) -> bool {
        self.origin == Origin::Builtin
    }

    /// Every file that would be read, in order.
    pub fn files(&self) -> Result<Vec<PathBuf>, DataError> {
        Ok(self.origin.files()?)
    }

    /// Its own way to read rows, or else `shared`.
    pub(crate) fn selector<'a>(&'a self, shared: Selector<'a>) -> Selector<'a> {
        Selector::of(&self.column, &self.template).unwrap_or(shared)
    }

    /// For `deserialize_with`: takes one source as a list of one.
    pub(crate) fn one_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Self>, D::Error> {
        input.deserialize_any(Sources)
    }

    fn from_keys(keys: Keys) -> Result<Self, String> {
        let Keys { path, dataset, config, split, weight, column, template } = keys;
        let origin = match (path, dataset) {
            (None, Some(id)) => Origin::Hub(Dataset::new(id, config, split)),
            (Some(path), None) if config.is_none() && split.is_none() => path.parse()?,
            (Some(_), None) => return Err("`config` and `split` go with `dataset`".into()),
            _ => return Err("give either `path` or `dataset`".into()),
        };
        let weight = weight.unwrap_or(1.0);
        if !(weight > 0.0 && weight.is_finite()) {
            return Err("`weight` must be above 0".into());
        }
        Selector::check(&column, &template)
            .map_err(|needed| format!("`template` must be {needed}"))?;
        Ok(Self { origin, weight, column, template })
    }
}

impl From<Origin> for Source {
    fn from(origin: Origin) -> Self {
        Self { origin, weight: 1.0, column: None, template: None }
    }
}

/// `builtin`, `hf:ID[:CONFIG[:SPLIT]]`, or a path.
impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Origin>().map(Self::from)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.origin.fmt(out)
    }
}

impl Serialize for Source {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if *self == self.origin.clone().into() {
            return out.collect_str(self);
        }
        let (column, template) = (self.column.clone(), self.template.clone());
        let keys = Keys { weight: Some(self.weight), column, template, ..Keys::default() };
        match self.origin.clone() {
            Origin::Hub(Dataset { id, config, split, .. }) => {
                Keys { dataset: Some(id), config, split, ..keys }
            }
            _ => Keys { path: Some(self.to_string()), ..keys },
        }
        .serialize(out)
    }
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(One)
    }
}

impl JsonSchema for Source {
    fn schema_name() -> Cow<'static, str> {
        "Source".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let name = "A file, a folder, a glob, `builtin`, or `hf:ID[:CONFIG[:SPLIT]]`.";
        json_schema!({"anyOf": [{"type": "string", "description": name}, Keys::json_schema(generator)]})
    }
}

struct One;

impl<'de> de::Visitor<'de> for One {
    type Value = Source;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a path, `builtin`, or keys such as `path` and `weight`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Source, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, keys: A) -> Result<Source, A::Error> {
        let keys = Keys::deserialize(MapAccessDeserializer::new(keys))?;
        Source::from_keys(keys).map_err(de::Error::custom)
    }
}

struct Sources;

impl<'de> de::Visitor<'de> for Sources {
    type Value = Vec<Source>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a path or `builtin`, or a list of them")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(vec![One.visit_str(text)?])
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }
}
