//! `config.json`: what a model is.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::class_defaults;
use crate::error::Result;
use crate::fields::{Dimension, Fields};
pub use crate::files::CONFIG_FILE;
use crate::files::{self, known_size};
use crate::genai_config::GenaiConfig;
use crate::generation_config::GenerationConfig;
use crate::multimodal::{Multimodal, TEXT_SECTION};
use crate::quantization::{self, Quantization};
use crate::token_ids::{TokenIds, distinct};
use crate::{rope, weights};

/// A model's `config.json`, completed by onnxruntime-genai's `genai_config.json`.
///
/// The sizes are the language model's, also where it is one part of a multimodal model. They are
/// `None` where the files give no usable number, since a graph may run without them. An exporter,
/// which needs each to be right, reads them through [`Config::fields`].
#[derive(Clone, Debug, Default)]
pub struct Config {
    path: PathBuf,
    /// Null if there is no such file.
    json: Value,
    genai: GenaiConfig,
    rotary_switch: Option<usize>,
    yarn_context: Option<usize>,
}

impl Config {
    /// Reads the folder of an ONNX model, in which either file may be missing.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(CONFIG_FILE);
        Ok(Self::new(files::object_or_null(&path)?, path, GenaiConfig::read(folder)?))
    }

    /// Reads the folder of a checkpoint, which `config.json` must describe by itself.
    pub fn of_checkpoint(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(CONFIG_FILE);
        Ok(Self::new(files::object(&path)?.into(), path, GenaiConfig::default()))
    }

    fn new(json: Value, path: PathBuf, genai: GenaiConfig) -> Self {
        let config = Self { path, json, genai, rotary_switch: None, yarn_context: None };
        let text =
            if config.is_nested() { config.nested_text_fields() } else { Ok(config.fields()) };
        let rotary_switch = text.as_ref().ok().and_then(rope::switch);
        let yarn_context = text.ok().as_ref().and_then(rope::compute_yarn_context);
        Self { rotary_switch, yarn_context, ..config }
    }

    /// transformers' name for the architecture, such as `llama`.
    pub fn model_type(&self) -> Result<String> {
        self.fields().require("model_type")
    }

    /// The file's top-level keys, none of them read yet.
    pub fn fields(&self) -> Fields<'_> {
        let fields = Fields::new(&self.path, self.json.as_object().cloned().unwrap_or_default());
        if self.is_nested() { fields } else { self.with_class_defaults(fields) }
    }

    /// Set if the model also reads images or sound, and is of a type whose language model is known.
    pub fn multimodal(&self) -> Option<Multimodal> {
        Multimodal::of(&self.json)
    }

    /// The keys of the language model inside a multimodal one: those under `text_config`.
    pub fn nested_text_fields(&self) -> Result<Fields<'_>> {
        let outer = self.fields();
        let text = outer.section(TEXT_SECTION)?;
        Ok(self.with_class_defaults(text.ok_or_else(|| outer.error(TEXT_SECTION, "is missing"))?))
    }

    fn with_class_defaults<'a>(&self, fields: Fields<'a>) -> Fields<'a> {
        fields.edited(|keys| class_defaults::fill(self.text_model_type(), keys))
    }

    /// The language model's `model_type`, or nothing.
    fn text_model_type(&self) -> &str {
        let own = self.json[TEXT_SECTION]["model_type"].as_str();
        let implied = self.multimodal().map(|outer| outer.text_type);
        own.or(implied).or(self.json["model_type"].as_str()).unwrap_or_default()
    }

    fn is_nested(&self) -> bool {
        self.json[TEXT_SECTION].as_object().is_some_and(|text| !text.is_empty())
    }

    /// The most tokens that the model can read.
    pub fn context_length(&self) -> Option<usize> {
        let given = self.size(Dimension::Context).or(self.genai.context_length());
        given.or(class_defaults::context(self.text_model_type())).max(self.yarn_context)
    }

    /// How many heads the KV cache has. genai's file wins, as it describes the graph beside it.
    pub fn key_value_heads(&self) -> Option<usize> {
        let own = || self.size(Dimension::KeyValueHeads).or(self.size(Dimension::Heads));
        self.genai.key_value_heads().or_else(own)
    }

    /// The channels of one attention head. genai's file wins here too.
    pub fn head_size(&self) -> Option<usize> {
        let even_share = || Some(self.size(Dimension::Hidden)? / self.size(Dimension::Heads)?);
        self.genai.head_size().or(self.size(Dimension::HeadSize)).or_else(even_share)
    }

    /// The length past which LongRoPE turns every position, the earlier ones too, at other frequencies.
    pub fn rotary_switch(&self) -> Option<usize> {
        self.rotary_switch
    }

    /// The model's class, if it is one whose graph can look like a decoder's without being one.
    pub fn other_task(&self) -> Option<&str> {
        let class = self.json["architectures"][0].as_str()?;
        let tasks = ["ForMaskedLM", "Classification", "ForQuestionAnswering"];
        tasks.iter().any(|task| class.ends_with(task)).then_some(class)
    }

    /// How the checkpoint's weights are packed, or `None` if they are float. Fails on a format
    /// other than AWQ's and GPTQ's.
    pub fn quantization(&self) -> Result<Option<Quantization>> {
        Quantization::read(&self.fields(), self.path.parent().unwrap_or(&self.path))
    }

    /// Every token that any of the configs ends a reply with, each once.
    pub fn stop_tokens(&self, generation: &GenerationConfig) -> Vec<u32> {
        distinct(self.token_ids(generation).iter().map(|ids| ids.eos.as_slice()))
    }

    /// The tokens at which a client stops that obeys one config only: those of the first that names any.
    pub fn declared_stop_tokens(&self, generation: &GenerationConfig) -> Vec<u32> {
        let mut lists = self.token_ids(generation).into_iter().map(|ids| ids.eos);
        lists.find(|list| !list.is_empty()).unwrap_or_default()
    }

    /// What each place that names special tokens says, in transformers' order, and then genai's file.
    pub(crate) fn token_ids(&self, generation: &GenerationConfig) -> [TokenIds; 4] {
        let [outer, text] = [&self.json, &self.json[TEXT_SECTION]].map(TokenIds::read);
        [generation.token_ids(), outer, text, self.genai.token_ids()]
    }

    pub(crate) fn size(&self, dimension: Dimension) -> Option<usize> {
        let text = if self.is_nested() { &self.json[TEXT_SECTION] } else { &self.json };
        dimension.keys().iter().find_map(|key| known_size(&text[key]))
    }

    pub(crate) fn tokenizer_class(&self) -> Option<&str> {
        self.json["tokenizer_class"].as_str()
    }

    /// The config of a float32 ONNX graph made from this model, or `None` if the model has no config.
    pub(crate) fn exported(&self) -> Option<Self> {
        let outer = self.json.as_object()?;
        let text = self.multimodal().and_then(|multimodal| multimodal.text_config(outer));
        let mut config = text.unwrap_or_else(|| outer.clone());
        config.shift_remove(quantization::SECTION);
        config.shift_remove(weights::NAMED_IN_CONFIG);
        for field in ["dtype", "torch_dtype"] {
            config.entry(field).and_modify(|dtype| *dtype = json!("float32"));
        }
        config.insert(
            "transformers.js_config".into(),
            json!({"dtype": "fp32", "use_external_data_format": true}),
        );
        Some(Self::new(config.into(), self.path.clone(), GenaiConfig::default()))
    }

    /// Rewrites the config in `folder` to say that the head is not tied to the token table.
    pub fn untie(folder: &Path) -> Result<()> {
        let path = folder.join(CONFIG_FILE);
        let mut config = files::object(&path)?;
        config.insert("tie_word_embeddings".into(), false.into());
        files::write_json(&path, &config.into())
    }

    pub(crate) fn genai(&self) -> &GenaiConfig {
        &self.genai
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(CONFIG_FILE), &self.json)
    }
}

/// Copies the config of `source`, for a model with another vocabulary or an untied head.
pub(crate) fn write_resized(
    source: &Path,
    vocabulary: usize,
    tied: bool,
    destination: &Path,
) -> Result<()> {
    let mut config = Config::of_checkpoint(source)?;
    let is_nested = config.is_nested();
    let text = if is_nested { &mut config.json[TEXT_SECTION] } else { &mut config.json };
    text["vocab_size"] = vocabulary.into();
    if !tied {
        text["tie_word_embeddings"] = false.into();
        config.json["tie_word_embeddings"] = false.into();
    }
    // An adapter's base has float weights, so this section is stale.
    if let Some(keys) = config.json.as_object_mut() {
        keys.shift_remove(quantization::SECTION);
    }
    config.write(destination)
}
