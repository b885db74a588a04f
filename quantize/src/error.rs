//! Why a model could not be quantized.

/// A result whose error is this crate's, unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be quantized.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The tokenizer failed while rare inputs were made for calibration.
    #[error("cannot make rare inputs to calibrate on: {0}")]
    RareInputs(String),

    /// The graph is not sound, or its weights could not be read or written.
    #[error(transparent)]
    Graph(#[from] ortq_graph::Error),

    /// The samples could not be run through the model, or the statistics are another model's.
    #[error(transparent)]
    Calibrate(#[from] ortq_calibrate::Error),

    /// ONNX Runtime failed, or the work was cancelled.
    #[error(transparent)]
    Runtime(#[from] ortq_runtime::Error),

    /// A setting is out of range, or does not go with another.
    #[error("`{key}` {problem}")]
    Setting {
        /// Its path in a job file, such as `weights.block_size`.
        key: &'static str,
        /// What is wrong, worded to follow the key.
        problem: String,
    },

    /// An entry of `exclude` or `exclude_ops` matches nothing, which is most often a typing error.
    #[error("the exclusion `{pattern}` matches no {what}; the nearest are {}", nearest.join(", "))]
    UnmatchedExclusion {
        /// The entry, as it was given.
        pattern: String,
        /// What it was matched against: `node` or `operator type`.
        what: &'static str,
        /// Up to three names that resemble it, each in backticks.
        nearest: Vec<String>,
    },

    /// The graph has no linear layer, or all are excluded. The text says which.
    #[error("there is nothing to quantize: {0}")]
    NothingToQuantize(&'static str),

    /// The named node has a weight that is NaN or infinite.
    #[error("the weights of `{0}` hold NaN or infinity")]
    NotFinite(String),

    /// The statistics lack an activation that a linear layer reads, or have it at another width.
    #[error("the calibration has no figures for the {channels} channels of `{activation}`")]
    NoFigures {
        /// Its name in the graph.
        activation: String,
        /// The width that the layer reads.
        channels: usize,
    },
}

impl Error {
    /// Whether the job is at fault, and not the model or the machine.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Setting { .. } | Self::UnmatchedExclusion { .. })
    }
}
