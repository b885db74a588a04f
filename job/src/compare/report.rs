//! A comparison's `report.json`.

use ortq_evaluate::task::TaskScore;
use ortq_evaluate::{Comparison, EncoderScore, EncoderSpeed, Replies};
use serde::Serialize;

use crate::environment::Environment;

/// Raised when a key changes its meaning or goes.
pub(super) const VERSION: u32 = 1;

/// What a [`Compare`](crate::Compare) measured. Its fields are the keys of its `report.json`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CompareReport {
    /// The version of the format.
    pub version: u32,
    /// Whether no candidate has a failure.
    pub passed: bool,
    /// The limit that was asked for.
    pub max_kl: Option<f64>,
    /// The float model.
    pub float: Contender,
    /// The quantized models, in the order given.
    pub candidates: Vec<Candidate>,
    /// Tokens in a window: fewer than were asked for where the context is short.
    pub window_tokens: usize,
    /// What could not be measured, and what was wrong with the data.
    pub warnings: Vec<String>,
    /// What the figures were measured on.
    pub environment: Environment,
}

/// What is known of any one model in a comparison.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Contender {
    /// The model, as it was named.
    pub model: String,
    /// The size of its graph and weights.
    pub bytes: u64,
    /// `None` if it was not timed.
    #[serde(flatten)]
    pub footprint: Option<Footprint>,
    /// Its greedy replies to the prompts, if any were asked for.
    #[serde(flatten)]
    pub replies: Option<Replies>,
    /// An encoder's speed, if it was timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoder_speed: Option<EncoderSpeed>,
}

/// A model's speed and memory, from one short timing.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// How fast it reads a prompt.
    pub prompt_tokens_per_second: f64,
    /// How fast it generates, through its KV cache if it has one.
    pub decode_tokens_per_second: f64,
    /// Known only with a [timing program](crate::Context::with_timing_program).
    pub peak_memory_bytes: Option<u64>,
}

/// A quantized model, with its distance from the float one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// What is known of it by itself.
    #[serde(flatten)]
    pub own: Contender,
    /// The mean KL divergence from the float model, in nats.
    pub kl: f64,
    /// The share of positions where both find the same next token likeliest.
    pub same_top: f64,
    /// Its perplexity over the float model's.
    pub ppl_ratio: Option<f64>,
    /// Why it fails the comparison; empty if it does not.
    pub failures: Vec<String>,
    /// The divergence by pass and by source of text.
    #[serde(flatten)]
    pub comparison: Comparison,
    /// An encoder's figures under their own names. `kl` and `same_top` then repeat its error and
    /// its agreement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoder: Option<EncoderScore>,
    /// Its score on the task, beside the float model's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskScore>,
}
