//! `adapter_config.json`: a LoRA adapter as PEFT saves it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tokenizers::utils::SysRegex;

use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::weights::{WeightFormat, weights_file};
use crate::{companions, config, files, links};

/// The file that makes a folder an adapter.
pub const ADAPTER_FILE: &str = "adapter_config.json";

/// Best first.
const WEIGHTS: [(&str, WeightFormat); 2] = [
    ("adapter_model.safetensors", WeightFormat::Safetensors),
    ("adapter_model.bin", WeightFormat::Torch),
];
/// Keys that cannot change the merged weights. Any other key that is on and unread is refused.
const INERT_KEYS: [&str; 22] = [
    // Metadata.
    "auto_mapping",
    "inference_mode",
    "merge_weights",
    // The saved tensors and the base model's architecture already show what these selected.
    "bias",
    "exclude_modules",
    "fan_in_fan_out",
    "layers_pattern",
    "layers_to_transform",
    "lora_bias",
    "modules_to_tie",
    "target_modules",
    "target_modules_to_tie",
    // Parameters of `megatron_config` and `use_qalora`, which are refused.
    "megatron_core",
    "qalora_group_size",
    // These affect only initialization or training.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "runtime_config",
    "velora_config",
];
/// The values of `init_lora_weights` that leave the base weights unchanged, as PiSSA does not.
const STARTS_FROM_BASE: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// The first PEFT release whose `lora_A` reads the inputs of a stack of experts.
const EXPERT_LAYOUT_VERSION: [u32; 3] = [0, 19, 0];
/// A folder with one of these has a tokenizer of its own.
const VOCABULARIES: [&str; 3] = ["tokenizer.json", "tokenizer.model", "vocab.json"];

/// A LoRA or DoRA adapter's settings. Modules are named as in the base model: `model.layers.0.mlp.up_proj`.
#[derive(Clone, Debug)]
pub struct Adapter {
    folder: PathBuf,
    base: Option<String>,
    revision: Option<String>,
    rank: Patterned,
    alpha: Patterned,
    is_rank_stabilized: bool,
    is_dora: bool,
    saved_modules: Vec<String>,
    ties_saved_modules: bool,
    trained_tokens: Value,
    target_parameters: Vec<String>,
    /// Empty before PEFT 0.18, which first recorded it.
    peft_version: Vec<u32>,
}

/// A number, with other values for the modules that match a pattern.
#[derive(Clone, Debug)]
struct Patterned {
    usual: f64,
    exceptions: Vec<(String, f64)>,
}

impl Adapter {
    /// Reads the config in `folder`, whose weights need not be there yet. Fails, by name, on a kind
    /// of adapter that cannot be merged into a decoder's weights.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, path) = (folder.as_ref(), folder.as_ref().join(ADAPTER_FILE));
        let fields = Fields::new(&path, files::object(&path)?);
        let kind: String = fields.require("peft_type")?;
        if kind != "LORA" {
            let problem = format!(
                "is {kind:?}, and only LORA is supported; if PEFT's `merge_and_unload` takes it, \
                 save that model and pass its folder"
            );
            return Err(fields.error("peft_type", problem));
        }
        if let Some(task) = fields.get::<String>("task_type")?.filter(|task| task != "CAUSAL_LM") {
            return Err(fields.error("task_type", format!("is {task:?}, and not CAUSAL_LM")));
        }
        if let Some(Value::String(start)) = fields.get("init_lora_weights")?
            && !STARTS_FROM_BASE.contains(&start.to_lowercase().as_str())
        {
            let problem = format!(
                "is {start:?}, which trains against changed base weights; save it as plain LoRA \
                 with `path_initial_model_for_weight_conversion`, or merge it with PEFT"
            );
            return Err(fields.error("init_lora_weights", problem));
        }
        let text = |key| Ok(fields.get::<String>(key)?.filter(|text| !text.is_empty()));
        let adapter = Self {
            folder: folder.to_owned(),
            base: text("base_model_name_or_path")?,
            revision: text("revision")?,
            rank: Patterned::read(&fields, "r", "rank_pattern")?,
            alpha: Patterned::read(&fields, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: fields.flag("use_rslora", false)?,
            is_dora: fields.flag("use_dora", false)?,
            saved_modules: fields.get("modules_to_save")?.unwrap_or_default(),
            ties_saved_modules: fields.flag("ensure_weight_tying", false)?,
            trained_tokens: fields.get("trainable_token_indices")?.unwrap_or_default(),
            target_parameters: fields.get("target_parameters")?.unwrap_or_default(),
            peft_version: (text("peft_version")?.unwrap_or_default().split('.'))
                .map_while(|number| number.parse().ok())
                .collect(),
        };
        fields.refuse(&fields.unread(|key, _| !INERT_KEYS.contains(&key)))?;
        Ok(adapter)
    }

    /// Whether a folder or a repository with these files is an adapter. Merged models are often saved
    /// over their adapters, so one that also has a whole model's weights is only if `despite_weights`.
    pub fn is_among(names: &[String], despite_weights: bool) -> bool {
        names.iter().any(|name| name == ADAPTER_FILE)
            && (despite_weights || weights_file(names).is_none())
    }

    /// Picks the file of an adapter's weights from the names in a folder or a repository.
    pub fn weights_file(names: &[String]) -> Option<(&'static str, WeightFormat)> {
        WEIGHTS.into_iter().find(|(file, _)| names.iter().any(|name| name == file))
    }

    /// The folder that it was read from.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The Hub id or the path of the model that it was trained on, as its config gives it.
    pub fn base(&self) -> Option<&str> {
        self.base.as_deref()
    }

    /// The revision of that model on the Hub.
    pub fn revision(&self) -> Option<&str> {
        self.revision.as_deref()
    }

    /// The file of its weights.
    pub fn weights(&self) -> Result<(PathBuf, WeightFormat)> {
        let missing = || Error::invalid(&self.folder, "no adapter_model.safetensors or .bin");
        let (name, format) =
            Self::weights_file(&files::file_names(&self.folder)?).ok_or_else(missing)?;
        Ok((self.folder.join(name), format))
    }

    /// The inner size of a module's two matrices.
    pub fn rank(&self, module: &str) -> usize {
        self.rank.of(module) as usize
    }

    /// What their product is multiplied by.
    pub fn scaling(&self, module: &str) -> f32 {
        let rank = self.rank.of(module);
        (self.alpha.of(module) / if self.is_rank_stabilized { rank.sqrt() } else { rank }) as f32
    }

    /// Whether `target_parameters` selects the parameter with this full name.
    pub fn targets_parameter(&self, name: &str) -> bool {
        let mut prefixes = self.target_parameters.iter().filter_map(|end| name.strip_suffix(end));
        prefixes.any(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    }

    /// Whether the PEFT release that saved it took a stack of experts as `[experts, inputs, outputs]`.
    pub fn transposes_experts(&self) -> bool {
        self.peft_version[..] < EXPERT_LAYOUT_VERSION[..]
    }

    /// Whether each adapted module also has a length for each of its outputs (DoRA).
    pub fn is_dora(&self) -> bool {
        self.is_dora
    }

    /// Whether the module was trained as a whole copy, which is tied to no other.
    pub fn saves_whole(&self, module: &str) -> bool {
        !self.ties_saved_modules && self.saved_modules.iter().any(|ending| module.ends_with(ending))
    }

    /// The rows of a token table that were trained alone, if the config lists any for it.
    pub fn trained_tokens(&self, module: &str) -> Option<Vec<usize>> {
        let rows = match &self.trained_tokens {
            Value::Object(by_module) => by_module.iter().find(|(end, _)| module.ends_with(*end))?.1,
            rows => rows,
        };
        serde::Deserialize::deserialize(rows).ok()
    }

    /// Whether a tokenizer was saved with it, which then takes the place of the base model's.
    pub fn has_tokenizer(&self) -> bool {
        VOCABULARIES.iter().any(|name| self.folder.join(name).symlink_metadata().is_ok())
    }

    /// Fills `destination` with the config, tokenizer and template files that the merged model would
    /// be saved with. It has `vocabulary` tokens, and its head is the token table only if `tied`.
    pub fn write_companions(
        &self,
        base: &Path,
        vocabulary: usize,
        tied: bool,
        destination: &Path,
    ) -> Result<()> {
        links::check_confined(&self.folder, &self.folder.join(ADAPTER_FILE))?;
        let has_tokenizer = self.has_tokenizer();
        let of_base = |name: &str| !(has_tokenizer && companions::is_of_tokenizer(name));
        companions::copy(base, of_base, destination)?;
        companions::copy(&self.folder, |_| true, destination)?;
        config::write_resized(base, vocabulary, tied, destination)
    }
}

impl Patterned {
    fn read(fields: &Fields, usual: &str, patterns: &str) -> Result<Self> {
        let listed = fields.get::<Map<String, Value>>(patterns)?.unwrap_or_default();
        let exception = |(pattern, value): (String, Value)| match (regex(&pattern), value.as_f64())
        {
            (Some(_), Some(number)) => Ok((pattern, number)),
            _ => Err(fields.error(patterns, format!("has a bad entry, {pattern:?}: {value}"))),
        };
        let exceptions = listed.into_iter().map(exception).collect::<Result<_>>()?;
        // PEFT's default for both.
        Ok(Self { usual: fields.get(usual)?.unwrap_or(8.0), exceptions })
    }

    /// The first pattern that matches wins.
    fn of(&self, module: &str) -> f64 {
        let matches = |regex: SysRegex| regex.find_iter(module).next().is_some();
        let found = self.exceptions.iter().find(|(pattern, _)| regex(pattern).is_some_and(matches));
        found.map_or(self.usual, |(_, number)| *number)
    }
}

/// A pattern matches the last parts of a module's name, or all of it.
fn regex(pattern: &str) -> Option<SysRegex> {
    SysRegex::new(&format!(r"^(.*\.)?({pattern})$")).ok()
}
