//! sentence-transformers' `modules.json`, and the folders of the modules that it lists.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::head::EncoderHead;
use super::read_optional_fields;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::files::{self, CONFIG_FILE};

const FILE: &str = "modules.json";
/// The first that exists is read. All but the first are from version 0.x.
pub(super) const TRANSFORMER_FILES: [&str; 7] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];
pub(super) const MODEL_FILE: &str = "config_sentence_transformers.json";
const IN_A_MODULE: [&str; 3] = [CONFIG_FILE, "model.safetensors", "pytorch_model.bin"];
/// The features that modules after pooling read and write.
const EMBEDDING: &str = "sentence_embedding";
const SCORES: &str = "scores";

/// Each older key with its mode, in the order in which several are joined.
const MODE_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

/// How the tokens' vectors become one for the text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PoolingModule {
    /// sentence-transformers' names, such as `mean`. The results of several are joined in this order.
    pub modes: Vec<String>,
    /// Whether a prompt's tokens count.
    pub include_prompt: bool,
}

impl Default for PoolingModule {
    fn default() -> Self {
        Self { modes: vec!["mean".to_owned()], include_prompt: true }
    }
}

/// A step after pooling. An exporter must build every one.
#[derive(Clone, Debug, PartialEq)]
pub enum SentenceModule {
    /// A linear layer and its activation function.
    Dense(DenseModule),
    /// A layer norm with a gain and a bias.
    LayerNorm(LayerNormModule),
    /// Scales the vector to a length of 1.
    Normalize,
}

/// A linear layer after pooling, whose weights lie in a folder of its own.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DenseModule {
    /// The folder of its config and weights.
    pub folder: PathBuf,
    /// The channels that it reads.
    pub inputs: usize,
    /// The channels that it writes.
    pub outputs: usize,
    /// Whether it adds a bias.
    pub bias: bool,
    /// The name of PyTorch's class, such as `Tanh` or `Identity`.
    pub activation: String,
    /// Whether its input is added to its output, through a second matrix if their sizes differ.
    pub residual: bool,
}

/// A layer norm after pooling, whose weights lie in a directory of its own.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerNormModule {
    /// The directory of its config and weights.
    pub directory: PathBuf,
    /// The channels that it normalizes.
    pub channels: usize,
}

/// What `modules.json` lists after the Transformer.
#[derive(Default)]
pub(super) struct Modules {
    /// Whether the file exists.
    pub is_listed: bool,
    pub pooling: Option<PoolingModule>,
    pub after_pooling: Vec<SentenceModule>,
    /// Whether `after_pooling` ends in the feature `scores`, and not in an embedding.
    pub writes_scores: bool,
    pub logit_score: Option<EncoderHead>,
}

#[derive(Deserialize)]
struct Entry {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// Whether a file, named by its path within the model's folder, is one of sentence-transformers'.
pub(crate) fn is_sentence_file(name: &str) -> bool {
    match name.split_once('/') {
        Some((folder, file)) => is_module_folder(folder) && IN_A_MODULE.contains(&file),
        None => [FILE, MODEL_FILE].contains(&name) || TRANSFORMER_FILES.contains(&name),
    }
}

/// sentence-transformers names them as `1_Pooling`.
fn is_module_folder(name: &str) -> bool {
    name.split_once('_').is_some_and(|(number, class)| {
        number.parse::<u8>().is_ok() && class.starts_with(char::is_uppercase)
    }) && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}

/// The files in the modules' folders, by their paths within `folder`.
pub(crate) fn module_files(folder: &Path) -> Result<Vec<String>> {
    let modules = files::file_names(folder)?.into_iter().filter(|name| is_module_folder(name));
    let names = modules.flat_map(|module| IN_A_MODULE.map(|file| format!("{module}/{file}")));
    Ok(names.filter(|name| folder.join(name).exists()).collect())
}

/// `Tanh`, of `torch.nn.modules.activation.Tanh`.
pub(super) fn strip_module_path(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

impl Modules {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        let Some(text) = files::optional(&path, files::text)? else { return Ok(Self::default()) };
        let entries: Vec<Entry> =
            serde_json::from_str(&text).map_err(|error| Error::invalid(&path, error))?;
        let mut modules = Self { is_listed: true, ..Self::default() };
        for (index, entry) in entries.iter().enumerate() {
            let locate_directory = || match is_module_folder(&entry.path) {
                true => Ok(folder.join(&entry.path)),
                false => {
                    let problem =
                        format!("{:?} is not a folder named as `1_Pooling` is", entry.path);
                    Err(Error::invalid(&path, problem))
                }
            };
            // A class of the same name in another package runs other code.
            let is_builtin = entry.class.starts_with("sentence_transformers.");
            let class = if is_builtin { strip_module_path(&entry.class) } else { "" };
            match (class, modules.pooling.is_some()) {
                ("Transformer", _) if index == 0 && ["", "."].contains(&entry.path.as_str()) => {}
                ("Dropout", _) => {}
                ("LogitScore", false) if index + 1 == entries.len() => {
                    modules.logit_score = Some(read_logit_score(&locate_directory()?)?);
                }
                ("Pooling", false) => modules.pooling = Some(read_pooling(&locate_directory()?)?),
                ("Dense", true) => modules.add_dense(locate_directory()?)?,
                ("LayerNorm", true) if !modules.writes_scores => {
                    modules.after_pooling.push(read_layer_norm(locate_directory()?)?);
                }
                ("Normalize", true) if !modules.writes_scores => {
                    // Versions before 6 save no config, and some no directory.
                    locate_directory().map_or(Ok(()), |directory| check_normalize(&directory))?;
                    modules.after_pooling.push(SentenceModule::Normalize);
                }
                _ => {
                    let problem = format!(
                        "module {index}, {:?} in {:?}, is not supported there; a model may have a \
                         Transformer in its own folder, and then a LogitScore, or a Pooling followed \
                         by Dense, LayerNorm and Normalize modules",
                        entry.class, entry.path
                    );
                    return Err(Error::invalid(&path, problem));
                }
            }
        }
        Ok(modules)
    }

    fn add_dense(&mut self, folder: PathBuf) -> Result<()> {
        let path = folder.join(CONFIG_FILE);
        let config = Fields::new(&path, files::object(&path)?);
        let input = if self.writes_scores { SCORES } else { EMBEDDING };
        if config.require_one_of("module_input_name", &[input])?.unwrap_or(EMBEDDING) != input {
            return Err(config.error("module_input_name", format!("must be {input:?}")));
        }
        let output = config.require_one_of("module_output_name", &[input, SCORES])?;
        self.writes_scores = output.unwrap_or(input) == SCORES;
        let activation = match config.get::<String>("activation_function")? {
            None => "Tanh".to_owned(),
            Some(class) if class.starts_with("torch.") => strip_module_path(&class).to_owned(),
            Some(_) => return Err(config.unsupported("activation_function")),
        };
        self.after_pooling.push(SentenceModule::Dense(DenseModule {
            inputs: require_size(&config, "in_features")?,
            outputs: require_size(&config, "out_features")?,
            bias: config.flag("bias", true)?,
            residual: config.flag("use_residual", false)?,
            activation,
            folder,
        }));
        config.refuse_unread(&[])
    }
}

fn require_size(config: &Fields, key: &str) -> Result<usize> {
    config.optional_size(key)?.ok_or_else(|| config.error(key, "is missing"))
}

fn read_pooling(directory: &Path) -> Result<PoolingModule> {
    let path = directory.join(CONFIG_FILE);
    let config = Fields::new(&path, files::object(&path)?);
    let mut modes = match config.get::<String>("pooling_mode") {
        Ok(mode) => Vec::from_iter(mode),
        Err(_) => config.require("pooling_mode")?,
    };
    let uses_flags = modes.is_empty();
    for (flag, mode) in MODE_FLAGS {
        modes.extend((config.flag(flag, false)? && uses_flags).then(|| mode.to_owned()));
    }
    if modes.iter().any(|mode| MODE_FLAGS.iter().all(|(_, known)| known != mode)) {
        return Err(config.unsupported("pooling_mode"));
    }
    let modes = if modes.is_empty() { PoolingModule::default().modes } else { modes };
    let include_prompt = config.flag("include_prompt", true)?;
    config.refuse_unread(&["embedding_dimension", "word_embedding_dimension"])?;
    Ok(PoolingModule { modes, include_prompt })
}

fn read_layer_norm(directory: PathBuf) -> Result<SentenceModule> {
    let path = directory.join(CONFIG_FILE);
    let config = Fields::new(&path, files::object(&path)?);
    let channels = require_size(&config, "dimension")?;
    config.refuse_unread(&[])?;
    Ok(SentenceModule::LayerNorm(LayerNormModule { directory, channels }))
}

fn check_normalize(directory: &Path) -> Result<()> {
    let path = directory.join(CONFIG_FILE);
    let config = read_optional_fields(&path)?;
    config.require_one_of("module_input_name", &[EMBEDDING])?;
    config.require_one_of("module_output_name", &[EMBEDDING])?;
    config.refuse_unread(&[])
}

fn read_logit_score(directory: &Path) -> Result<EncoderHead> {
    let path = directory.join(CONFIG_FILE);
    let config = Fields::new(&path, files::object(&path)?);
    config.require_one_of("module_input_name", &["causal_logits"])?;
    let (true_token, false_token) =
        (config.require("true_token_id")?, config.get("false_token_id")?);
    config.refuse_unread(&[])?;
    Ok(EncoderHead::LogitScore { true_token, false_token })
}
