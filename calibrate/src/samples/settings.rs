//! What the user asks of the data.

use ortq_data::Selector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data_error::DataError;
use crate::source::Source;

/// The text that ranges and rounding are learnt from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CalibrationSettings {
    /// The sources to mix.
    #[serde(deserialize_with = "Source::one_or_more")]
    pub data: Vec<Source>,
    /// How many samples to draw, from all sources together.
    pub samples: usize,
    /// The longest sample.
    pub max_tokens: usize,
    /// Chooses the rows.
    pub seed: u64,
    /// Adds built-in text where the data gives too few tokens.
    pub top_up: bool,
    /// The column to read, where rows are in none of the recognized forms.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// Text with `{column}` where a row's cell goes, in place of `column`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
}

impl Default for CalibrationSettings {
    fn default() -> Self {
        Self {
            data: vec![Source::builtin()],
            samples: 32,
            max_tokens: 512,
            seed: 0,
            top_up: true,
            column: None,
            template: None,
        }
    }
}

impl CalibrationSettings {
    /// Checks the ranges, without reading any data.
    pub fn validate(&self) -> Result<(), DataError> {
        let (name, requirement) = match self {
            Self { data, .. } if data.is_empty() => {
                ("data", "at least one file, folder or `builtin`")
            }
            Self { samples: 0, .. } => ("samples", "at least 1"),
            Self { max_tokens: 0 | 1, .. } => ("max_tokens", "at least 2"),
            Self { column, template, .. } => match Selector::check(column, template) {
                Ok(()) => return Ok(()),
                Err(requirement) => ("template", requirement),
            },
        };
        Err(DataError::Setting { name, requirement })
    }

    /// How the rows of a source that does not say are read.
    pub(crate) fn selector(&self) -> Selector<'_> {
        Selector::of(&self.column, &self.template).unwrap_or(Selector::Recognized)
    }
}

/// What the gate reads.
#[derive(Clone, Copy, Debug)]
pub struct GateText<'a> {
    /// If empty: held-out rows of the calibration data, and the built-in verification text.
    pub data: &'a [Source],
    /// The most tokens in all windows together, the long one aside.
    pub tokens: usize,
    /// The most tokens in the long window.
    pub long_window: usize,
}
