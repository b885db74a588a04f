//! The token ids that sampling gives.

use serde::{Deserialize, Serialize};

/// Token ids for calibration and for the quality gate, with no text in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drawn {
    /// The calibration samples, each a sequence of token ids.
    pub samples: Vec<Vec<u32>>,
    /// The windows on which the gate compares the two models, by source.
    pub gate: Vec<SourceWindows>,
    /// The gate's text joined into one window.
    pub long_window: Vec<u32>,
    /// What the user should know, such as skipped files or too little text.
    pub warnings: Vec<String>,
}

/// Token windows from one source, each of at least two tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceWindows {
    /// The source's name, as reports show it.
    pub source: String,
    /// Sequences of token ids, each of which is run by itself.
    pub windows: Vec<Vec<u32>>,
}
