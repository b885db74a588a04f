//! What a folder says of an embedder, a reranker, a classifier or a question-answering model, as
//! transformers and sentence-transformers read it.
//!
//! Every key of sentence-transformers' files is honoured, listed as inert, or refused by name.

mod head;
mod modules;
mod token_types;
mod transformer;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

pub use self::head::EncoderHead;
use self::modules::Modules;
pub use self::modules::{DenseModule, LayerNormModule, PoolingModule, SentenceModule};
pub(crate) use self::modules::{is_sentence_file, module_files};
pub use self::transformer::InputRole;
pub(crate) use self::transformer::{MessageSettings, TransformerModule};
use crate::config::Config;
use crate::error::Result;
use crate::fields::Fields;
use crate::files::{self, known_size};

/// The types whose first token has the position after the padding token's id.
const COUNT_FROM_PADDING: [&str; 4] = ["camembert", "mpnet", "roberta", "xlm-roberta"];
/// BERT's limit, for a folder that gives none.
const DEFAULT_MAX_TOKENS: usize = 512;
/// Keys of `config_sentence_transformers.json` that do not change a float32 result.
const INERT_MODEL_KEYS: [&str; 3] = ["__version__", "requirements", "keep_in_fp32_modules"];

/// The function by which a model's embeddings are compared: `similarity_fn_name`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Similarity {
    /// The cosine of the angle.
    #[default]
    Cosine,
    /// The dot product.
    #[serde(alias = "dot_product")]
    Dot,
    /// The negative L2 distance.
    Euclidean,
    /// The negative L1 distance.
    Manhattan,
}

/// An encoder's head, labels, pooling, prompts and length limit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EncoderConfig {
    /// What the model gives.
    pub head: EncoderHead,
    /// A classifier's labels, in the order of its logits.
    pub labels: Vec<String>,
    /// Whether several labels can hold at once, so that each has a sigmoid of its own.
    pub multi_label: bool,
    /// Whether a classification head predicts values, to which no activation function applies.
    pub regression: bool,
    /// Whether a reranker's score is the sigmoid of its logit, and not the logit itself.
    pub sigmoid_scores: bool,
    /// `None` if the folder has no sentence-transformers modules. The tokens' mean is then usual.
    pub pooling: Option<PoolingModule>,
    /// What the pooled vector then passes through, in order.
    pub after_pooling: Vec<SentenceModule>,
    /// How many leading channels of an embedding are returned by default, if not all.
    pub truncate_dim: Option<usize>,
    /// How embeddings are compared.
    pub similarity: Similarity,
    /// The most tokens in a text or pair, the special ones included.
    pub max_tokens: usize,
    /// Whether the tokenizer passes `token_type_ids` to the model. Otherwise all types are 0.
    pub token_types: bool,
    /// The config's `pad_token_id`.
    pub padding_token: Option<u32>,
    /// Texts to put before an input, by name, such as `query`.
    pub prompts: BTreeMap<String, String>,
    /// The name of the prompt that is used where none is chosen.
    pub default_prompt: Option<String>,
    /// How many positions the model has, if its config says.
    max_positions: Option<usize>,
    pub(crate) transformer: TransformerModule,
    /// Whether there is a `modules.json`.
    pub(crate) has_modules: bool,
}

impl EncoderConfig {
    /// Reads the folder of a checkpoint or of an ONNX model. Any of its files may be missing.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let config = Config::read(folder)?;
        let fields = config.fields();
        let modules = Modules::read(folder)?;
        let transformer = TransformerModule::read(folder, &modules)?;
        let model_path = folder.join(modules::MODEL_FILE);
        let model = read_optional_fields(&model_path)?;
        model.require_one_of("model_type", &["SentenceTransformer", "CrossEncoder"])?;
        let mut tokenizer = files::object_or_null(&folder.join("tokenizer_config.json"))?;
        transformer.override_tokenizer_config(&mut tokenizer);

        let padding_token = fields.get("pad_token_id").ok().flatten();
        let max_positions = config.context_length().map(|rows| match config.model_type() {
            Ok(name) if COUNT_FROM_PADDING.contains(&name.as_str()) => {
                rows.saturating_sub(padding_token.unwrap_or(1) as usize + 1)
            }
            _ => rows,
        });
        let tokenizer_limit = tokenizer.get("model_max_length").unwrap_or(&tokenizer["max_len"]);
        let declared = transformer.max_length.or(known_size(tokenizer_limit));

        let mut prompts: BTreeMap<String, Option<String>> =
            model.get("prompts")?.unwrap_or_default();
        for role in [InputRole::Query, InputRole::Document] {
            if transformer.role_length(role).is_some() {
                prompts.entry(role.name().to_owned()).or_default();
            }
        }
        let default_prompt = model.get::<String>("default_prompt_name")?;
        if default_prompt.as_ref().is_some_and(|name| !prompts.contains_key(name)) {
            return Err(model.error("default_prompt_name", "names none of the `prompts`"));
        }
        let problem_types =
            ["single_label_classification", "multi_label_classification", "regression"];
        let problem_type = fields.require_one_of("problem_type", &problem_types)?;
        let encoder_config = Self {
            head: EncoderHead::detect(&config, &modules, &transformer),
            labels: read_labels(&fields)?,
            multi_label: problem_type == Some("multi_label_classification"),
            regression: problem_type == Some("regression"),
            sigmoid_scores: has_sigmoid_scores(&fields, &model)?,
            truncate_dim: model.optional_size("truncate_dim")?,
            similarity: model.get("similarity_fn_name")?.unwrap_or_default(),
            max_tokens: declared
                .into_iter()
                .chain(max_positions)
                .min()
                .unwrap_or(DEFAULT_MAX_TOKENS),
            token_types: token_types::are_model_inputs(&tokenizer, &config),
            padding_token,
            prompts: prompts
                .into_iter()
                .map(|(name, text)| (name, text.unwrap_or_default()))
                .collect(),
            default_prompt,
            max_positions,
            transformer,
            has_modules: modules.is_listed,
            pooling: modules.pooling,
            after_pooling: modules.after_pooling,
        };
        model.refuse_unread(&INERT_MODEL_KEYS)?;
        Ok(encoder_config)
    }

    /// Whether the folder lists sentence-transformers modules that pool, which makes an embedder of
    /// any architecture, a decoder's too.
    pub fn is_pooled(folder: &Path) -> Result<bool> {
        Ok(Modules::read(folder)?.pooling.is_some())
    }

    /// Whether modules or the model's class give the checkpoint an [`EncoderHead`]. A decoder
    /// without one generates text.
    pub fn declares_head(folder: &Path) -> Result<bool> {
        let modules = Modules::read(folder)?;
        let has_class_head = EncoderHead::of_class(&Config::read(folder)?).is_some();
        Ok(modules.pooling.is_some() || modules.logit_score.is_some() || has_class_head)
    }

    /// [`Self::max_tokens`], or the saved `query_length` or `document_length` for that `role`.
    pub fn max_tokens_for(&self, role: Option<InputRole>) -> usize {
        let saved_length = role.and_then(|role| self.transformer.role_length(role));
        match saved_length.filter(|_| self.transformer.max_length.is_none()) {
            Some(length) => length.min(self.max_positions.unwrap_or(length)),
            None => self.max_tokens,
        }
    }
}

fn read_optional_fields(path: &Path) -> Result<Fields<'_>> {
    Ok(Fields::new(path, files::optional(path, files::object)?.unwrap_or_default()))
}

fn read_labels(config: &Fields) -> Result<Vec<String>> {
    const MAX_LABELS: usize = 1 << 20;
    let Some(named) = config.get::<BTreeMap<String, Value>>("id2label")? else {
        let count = config.size("num_labels", 2)?.min(MAX_LABELS);
        return Ok((0..count).map(|id| format!("LABEL_{id}")).collect());
    };
    let label = |id: usize| match named.get(&id.to_string()) {
        Some(name) => Ok(name.as_str().map_or_else(|| name.to_string(), str::to_owned)),
        None => Err(config.error("id2label", format!("has no label for {id}"))),
    };
    (0..named.len().max(1)).map(label).collect()
}

/// As sentence-transformers' `CrossEncoder`, each version of which has stored it under another key.
fn has_sigmoid_scores(config: &Fields, model: &Fields) -> Result<bool> {
    let section =
        config.section("sentence_transformers")?.unwrap_or_else(|| config.empty_section());
    let locations = [
        (model, "activation_fn"),
        (&section, "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ];
    for (fields, key) in locations {
        match fields.get::<String>(key)?.as_deref().map(modules::strip_module_path) {
            None => {}
            Some("Sigmoid") => return Ok(true),
            Some("Identity") => return Ok(false),
            Some(_) => return Err(fields.unsupported(key)),
        }
    }
    Ok(true)
}
