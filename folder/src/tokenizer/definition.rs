//! A tokenizer's steps and vocabulary, from `tokenizer.json` or from `vocab.json` and `merges.txt`.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
};

use crate::error::{Error, Result};
use crate::files;

pub(super) const FILE: &str = "tokenizer.json";

/// The parts stay apart until the tokenizer's class has had its say, since added tokens cannot be
/// taken out of a finished tokenizer.
#[derive(Deserialize)]
pub(super) struct Definition {
    #[serde(default)]
    pub added_tokens: Vec<Value>,
    #[serde(default)]
    pub truncation: Value,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub model: ModelWrapper,
    pub post_processor: Option<PostProcessorWrapper>,
    pub decoder: Option<DecoderWrapper>,
}

impl Definition {
    /// `text` is that of the folder's `tokenizer.json`.
    pub fn parse(folder: &Path, text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|error| Error::invalid(&folder.join(FILE), error))
    }

    /// The two files hold a model, and nothing of the steps round it.
    pub fn from_merges(folder: &Path) -> Result<Self> {
        let path = folder.join("vocab.json");
        let vocabulary: Vocab = serde_json::from_value(files::object(&path)?.into())
            .map_err(|error| Error::invalid(&path, error))?;
        let path = folder.join("merges.txt");
        let merge = |line: &str| {
            line.split_once(' ')
                .filter(|(left, right)| vocabulary.contains_key(&format!("{left}{right}")))
                .map(|(left, right)| (left.to_owned(), right.to_owned()))
                .ok_or_else(|| {
                    Error::invalid(&path, format!("{line:?} makes no token of vocab.json"))
                })
        };
        let text = files::text(&path)?;
        let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        let merges = lines.map(merge).collect::<Result<_>>()?;
        let model = BPE::builder().vocab_and_merges(vocabulary, merges).build();
        Ok(Self::of_model(model.map_err(|error| Error::invalid(&path, error))?.into()))
    }

    pub fn of_model(model: ModelWrapper) -> Self {
        Self {
            added_tokens: Vec::new(),
            truncation: Value::Null,
            normalizer: None,
            pre_tokenizer: None,
            model,
            post_processor: None,
            decoder: None,
        }
    }
}

pub(super) fn has_merges(folder: &Path) -> bool {
    ["vocab.json", "merges.txt"].iter().all(|name| folder.join(name).symlink_metadata().is_ok())
}
