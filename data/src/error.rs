//! Why data cannot be read.

use std::path::{Path, PathBuf};

/// The result of reading data.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why data cannot be read. Every message is one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing, unreadable or damaged.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file, folder or glob.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file is in a format that has no reader.
    #[error("{} is {kind}", path.display())]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// What it seems to be, and how to convert it.
        kind: &'static str,
    },
    /// One row is malformed, or holds neither text nor a chat.
    #[error("{place}: {reason}")]
    Row {
        /// The file, and the line or row in it.
        place: String,
        /// What is wrong with the row.
        reason: String,
    },
}

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }
}
