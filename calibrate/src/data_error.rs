//! Why data could not be turned into samples.

use std::path::PathBuf;

pub(crate) type Result<T> = std::result::Result<T, DataError>;

/// Why data could not be turned into samples. Every message is one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DataError {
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
    /// One row is malformed, or the tokenizer or the chat template refuses it.
    #[error("{place}: {reason}")]
    Row {
        /// The file, and the line or row in it.
        place: String,
        /// What is wrong with the row.
        reason: String,
    },
    /// The named source was read to its end, and had no text.
    #[error("{0} is empty: it holds no text")]
    Empty(String),
    /// The data is too little to give calibration and the quality gate separate text.
    #[error("the gate's data has no text that calibration does not use: give it other data")]
    NothingUnseen,
    /// A setting is out of range.
    #[error("calibration.{name} must be {requirement}")]
    Setting {
        /// Its key under `calibration`.
        name: &'static str,
        /// The values that it may take.
        requirement: &'static str,
    },
    /// The tokenizer failed on text that belongs to no one row.
    #[error(transparent)]
    Tokenizer(#[from] ortq_runtime::Error),
}

impl From<ortq_data::Error> for DataError {
    fn from(error: ortq_data::Error) -> Self {
        match error {
            ortq_data::Error::File { path, reason } => Self::File { path, reason },
            ortq_data::Error::Unsupported { path, kind } => Self::Unsupported { path, kind },
            ortq_data::Error::Row { place, reason } => Self::Row { place, reason },
            other => Self::Row { place: "the data".to_owned(), reason: other.to_string() },
        }
    }
}
