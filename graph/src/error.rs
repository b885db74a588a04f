use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's, unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be read, edited or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be opened, read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// The verb for what was tried, such as "open".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },

    /// A file is not valid ONNX protobuf.
    #[error("{} is cut off or is not an ONNX model: {reason}", path.display())]
    Malformed {
        /// The file.
        path: PathBuf,
        /// What the parser found.
        reason: String,
    },

    /// The repository was cloned without its large files.
    #[error("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", path.display())]
    LfsPointer {
        /// The graph's file, or one of its weights'.
        path: PathBuf,
    },

    /// A tensor in a file cannot be read.
    #[error("tensor `{name}`: {reason}")]
    StoredTensor {
        /// The tensor's name in the file.
        name: String,
        /// What is wrong with its description or its data.
        reason: String,
    },

    /// A tensor's type, shape and bytes do not agree with each other or with their use.
    #[error("{0}")]
    Tensor(String),

    /// A graph breaks ONNX's rules, or would after an edit.
    #[error("invalid graph: {0}")]
    Invalid(String),

    /// A valid model that cannot be brought into the form asked for.
    #[error("{0}")]
    Unsupported(String),

    /// The failure of a closure given to [`crate::Tensor::deferred`].
    #[error(transparent)]
    Deferred(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}
