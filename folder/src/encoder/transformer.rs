//! `sentence_bert_config.json`: how sentence-transformers tokenizes a text, and which of the model's
//! outputs it reads.

use std::path::Path;

use serde_json::Value;

use super::modules::{Modules, TRANSFORMER_FILES};
use super::read_optional_fields;
use crate::error::Result;
use crate::fields::Fields;
use crate::files::Object;

/// Arguments of `from_pretrained` that change no float32 result.
const INERT_LOADING_KEYS: [&str; 17] = [
    "add_pooling_layer",
    "allow_all_kernels",
    "attn_implementation",
    "cache_dir",
    "clean_up_tokenization_spaces",
    "device_map",
    "dtype",
    "local_files_only",
    "reference_compile",
    "revision",
    "token",
    "torch_dtype",
    "trust_remote_code",
    "use_cache",
    "use_fast",
    "use_safetensors",
    "weights_only",
];
/// Tokenizer arguments that act as the key of the same name in `tokenizer_config.json` does.
const TOKENIZER_KEYS: [&str; 10] = [
    "add_prefix_space",
    "do_lower_case",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "split_special_tokens",
    "strip_accents",
    "tokenize_chinese_chars",
    "trim_offsets",
    "truncation_side",
];
/// Arguments of a tokenizer call that only add masked padding or choose the container.
const INERT_CALL_KEYS: [&str; 5] =
    ["logits_to_keep", "pad_to_multiple_of", "padding", "padding_side", "return_tensors"];
/// Arguments of `apply_chat_template` that are not template variables.
const UNSUPPORTED_TEMPLATE_KEYS: [&str; 5] = [
    "chat_template",
    "continue_final_message",
    "sanitize_control_tokens",
    "tokenizer_kwargs",
    "tools",
];

/// sentence-transformers' `task`: what `encode_query` and `encode_document` declare a text to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputRole {
    /// A search query.
    Query,
    /// A text that is searched.
    Document,
}

impl InputRole {
    /// The role of the texts that get the prompt of this name.
    pub fn of_prompt(prompt_name: &str) -> Option<Self> {
        match prompt_name {
            "query" => Some(Self::Query),
            "document" | "passage" | "corpus" => Some(Self::Document),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Query => "query",
            Self::Document => "document",
        }
    }
}

/// How texts are rendered by the chat template: `modality_config.message`.
#[derive(Clone, Debug)]
pub(crate) struct MessageSettings {
    /// Whether content is a list of parts. `None` infers that from the template.
    pub is_structured: Option<bool>,
    pub add_generation_prompt: bool,
    /// Whether a truncated text still ends with the template's closing tokens.
    pub restore_suffix: bool,
    pub variables: Object,
}

impl Default for MessageSettings {
    fn default() -> Self {
        Self {
            is_structured: None,
            add_generation_prompt: false,
            restore_suffix: true,
            variables: Object::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TransformerModule {
    /// Whether `transformer_task` is `sequence-classification`.
    pub classifies: bool,
    pub lower_case: bool,
    pub messages: Option<MessageSettings>,
    /// That of `processing_kwargs`, which overrides every other length.
    pub max_length: Option<usize>,
    query_length: Option<usize>,
    document_length: Option<usize>,
    tokenizer_overrides: Object,
}

impl TransformerModule {
    pub(super) fn read(folder: &Path, modules: &Modules) -> Result<Self> {
        let paths = TRANSFORMER_FILES.map(|name| folder.join(name));
        let config =
            read_optional_fields(paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]))?;
        // Each task with the model's output and the name under which the next module reads it.
        let (task, output, feature) = match (&modules.pooling, modules.logit_score) {
            (_, Some(_)) => ("text-generation", "logits", "causal_logits"),
            (None, _)
                if config.get("transformer_task")? != Some("feature-extraction".to_owned()) =>
            {
                ("sequence-classification", "logits", "scores")
            }
            _ => ("feature-extraction", "last_hidden_state", "token_embeddings"),
        };
        let declared_task = config.require_one_of("transformer_task", &[task])?;
        config.require_one_of("module_output_name", &[feature])?;
        let mut messages = read_modalities(&config, output)?;
        for key in ["model_args", "model_kwargs", "config_args", "config_kwargs"] {
            config.section(key)?.map(|args| args.refuse_unread(&INERT_LOADING_KEYS)).transpose()?;
        }
        let module = Self {
            classifies: declared_task == Some("sequence-classification"),
            lower_case: config.flag("do_lower_case", false)?,
            max_length: read_processing_kwargs(&config, messages.as_mut())?,
            messages,
            query_length: config.optional_size("query_length")?,
            document_length: config.optional_size("document_length")?,
            tokenizer_overrides: read_tokenizer_overrides(&config)?,
        };
        config.refuse_unread(&["backend", "trust_remote_code", "unpad_inputs"])?;
        Ok(module)
    }

    pub fn role_length(&self, role: InputRole) -> Option<usize> {
        match role {
            InputRole::Query => self.query_length,
            InputRole::Document => self.document_length,
        }
    }

    /// `tokenizer_config` is the object of `tokenizer_config.json`, or null.
    pub fn override_tokenizer_config(&self, tokenizer_config: &mut Value) {
        for (key, value) in &self.tokenizer_overrides {
            tokenizer_config[key] = value.clone();
        }
    }
}

/// Checks that texts go through `forward` and give `output`. Other modalities never apply to text.
fn read_modalities(config: &Fields, output: &str) -> Result<Option<MessageSettings>> {
    let Some(modalities) = config.section("modality_config")? else { return Ok(None) };
    let message = modalities.section("message")?;
    let text = modalities.section("text")?;
    let Some(modality) = message.as_ref().or(text.as_ref()) else {
        return Err(config.error("modality_config", "has neither `text` nor `message`"));
    };
    modality.require_one_of("method", &["forward"])?;
    modality.require_one_of("method_output_name", &[output])?;
    let format = modality.require_one_of("format", &["auto", "flat", "structured"])?;
    modality.refuse_unread(&[])?;
    let is_structured = format.filter(|name| *name != "auto").map(|name| name == "structured");
    Ok(message.map(|_| MessageSettings { is_structured, ..MessageSettings::default() }))
}

fn read_tokenizer_overrides(config: &Fields) -> Result<Object> {
    let mut overrides = Object::new();
    if let Some(length) = config.optional_size("max_seq_length")? {
        overrides.insert("model_max_length".to_owned(), length.into());
    }
    // The older name replaces the newer one's whole section.
    let (older, newer) = (config.section("tokenizer_args")?, config.section("processor_kwargs")?);
    if let Some(args) = older.or(newer) {
        for key in TOKENIZER_KEYS {
            overrides.extend(args.get(key)?.map(|value| (key.to_owned(), value)));
        }
        args.refuse_unread(&INERT_LOADING_KEYS)?;
    }
    Ok(overrides)
}

/// Returns the effective `max_length`, and stores the chat template's arguments in `messages`.
fn read_processing_kwargs(
    config: &Fields,
    messages: Option<&mut MessageSettings>,
) -> Result<Option<usize>> {
    let Some(kwargs) = config.section("processing_kwargs")? else { return Ok(None) };
    let read_call_arguments = |name| {
        let Some(arguments) = kwargs.section(name)? else { return Ok(None) };
        if !arguments.flag("add_special_tokens", true)? {
            return Err(arguments.unsupported("add_special_tokens"));
        }
        let max_length = read_max_length(&arguments)?;
        arguments.refuse_unread(&INERT_CALL_KEYS).map(|()| max_length)
    };
    let (text_length, common_length) =
        (read_call_arguments("text")?, read_call_arguments("common")?);
    let template = kwargs.section("chat_template")?;
    kwargs.refuse_unread(&["audio", "image", "video"])?;
    let Some(messages) = messages else { return Ok(common_length.or(text_length)) };
    let Some(template) = template else { return Ok(text_length.or(common_length)) };

    template.refuse(&UNSUPPORTED_TEMPLATE_KEYS)?;
    messages.add_generation_prompt = template.flag("add_generation_prompt", false)?;
    messages.restore_suffix = template.flag("restore_suffix", true)?;
    let template_length = read_max_length(&template)?;
    for key in template.keys() {
        messages.variables.insert(key.to_owned(), template.get(key)?.unwrap_or_default());
    }
    Ok(template_length.or(text_length).or(common_length))
}

/// Fails unless `truncation` is the default strategy.
fn read_max_length(arguments: &Fields) -> Result<Option<usize>> {
    let truncation = arguments.get::<Value>("truncation")?;
    if truncation.is_some_and(|strategy| strategy != true && strategy != "longest_first") {
        return Err(arguments.unsupported("truncation"));
    }
    arguments.optional_size("max_length")
}
