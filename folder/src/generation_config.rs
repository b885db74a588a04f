//! `generation_config.json`: how a model's publisher would have it decoded.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::files::{self, Object};
use crate::token_ids::TokenIds;

pub(crate) const FILE: &str = "generation_config.json";

/// Keys that change what transformers generates and that ortq does not implement, each with its
/// value that does nothing.
const UNSUPPORTED: [(&str, Option<f64>); 22] = [
    ("typical_p", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("penalty_alpha", Some(0.0)),
    ("num_beam_groups", Some(1.0)),
    ("guidance_scale", Some(1.0)),
    ("min_length", Some(0.0)),
    ("bad_words_ids", None),
    ("force_words_ids", None),
    ("sequence_bias", None),
    ("begin_suppress_tokens", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("exponential_decay_length_penalty", None),
    ("top_h", None),
    ("encoder_repetition_penalty", Some(1.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("dola_layers", None),
    ("constraints", None),
    ("watermarking_config", None),
    ("token_healing", None),
    ("max_time", None),
];
/// Settings of ortq that transformers ignores, so other tools' files may give them another type.
const EXTENSION_KEYS: [&str; 6] =
    ["seed", "stop_tokens", "ignore_eos", "stop_on_loop", "frequency_penalty", "presence_penalty"];

/// A model's `generation_config.json`. A model without one has an empty config.
#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    path: PathBuf,
    /// Null if there is no such file.
    json: Value,
}

impl GenerationConfig {
    /// Reads the file in `folder`, if there is one.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(FILE);
        Ok(Self { json: files::object_or_null(&path)?, path })
    }

    /// The decoding settings, as a type whose fields have transformers' names and defaults of their own.
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        let mut given = self.json.as_object().cloned().unwrap_or_default();
        // `use_cache: false` is left over from training.
        given.remove("use_cache");
        for (key, value) in &mut given {
            normalize_setting(key, value);
        }
        let is_readable = |key: &str, value: &Value| T::deserialize(json!({key: value})).is_ok();
        given.retain(|key, value| {
            !value.is_null() && (!EXTENSION_KEYS.contains(&key.as_str()) || is_readable(key, value))
        });
        serde_path_to_error::deserialize(Value::Object(given))
            .map_err(|error| Error::invalid(&self.path, error))
    }

    /// The file's keys that would change transformers' output and have no effect in ortq.
    pub fn ignored_keys(&self) -> Vec<&'static str> {
        let matters = |(key, neutral): &(&str, Option<f64>)| {
            let value = &self.json[key];
            !value.is_null() && *value != false && (neutral.is_none() || value.as_f64() != *neutral)
        };
        UNSUPPORTED.into_iter().filter(matters).map(|(key, _)| key).collect()
    }

    pub(crate) fn token_ids(&self) -> TokenIds {
        TokenIds::read(&self.json)
    }

    /// The given settings that onnxruntime-genai takes under the same names.
    pub(crate) fn sampling(&self) -> Object {
        let keys = ["do_sample", "temperature", "top_k", "top_p", "repetition_penalty"];
        let given = keys.into_iter().filter(|key| self.json.get(key).is_some());
        let mut given: Object = given.map(|key| (key.to_owned(), self.json[key].clone())).collect();
        given.iter_mut().for_each(|(key, value)| normalize_setting(key, value));
        given
    }
}

/// Rewrites a value that Python's dynamic types allow as the typed value with the same effect.
fn normalize_setting(key: &str, value: &mut Value) {
    match (key, value.as_f64()) {
        ("top_k", None) if value.is_null() => *value = 0.into(),
        ("top_k" | "no_repeat_ngram_size" | "min_new_tokens", Some(..0.0)) => *value = 0.into(),
        ("top_p", Some(1.0..)) => *value = 1.0.into(),
        ("do_sample", Some(number)) => *value = (number != 0.0).into(),
        ("temperature" | "repetition_penalty", _) => {}
        (_, Some(number)) if value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15 => {
            *value = (number as i64).into();
        }
        _ => {
            let items = value.as_array_mut().into_iter().flatten();
            items.for_each(|item| normalize_setting("", item));
        }
    }
}
