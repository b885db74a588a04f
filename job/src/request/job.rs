//! A job: one model, and how to quantize and judge it. Code, flags and job files fill the same type.

use std::path::{Path, PathBuf};

use ortq_calibrate::{CalibrationSettings, DataError, Origin, Source};
use ortq_quantize::{KvCache, Settings};
use ortq_runtime::Provider;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::keys::{self, Mistake};
use super::paths::{beside, is_folder_name, recognize_dataset};
use crate::error::Error;
use crate::hub;
use crate::local_paths::LocalFolders;

/// One model, and how to quantize and judge it. The fields are the keys of a job file.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Job {
    /// The job's folder, when there are several.
    pub name: Option<String>,
    /// A Hub id or a path.
    pub model: String,
    /// If `model` is a PEFT adapter, the Hub id or folder to merge it into; by default the one that it names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
    /// Quantizes an encoder whose head cannot be kept, such as a masked language model, as an embedder without that head.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schemars(default)]
    pub as_embedder: bool,
    /// A file from `ortq calibrate`, used in place of `calibration`'s samples.
    #[serde(serialize_with = "path_as_text")]
    pub stats: Option<PathBuf>,
    /// The preset, the target and the recipe. In a job file these keys stand beside `model`.
    #[serde(flatten)]
    pub quantization: Settings,
    /// The text that ranges and rounding are learnt from.
    pub calibration: CalibrationSettings,
    /// What the written model is judged on. None of it steers the quantizer.
    pub gate: GateSettings,
    /// The sample text and timings that are shown for both models.
    pub compare: TrialSettings,
    /// Where calibration and the gate run.
    #[schemars(extend("enum" = ["cpu", "cuda"]), with = "String")]
    pub provider: Provider,
    /// The checksums of the files that a result was made from, as `sha256sum` prints them. A file that differs now gives a warning.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sha256: Vec<String>,
    /// Its keys before paths were resolved, which are the same on every machine.
    #[serde(skip)]
    pub(crate) as_written: String,
}

/// What the written model is judged on. None of it steers the quantizer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GateSettings {
    /// The most KL that passes; by default the preset's.
    pub max_kl: Option<f64>,
    /// The most KL that any one token may have. By default it follows from `max_kl`, and a lone token over it passes if more text of its kind has no other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_token_kl: Option<f64>,
    /// Empty takes held-out rows of the calibration data, and the built-in verification text.
    pub data: Vec<Source>,
    /// The most tokens in the prompt pass.
    pub tokens: usize,
    /// How many of them are also decoded through the cache.
    pub decode_steps: usize,
    /// Tokens in the one long window.
    pub long_window: usize,
    /// A file of your own rows with their answers, on which both models are scored.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "path_as_text")]
    pub task: Option<PathBuf>,
    /// The share of the task's rows that the score may drop by. It passes only if the rows rule out a larger drop. By default a drop over 0.03 fails, unless chance could explain it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_task_drop: Option<f64>,
}

/// The sample text and timings that are shown for both models.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrialSettings {
    /// What both models answer.
    pub prompt: String,
    /// The longest reply; 0 skips the sample text.
    pub max_new_tokens: usize,
    /// Whether to time both models.
    pub speed: bool,
    /// Whether to load the float model whole. By default it is if it is small.
    pub run_float: Option<bool>,
}

impl Default for GateSettings {
    fn default() -> Self {
        Self {
            max_kl: None,
            max_token_kl: None,
            data: Vec::new(),
            tokens: 2048,
            decode_steps: 128,
            long_window: 1024,
            task: None,
            max_task_drop: None,
        }
    }
}

impl Default for TrialSettings {
    fn default() -> Self {
        let prompt = "Why is the sky blue?".into();
        Self { prompt, max_new_tokens: 24, speed: true, run_float: None }
    }
}

impl Job {
    /// The default job for `model`: a Hub id, a folder (safetensors or ONNX) or an `.onnx` file.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    /// The most KL that passes the gate: the job's own limit, or else its preset's.
    pub fn max_kl(&self) -> f64 {
        self.gate.max_kl.unwrap_or_else(|| self.quantization.preset.default_max_kl())
    }

    /// The most KL that any one token may have: the job's own limit, or else one that suits
    /// [`Self::max_kl`].
    pub fn max_token_kl(&self) -> f64 {
        let derived = || ortq_evaluate::max_kl::for_one_token(self.max_kl());
        self.gate.max_token_kl.unwrap_or_else(derived)
    }

    /// The same job with an encoder's defaults, which differ from a language model's.
    pub(crate) fn for_task(&self, task: Option<ortq_runtime::EncoderTask>) -> Self {
        let mut job = self.clone();
        if let Some(task) = task {
            let usual = ortq_evaluate::max_kl::for_encoder(task, self.max_kl());
            job.gate.max_kl = self.gate.max_kl.or(Some(usual));
            job.quantization = self.quantization.for_encoder(task);
        }
        job
    }

    /// Every key, with its default.
    pub(super) fn shape() -> Map<String, Value> {
        // Keys that came after version 0.1.0 are written only where they are set.
        json!(Self {
            base: Some(String::new()),
            as_embedder: true,
            sha256: vec![String::new()],
            ..Self::default()
        })
        .as_object()
        .cloned()
        .unwrap_or_default()
    }

    /// From keys that hold one value each.
    pub(super) fn from_variant(keys: Map<String, Value>) -> Result<Self, Mistake> {
        /// A job less the quantizer's keys. serde cannot refuse unknown keys through `flatten`.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Own {
            name: Option<String>,
            model: String,
            base: Option<String>,
            as_embedder: bool,
            stats: Option<PathBuf>,
            calibration: CalibrationSettings,
            gate: GateSettings,
            compare: TrialSettings,
            provider: Provider,
            sha256: Vec<String>,
        }

        let shape = Self::shape();
        if let Some(key) = keys.keys().find(|&key| !shape.contains_key(key)) {
            return Err(Mistake::unknown_key(
                key,
                &shape.keys().map(String::as_str).collect::<Vec<_>>(),
            ));
        }
        let as_written = Value::from(keys.clone()).to_string();
        let quantizer_shape = json!(Settings::default());
        let (theirs, own): (Map<_, _>, Map<_, _>) =
            keys.into_iter().partition(|(key, _)| quantizer_shape.get(key).is_some());
        let Own {
            name,
            model,
            base,
            as_embedder,
            stats,
            calibration,
            gate,
            compare,
            provider,
            sha256,
        } = keys::deserialize(own.into())?;
        let quantization = keys::deserialize(theirs.into())?;
        let job = Self {
            name,
            model,
            base,
            as_embedder,
            stats,
            quantization,
            calibration,
            gate,
            compare,
            provider,
            sha256,
            as_written,
        };
        job.check_values().map(|()| job)
    }

    /// A job that code or flags gave, ready to run.
    pub(crate) fn checked(&self) -> Result<Self, Error> {
        self.check_values().map_err(|mistake| Error::usage(mistake.to_string()))?;
        let mut job = self.clone();
        job.sources().for_each(|source| recognize_dataset(source, Path::new("")));
        Ok(job)
    }

    fn check_values(&self) -> Result<(), Mistake> {
        let require = |holds: bool, keys: &[&str], message: &str| {
            holds.then_some(()).ok_or(Mistake::at(keys, message))
        };
        require(
            !self.model.trim().is_empty(),
            &["model"],
            "missing; give a Hub id, a folder or an .onnx file",
        )?;
        require(
            self.base.as_ref().is_none_or(|base| !base.trim().is_empty()),
            &["base"],
            "must be a Hub id or a folder",
        )?;
        require(
            self.name.as_deref().is_none_or(is_folder_name),
            &["name"],
            "use letters, digits and `.-_+@`, with no dot first and no `.failed` last",
        )?;
        self.calibration.validate().map_err(|error| match error {
            DataError::Setting { name, requirement } => {
                Mistake::at(&["calibration", name], format!("must be {requirement}"))
            }
            other => Mistake::at(&["calibration"], other.to_string()),
        })?;
        require(
            self.max_kl() > 0.0 && self.max_kl().is_finite(),
            &["gate", "max_kl"],
            "must be above 0",
        )?;
        require(
            self.max_token_kl() > 0.0 && self.max_token_kl().is_finite(),
            &["gate", "max_token_kl"],
            "must be above 0",
        )?;
        crate::task::check_limit(self.gate.task.as_deref(), self.gate.max_task_drop)
            .map_err(|problem| Mistake::at(&["gate", "max_task_drop"], problem))?;
        require(self.gate.tokens >= 16, &["gate", "tokens"], "must be at least 16")?;
        require(
            !self.compare.prompt.trim().is_empty(),
            &["compare", "prompt"],
            "must not be empty",
        )?;
        require(
            (self.quantization.kv_cache, self.provider) != (KvCache::Int8, Provider::Cuda),
            &["kv_cache"],
            "an `int8` cache runs only on the processor, so it does not go with `provider: cuda`",
        )?;
        self.quantization.validate().map_err(|error| match error {
            ortq_quantize::Error::Setting { key, problem } => {
                Mistake::at(&key.split('.').collect::<Vec<_>>(), problem)
            }
            other => Mistake::at(&[], other.to_string()),
        })
    }

    /// Finds a missing file now, and not after the jobs before this one have run.
    pub(crate) fn check_files(&self) -> Result<(), Mistake> {
        let hint =
            if self.sha256.is_empty() { "" } else { "; put a copy of it in the current folder" };
        let check = |keys: &[&str], path: &Path| match path.exists() {
            true => Ok(()),
            false => Err(Mistake::at(keys, format!("{} does not exist{hint}", path.display()))),
        };
        for (key, model) in [("model", Some(&self.model)), ("base", self.base.as_ref())] {
            let path = model.map(Path::new).filter(|path| path.is_absolute());
            path.into_iter().try_for_each(|path| check(&[key], path))?;
        }
        self.stats.iter().try_for_each(|path| check(&["stats"], path))?;
        self.gate.task.iter().try_for_each(|path| check(&["gate", "task"], path))?;
        for (group, sources) in [("calibration", &self.calibration.data), ("gate", &self.gate.data)]
        {
            let keys = [group, "data"];
            for source in sources {
                let files =
                    source.files().map_err(|error| Mistake::at(&keys, error.to_string()))?;
                files.iter().try_for_each(|file| check(&keys, file))?;
            }
        }
        Ok(())
    }

    /// The calibration's sources, then the gate's.
    pub(crate) fn sources(&mut self) -> impl Iterator<Item = &mut Source> {
        self.calibration.data.iter_mut().chain(&mut self.gate.data)
    }

    /// Whether calibration or the gate reads text other than the built-in corpus.
    pub(crate) fn has_user_text(&self) -> bool {
        self.calibration.data.iter().chain(&self.gate.data).any(|source| !source.is_builtin())
    }

    /// Whether no source is a pipe, which can be read only once.
    pub(crate) fn has_rereadable_data(&self) -> bool {
        self.calibration.data.iter().chain(&self.gate.data).all(|source| match &source.origin {
            Origin::Path(path) => is_rereadable(path),
            _ => true,
        })
    }

    /// Reads the job's relative paths as starting from `folder`.
    pub(super) fn anchor_paths(&mut self, folder: &Path) {
        for model in self.models() {
            // A path from the current folder is taken too, if the job's own folder has no such file.
            let from_current = Path::new(model).exists()
                && !model.starts_with('.')
                && !folder.join(&*model).exists();
            let start = if from_current { Path::new("") } else { folder };
            if hub::model_id(model, start).is_none() {
                *model = beside(start, Path::new(model)).to_string_lossy().into_owned();
            }
        }
        self.sources().for_each(|source| recognize_dataset(source, folder));
        self.paths().for_each(|path| *path = beside(folder, path));
    }

    /// The folders of the files that it names by absolute paths, and of `output`.
    pub(crate) fn local_folders(&self, output: &Path) -> LocalFolders {
        let mut job = self.clone();
        let paths = job.paths().map(|path| path.as_path());
        let base = self.base.as_deref().map(Path::new);
        LocalFolders::of(paths.chain([Path::new(&self.model), output]).chain(base))
    }

    /// Each is a Hub id or a path.
    pub(super) fn models(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.model].into_iter().chain(&mut self.base)
    }

    /// Of its data, its statistics and its task.
    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let sources = self.calibration.data.iter_mut().chain(&mut self.gate.data);
        let data = sources.filter_map(|source| match &mut source.origin {
            Origin::Path(path) => Some(path),
            _ => None,
        });
        data.chain(&mut self.stats).chain(&mut self.gate.task)
    }

    /// The job with its paths absolute and its defaults spelt out.
    pub(crate) fn resolved(&self) -> Self {
        let mut job = self.clone();
        job.anchor_paths(Path::new(""));
        job.quantization = self.quantization.resolved();
        job.gate.max_kl = Some(self.max_kl());
        job
    }
}

/// False for a pipe or a device. A glob does not exist as a path.
pub fn is_rereadable(path: &Path) -> bool {
    path.is_file() || path.is_dir() || !path.exists()
}

/// serde refuses a path that is not UTF-8, which must not cost a finished job its report.
fn path_as_text<S: Serializer>(path: &Option<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(out)
}
