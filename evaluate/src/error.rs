use std::path::{Path, PathBuf};

/// Why a model could not be measured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "the float model's logits have shape {reference:?}, but the other model's have {candidate:?}"
    )]
    /// Two arrays of logits differ in shape.
    Shapes {
        /// The float model's positions and vocabulary.
        reference: (usize, usize),
        /// The other model's.
        candidate: (usize, usize),
    },
    /// The reference is itself broken.
    #[error("the float model's own logits are NaN or infinite, so nothing can be compared with it")]
    NonFiniteReference,
    /// A token of the text has no logit.
    #[error("token {token} is outside the model's vocabulary of {vocabulary}")]
    Token {
        /// The id.
        token: u32,
        /// How many logits the model gives for a position.
        vocabulary: usize,
    },
    /// The text is empty, or too short for what was asked.
    #[error("there is no text to score")]
    NothingScored,
    /// A window is too long to be read in one pass, by a model that can read it in no other way.
    #[error(
        "a model with no KV cache reads a window in one pass, so it may have at most {most} tokens, not {tokens}"
    )]
    WindowTooLong {
        /// The window's length.
        tokens: usize,
        /// The limit.
        most: usize,
    },
    /// There is not one row of logits for each token.
    #[error("the model gave {rows} rows of logits for {tokens} tokens")]
    Rows {
        /// The rows that there were.
        rows: usize,
        /// The tokens that each needed one.
        tokens: usize,
    },
    /// Token ids mean different things to the two models; the text says how.
    #[error("the two models do not share a tokenizer: {0}")]
    OtherVocabulary(String),
    /// Two encoders do not give the same kind of result.
    #[error("the float model is {expected}, but the other is {found}")]
    OtherTask {
        /// What the float model is, such as "an embedder".
        expected: &'static str,
        /// What the other is.
        found: &'static str,
    },
    /// A row of a task does not suit the model.
    #[error("{place}: {reason}")]
    TaskRow {
        /// The file, and the line or row in it.
        place: String,
        /// What is wrong with the row.
        reason: String,
    },
    /// A fingerprint or a scratch folder could not be read or written.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong with it.
        reason: String,
    },
    /// A model's config could not be read.
    #[error(transparent)]
    Folder(#[from] ortq_folder::Error),
    /// A graph could not be read, edited or saved.
    #[error(transparent)]
    Graph(#[from] ortq_graph::Error),
    /// A model could not be loaded or run.
    #[error(transparent)]
    Runtime(#[from] ortq_runtime::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }
}
