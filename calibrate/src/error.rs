//! Why a model could not be calibrated.

use std::path::PathBuf;

/// The result of running a model over samples.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be run over samples, or its statistics not be stored or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph is malformed, or a weight or scratch file cannot be read or written.
    #[error(transparent)]
    Graph(#[from] ortq_graph::Error),

    /// ONNX Runtime failed, a sample does not suit the model, or the work was cancelled.
    #[error(transparent)]
    Runtime(#[from] ortq_runtime::Error),

    /// The environment variable that limits the activations in memory holds no usable number.
    #[error("{variable} must be a number, 0 or more, not {text:?}")]
    Budget {
        /// Its name.
        variable: &'static str,
        /// What it holds.
        text: String,
    },

    /// There is no sample, or one that must have tokens is empty.
    #[error("there are no tokens to run the model on")]
    NoSamples,

    /// The graph lacks the output that is compared with the quantized model's.
    #[error("the graph is not a decoder: it has no `logits` output")]
    NoLogits,

    /// The named value was asked for, but no block that has run gives it.
    #[error("`{0}` was not computed")]
    NotComputed(String),

    /// An activation of the float model is NaN or infinite, so no range can be taken from it.
    #[error("the float model gives NaN or infinity in `{tensor}` on sample {sample}")]
    NotFinite {
        /// The activation's name in the graph.
        tensor: String,
        /// The first sample in which it happens, counted from 1.
        sample: usize,
    },

    /// The last axis of the named activation has different sizes in different samples.
    #[error("`{0}` changes its number of channels between samples")]
    UnsteadyChannels(String),

    /// A statistics file cannot be read or written.
    #[error("cannot {action} the statistics file {}: {reason}", path.display())]
    StatisticsFile {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What went wrong.
        reason: String,
    },

    /// The statistics belong to a model with another graph or other weights.
    #[error("the statistics were collected on another model; run `ortq calibrate` on this one")]
    OtherModel,
}
