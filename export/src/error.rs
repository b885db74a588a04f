use std::io;
use std::path::{Path, PathBuf};

use ortq_folder::FileProblem;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint could not be exported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file of the checkpoint could not be read.
    #[error("cannot read {}", path.display())]
    Read {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },
    /// A file of the output could not be written.
    #[error("cannot write {}", path.display())]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },
    /// A file does not hold what one of its name must.
    #[error("{} is damaged: {reason}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it, such as where it is cut off.
        reason: String,
    },
    /// This folder is not a checkpoint.
    #[error("{} holds no model.safetensors or pytorch_model.bin, whole or in shards", .0.display())]
    NoWeights(PathBuf),
    /// There is no description of this kind of model.
    #[error(
        "config.json: model_type {found:?} cannot be exported (supported: {supported}); {}",
        advice(found)
    )]
    UnknownArchitecture {
        /// The config's `model_type`.
        found: String,
        /// Those that can be exported, joined by commas.
        supported: String,
    },
    /// One key of the config is missing, malformed or not supported.
    #[error("config.json: `{field}` {problem}")]
    Config {
        /// The key, after those of the sections round it: `rope_scaling.factor`.
        field: String,
        /// The rest of the sentence: `is missing`.
        problem: String,
    },
    /// The weights are not those of the model that the config describes.
    #[error("the checkpoint's tensor {name:?} {problem}")]
    Tensor {
        /// The tensor, named as a text-only model with a head would store it.
        name: String,
        /// The rest of the sentence: `is missing`.
        problem: String,
    },
    /// A PEFT adapter's weights are not for this base model, or not in a form that is known.
    #[error("{} cannot be merged: {reason}", path.display())]
    Adapter {
        /// The file of its weights.
        path: PathBuf,
        /// What does not fit.
        reason: String,
    },
    /// The graph could not be built or saved.
    #[error(transparent)]
    Graph(#[from] ortq_graph::Error),
    /// A fault of the model's folder that none of the other variants describes.
    #[error(transparent)]
    Folder(ortq_folder::Error),
}

/// The architectures in transformers that have Mamba layers and do not say so in their name.
const MAMBA_HYBRIDS: [&str; 6] = ["bamba", "falcon_h1", "jamba", "nemotron_h", "zamba", "zamba2"];

fn advice(model_type: &str) -> &'static str {
    if model_type.contains("mamba") || MAMBA_HYBRIDS.contains(&model_type) {
        return "ONNX Runtime has no operator for its Mamba layers, so choose a model without them";
    }
    "an ONNX export by another tool is taken as it is: look for one on the Hub, or try \
     onnxruntime-genai's model builder with `-p fp32`, or optimum if transformers 4.57 knows the model"
}

impl From<ortq_folder::Error> for Error {
    fn from(error: ortq_folder::Error) -> Self {
        let ortq_folder::Error::File { path, problem } = error else { return Self::Folder(error) };
        match problem {
            FileProblem::Unreadable(source) => Self::Read { path, source },
            FileProblem::Unwritable(source) => Self::Write { path, source },
            FileProblem::Field { field, problem } => Self::Config { field, problem },
            FileProblem::NoWeights => Self::NoWeights(path),
            other => Self::damaged(&path, other),
        }
    }
}

impl Error {
    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Read { path: path.to_owned(), source }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Write { path: path.to_owned(), source }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor { name: name.to_owned(), problem: problem.into() }
    }
}
