//! `summary.json`: what came of each job in a file.

mod recommendation;

use std::fs;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

pub use self::recommendation::{ComparisonKey, GroupRecommendation, Recommendation};
use crate::error::Result;
use crate::status::Status;

pub const SUMMARY_FILE: &str = "summary.json";
pub const SUMMARY_PAGE: &str = "summary.html";
const FORMAT: &str = "ortq-summary";
/// Raised when a key changes its meaning or goes.
const VERSION: u32 = 1;

/// How far one job of a batch has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// Its model passed the quality gate.
    Passed,
    /// Its model was written, and missed the gate.
    MissedGate,
    /// It gave no model.
    Failed,
    /// It has not run as the file now has it.
    #[default]
    Pending,
}

/// One job's line in a [`BatchSummary`]. The figures are those of its [`Report`](crate::Report).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobRecord {
    /// The job's name, which is also its folder's.
    pub name: String,
    /// How far it has come.
    pub status: JobState,
    /// What `ortq quantize` would have exited with.
    pub exit_code: Option<u8>,
    /// Why it failed.
    pub error: Option<String>,
    /// The result's folder, relative to the summary's.
    pub folder: Option<String>,
    /// The model that it quantizes.
    pub model: String,
    /// Its preset's name.
    pub preset: String,
    /// Its target's name.
    pub target: String,
    /// The mean KL divergence from the float model, if that is finite.
    pub kl: Option<f64>,
    /// The share of positions with the float model's likeliest token.
    pub same_top: Option<f64>,
    /// Perplexity over the float model's.
    pub ppl_ratio: Option<f64>,
    /// The share of the weights that run in static int8.
    pub static_share: Option<f64>,
    /// The size of the quantized model.
    pub bytes: Option<u64>,
    /// How long the job took.
    pub seconds: Option<f64>,
    /// What `kl` holds, for an encoder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measure: Option<String>,
    /// What `same_top` holds, for an encoder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement_measure: Option<String>,
    /// How fast it generated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decode_tokens_per_second: Option<f64>,
    /// How fast an encoder read texts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub texts_per_second: Option<f64>,
    /// The share of its task's rows that it got right.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task_score: Option<f64>,
    /// The float model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub float_task_score: Option<f64>,

    /// Of the job's keys, so that a record does not speak for a job that was edited since.
    pub(crate) job_sha256: String,
}

/// What came of every job in a file, whichever process ran it. Its fields are the keys of `summary.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BatchSummary {
    format: String,
    /// The version of the format.
    pub version: u32,
    /// Whether no job is pending.
    pub complete: bool,
    /// The worst of the jobs that have run.
    pub exit_code: u8,
    /// In the file's order.
    pub jobs: Vec<JobRecord>,
    /// The variant to ship, if the file gives limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ship: Option<Recommendation>,
}

impl JobState {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::MissedGate => "missed its gate",
            Self::Failed => "failed",
            Self::Pending => "not run yet",
        }
    }
}

impl JobRecord {
    /// The name of the metric in `kl`. A classifier's is told apart from a language model's.
    pub(crate) fn metric_name(&self) -> &str {
        match self.measure.as_deref() {
            None => "KL",
            Some("KL") => "label KL",
            Some(measure) => measure,
        }
    }

    pub(crate) fn speed(&self) -> Option<f64> {
        self.decode_tokens_per_second.or(self.texts_per_second)
    }
}

impl BatchSummary {
    /// Reads the `summary.json` in a batch's folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(SUMMARY_FILE);
        let read = || {
            let summary: Self = serde_json::from_slice(&fs::read(&path)?)?;
            anyhow::ensure!(summary.format == FORMAT, "ortq did not write it");
            Ok(summary)
        };
        Ok(read().with_context(|| format!("cannot read {}", path.display()))?)
    }

    /// The distinct metrics of the jobs that gave a model, in order.
    pub(crate) fn metric_names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for name in self.jobs.iter().filter(|job| job.bytes.is_some()).map(JobRecord::metric_name) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    pub(crate) fn of(jobs: Vec<JobRecord>, ship: Option<Recommendation>) -> Self {
        let complete = jobs.iter().all(|job| job.status != JobState::Pending);
        Self {
            format: FORMAT.into(),
            version: VERSION,
            complete,
            exit_code: worst(&jobs) as u8,
            ship,
            jobs,
        }
    }
}

pub fn worst(records: &[JobRecord]) -> Status {
    Status::find_worst(records.iter().filter_map(|record| record.exit_code))
}
