//! The crate's one error type.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Why a model could not be loaded or run. Every message is one line and includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The ONNX Runtime library could not be found, installed or loaded.
    #[error("cannot set up ONNX Runtime: {0}")]
    Library(String),
    /// A file of the model is missing, unreadable or malformed.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The ONNX graph could not be read or rewritten.
    #[error(transparent)]
    Graph(#[from] ortq_graph::Error),
    /// The graph's inputs and outputs are not those of a language model.
    #[error("the graph is not a text decoder: {0}")]
    NotADecoder(String),
    /// The graph's inputs and outputs are not those of an embedder, a reranker or a classifier.
    #[error("the graph is not an embedder, a reranker or a classifier: {0}")]
    NotAnEncoder(String),
    /// An encoder was asked for what one of another task gives.
    #[error("the model is {noun}, which `ortq {command}` runs")]
    OtherTask {
        /// What it is, such as "a reranker".
        noun: &'static str,
        /// The command for it, such as "rerank".
        command: &'static str,
    },
    /// An encoder's folder has no prompt of this name.
    #[error("the model has no prompt named {name:?}; it has {known:?}")]
    UnknownPrompt {
        /// The name that was asked for.
        name: String,
        /// The names that there are.
        known: Vec<String>,
    },
    /// An encoder's output held a NaN or an infinity.
    #[error("the model gave NaN or infinity for text {text}; `ortq doctor` looks for the cause")]
    NonFiniteOutput {
        /// Which of the texts given, from 1.
        text: usize,
    },
    /// CUDA is not available, or would leave part of the model on the processor.
    #[error("cannot run on CUDA: {0}")]
    Cuda(String),
    /// ONNX Runtime reported a failure while preparing or running a graph.
    #[error("ONNX Runtime failed: {0}")]
    Run(String),
    /// Text could not be turned into tokens, or tokens into text.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    /// A chat was given to a model that has no chat template.
    #[error("the model has no chat template, so it takes plain text only")]
    NoChatTemplate,
    /// The chat template is malformed, or refused the conversation.
    #[error("chat template: {0}")]
    ChatTemplate(String),
    /// A setting or an argument is out of range.
    #[error("{name} must be {requirement}")]
    Setting {
        /// Which one.
        name: &'static str,
        /// What it has to be, such as "at least 1".
        requirement: &'static str,
    },
    /// There were no tokens to read.
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    /// A token id has no row in the model's embedding table.
    #[error("token id {token} is outside the model's vocabulary of {vocab_size}")]
    UnknownToken {
        /// The id that was given.
        token: u32,
        /// How many ids the model knows, counted from 0.
        vocab_size: usize,
    },
    /// The tokens do not fit in the model's context.
    #[error(
        "{tokens} tokens leave no room in the model's context of {context}: shorten the prompt"
    )]
    ContextExceeded {
        /// How many there are, with those already cached.
        tokens: usize,
        /// The most that the model can read.
        context: usize,
    },
    /// A prompt has so many more tokens than the context that they were not all counted.
    #[error(
        "a prompt of {bytes} bytes has more tokens than the model's context of {context}: shorten the prompt"
    )]
    PromptTooLong {
        /// The size of its text.
        bytes: usize,
        /// The most tokens that the model can read.
        context: usize,
    },
    /// The model's logits held a NaN or an infinity, so no token can be chosen from them.
    #[error(
        "the model gave NaN or infinite logits at step {step} (position {position}); `ortq doctor` finds the node that produces them"
    )]
    NonFiniteLogits {
        /// Which new token was being chosen, from 1.
        step: usize,
        /// The position of the last token read, from 0.
        position: usize,
    },
    /// Penalties and bans left no token to choose.
    #[error("the settings forbid every token at step {step}")]
    NoTokenAllowed {
        /// Which new token was being chosen, from 1.
        step: usize,
    },
    /// The model, or its draft model, cannot check guessed tokens or take them back.
    #[error("cannot decode speculatively: {0}")]
    CannotSpeculate(String),
    /// A JSON Schema, a regular expression or a tool is malformed, or cannot be enforced.
    #[error("cannot constrain the reply: {0}")]
    Constraint(String),
    /// The [`CancelToken`](crate::CancelToken) of the runtime handle was set.
    #[error("cancelled")]
    Cancelled,
}

/// A result that fails with this crate's [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn file(path: &Path, reason: impl Display) -> Self {
        Self::File { path: path.to_owned(), reason: one_line(reason) }
    }

    pub(crate) fn run(reason: impl Display) -> Self {
        Self::Run(one_line(reason))
    }
}

impl From<ortq_folder::Error> for Error {
    fn from(error: ortq_folder::Error) -> Self {
        match error {
            ortq_folder::Error::File { path, problem } => Self::file(&path, problem),
            ortq_folder::Error::Tokenizer(reason) => Self::Tokenizer(reason),
            ortq_folder::Error::NoChatTemplate => Self::NoChatTemplate,
            ortq_folder::Error::ChatTemplate(reason) => Self::ChatTemplate(reason),
            other => Self::Tokenizer(other.to_string()),
        }
    }
}

pub(crate) fn one_line(message: impl Display) -> String {
    message.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}
