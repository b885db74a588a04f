use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// Why a model's folder could not be used. Every message is one line and includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file, or the folder itself, is at fault.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: FileProblem,
    },
    /// The tokenizer could not encode a text or decode ids.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    /// A chat was given to a model that has no template to write it with.
    #[error("the model has no chat template, so it takes plain text only")]
    NoChatTemplate,
    /// The chat template does not parse, or refused this chat.
    #[error("chat template: {0}")]
    ChatTemplate(String),
}

/// What is wrong with one file. Its message leaves out the path.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileProblem {
    /// The system could not read it.
    #[error("{0}")]
    Unreadable(io::Error),
    /// The system could not write it.
    #[error("{0}")]
    Unwritable(io::Error),
    /// It does not hold what a file of its name must.
    #[error("{0}")]
    Invalid(String),
    /// One key of a config is missing, malformed or not supported.
    #[error("`{field}` {problem}")]
    Field {
        /// The key, after those of the sections round it: `rope_scaling.factor`.
        field: String,
        /// The rest of the sentence: `is missing`.
        problem: String,
    },
    /// The folder is not a checkpoint.
    #[error("no model.safetensors or pytorch_model.bin, whole or in shards")]
    NoWeights,
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn file(path: &Path, problem: FileProblem) -> Self {
        Self::File { path: path.to_owned(), problem }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::file(path, FileProblem::Unreadable(source))
    }

    pub(crate) fn invalid(path: &Path, reason: impl Display) -> Self {
        Self::file(path, FileProblem::Invalid(one_line(reason)))
    }
}

pub(crate) fn one_line(message: impl Display) -> String {
    message.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}
