//! `report.json`: what was made, how it was judged, and how to make it again.

mod tokens;

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use ortq_evaluate::task::TaskScore;
use ortq_evaluate::{
    CacheDifference, EncoderScore, EncoderSpeed, KernelCheck, Kernels, SourceDivergence, Speed,
    Verification,
};
use ortq_quantize::{Excluded, Preset, Summary, Target};
use ortq_runtime::Reply;
use serde::{Deserialize, Serialize};

use self::tokens::null_as_infinite;
pub use self::tokens::{Clipping, FollowUp, WorstToken};
use crate::environment::Environment;
use crate::error::Result;
pub use crate::gate_record::REPORT_FILE;
use crate::request::Job;

/// Raised when a key changes its meaning or goes. New keys may come at any version.
pub const VERSION: u32 = 1;

/// All that is known of a quantized model. Its fields are the keys of `report.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of the format.
    pub version: u32,
    /// Whether the model passed its quality gate.
    pub passed: bool,
    /// The model that was quantized.
    pub model: String,
    /// The recipe that it was quantized by.
    pub preset: Preset,
    /// The processors that it was quantized for.
    pub target: Target,
    /// The mean KL divergence from the float model on the gate's text, in nats. 0 is identical.
    #[serde(deserialize_with = "null_as_infinite")]
    pub kl: f64,
    /// The share of positions where both models find the same next token likeliest.
    pub same_top: f64,
    /// The quantized model's perplexity over the float model's.
    pub ppl_ratio: Option<f64>,
    /// The size of the written graph with its weights.
    pub bytes: u64,
    /// The share of the weights that run in static int8.
    pub static_share: f64,
    /// The nodes that were kept at a higher precision than the preset's.
    pub excluded: Vec<Excluded>,
    /// What the user should know, though it did not stop the job.
    pub warnings: Vec<String>,
    /// The gate's measurements and verdict.
    pub gate: GateResult,
    /// How many of the quantized MatMuls ONNX Runtime runs on fused kernels.
    pub kernels: Kernels,
    /// What the sample text answers.
    pub prompt: String,
    /// The float model's size, speed and sample text.
    pub float: Trial,
    /// The quantized model's size, speed and sample text.
    pub quantized: Trial,
    /// How much text the model was calibrated on.
    pub calibration: CalibrationSize,
    /// The job, with every default spelt out, and its paths relative to the report's folder.
    pub job: Job,
    /// What the figures were measured on.
    pub environment: Environment,
    /// The stages whose results came from the cache.
    pub cached_stages: Vec<String>,
    /// How long each stage took.
    pub seconds: Seconds,
    /// The most memory that the process had held by the job's end.
    pub peak_memory_bytes: Option<u64>,
    /// What the quantizer did at each site, and why.
    pub quantization: Summary,
}

/// The quality gate's measurements and verdict.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GateResult {
    /// The most KL that passes.
    pub max_kl: f64,
    /// The most KL that any one token may have. `None` in a report from before there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_token_kl: Option<f64>,
    /// Why the gate was missed; empty if it was not.
    pub failures: Vec<String>,
    /// The divergence on each path that the model runs by.
    #[serde(flatten)]
    pub verification: Verification,
    /// The divergence on each kind of input that prose seldom holds, such as repetition.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rare_inputs: Vec<SourceDivergence>,
    /// Some of the text again, on the kernels that ortq itself runs the model on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub own_kernels: Vec<KernelCheck>,
    /// The tokens with the highest KL in any pass, worst first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub worst_tokens: Vec<WorstToken>,
    /// The text that was scored because one token was over the default `max_token_kl`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follow_up: Option<FollowUp>,
    /// An encoder's figures under their own names. Every `kl` and `same_top` of the report then holds
    /// the error and the agreement of its task, with a text for each position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoder: Option<EncoderScore>,
    /// Both models' scores on the job's task, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskScore>,
}

/// One model's side of the table that ends a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trial {
    /// The model's size.
    pub bytes: u64,
    /// `None` if it was not timed.
    pub speed: Option<Speed>,
    /// In its place, for an encoder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoder_speed: Option<EncoderSpeed>,
    /// `None` if no sample text was asked for, or none could be made.
    pub sample: Option<Sample>,
    /// Why the model was not run.
    pub skipped: Option<String>,
}

/// Greedy replies to one prompt.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    /// Decoded through the KV cache; `None` if the graph has none.
    pub cached: Option<Reply>,
    /// Decoded by reading the whole sequence again for each token.
    pub uncached: Reply,
    /// Where the two part, if they do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub difference: Option<CacheDifference>,
}

/// How much text a model was calibrated on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CalibrationSize {
    /// The number of samples.
    pub samples: usize,
    /// The tokens in all of them.
    pub tokens: usize,
}

/// The seconds that each stage of a job took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Seconds {
    /// Fetching and reading the model and the data.
    pub read: f64,
    /// Calibrating, quantizing and writing the model.
    pub quantize: f64,
    /// Computing the float model's logits for the gate.
    pub reference: f64,
    /// Scoring the written model against them.
    pub verify: f64,
    /// Recording `fingerprint.json`.
    pub fingerprint: f64,
    /// Timing both models, and generating their sample text.
    pub compare: f64,
    /// The whole job.
    pub total: f64,
}

impl Report {
    /// Reads the `report.json` in a folder that a job wrote.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(REPORT_FILE);
        let read = || {
            let bytes = fs::read(&path)?;
            let Versioned { version } = serde_json::from_slice(&bytes)?;
            ensure!(
                version == VERSION,
                "this ortq reads reports of version {VERSION}, not {version}"
            );
            Ok(serde_json::from_slice(&bytes)?)
        };
        Ok(read().with_context(|| format!("cannot read {}", path.display()))?)
    }
}

/// What every kind of `report.json` has, in every version.
#[derive(Deserialize)]
struct Versioned {
    #[serde(default)]
    version: u32,
}
