//! A job's disk and memory, foreseen from its model's shape and its tokens, without fetching weights.

use std::collections::HashMap;

use ortq_calibrate::Drawn;
use ortq_export::Dimensions;
use ortq_quantize::Preset;
use serde::Serialize;
use serde_json::json;

use super::preflight::InspectedModel;
use crate::context::Context;
use crate::error::Error;
use crate::pipeline::{self, PlannedJob};
use crate::request::Job;
use crate::status::Status;

const FLOAT: f64 = 4.0;
/// The program, ONNX Runtime and the tokenizer.
const BASE_MEMORY: f64 = 150e6;

/// The jobs of a batch with what each will need.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// In the order they would run.
    pub jobs: Vec<EstimatedJob>,
}

/// A job with what it will need.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EstimatedJob {
    /// The job and its folder.
    #[serde(flatten)]
    pub planned: PlannedJob,
    /// `None` if the job cannot run, or its model's shape is in a graph that is not downloaded.
    pub estimate: Option<Estimate>,
    /// Why the job cannot run.
    pub error: Option<String>,
    /// The code that `error` would make the job exit with, or else 0.
    pub exit_code: u8,
}

/// A job's disk and memory, foreseen from its model's shape.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The quantized model.
    pub output_bytes: u64,
    /// Files beside the output, while the job runs.
    pub scratch_bytes: u64,
    /// The peak of memory.
    pub memory_bytes: u64,
}

/// An error's message and exit code, which the jobs that share its cause each get.
type Failure = (String, u8);

fn describe_failure(error: anyhow::Error) -> Failure {
    let error = Error::from(error);
    (error.to_string(), error.status() as u8)
}

impl DryRun {
    /// The status that running the jobs would end with, apart from their gates.
    pub fn status(&self) -> Status {
        Status::find_worst(self.jobs.iter().map(|job| job.exit_code))
    }

    pub(crate) fn of(jobs: &[PlannedJob], context: &Context) -> Self {
        let (mut models, mut draws) = (HashMap::new(), HashMap::new());
        let mut estimate_job = |job: &Job| -> Result<Option<Estimate>, Failure> {
            let model_key = (job.model.clone(), job.base.clone(), job.as_embedder);
            let model = models
                .entry(model_key.clone())
                .or_insert_with(|| InspectedModel::read(job, context).map_err(describe_failure));
            let model = model.as_ref().map_err(Clone::clone)?;
            let data_key =
                (model_key, job.stats.clone(), json!([job.calibration, job.gate]).to_string());
            let tokens = draws.entry(data_key).or_insert_with(|| {
                Ok(Tokens::count(job, model.read_data(job, context).map_err(describe_failure)?))
            });
            let tokens = tokens.as_ref().map_err(Failure::clone)?;
            model.check_settings(job).map_err(describe_failure)?;
            Ok(model.dimensions.map(|dimensions| Estimate::of(job, &dimensions, tokens)))
        };
        let estimated = jobs.iter().cloned().map(|planned| match estimate_job(&planned.job) {
            Ok(estimate) => EstimatedJob { planned, estimate, error: None, exit_code: 0 },
            Err((error, exit_code)) => {
                EstimatedJob { planned, estimate: None, error: Some(error), exit_code }
            }
        });
        Self { jobs: estimated.collect() }
    }
}

/// How much text a job runs its model on.
struct Tokens {
    calibration: f64,
    longest_sample: usize,
    gate: f64,
}

impl Tokens {
    /// Rows may be short or few, so the samples are drawn. Where they cannot be, as before a data
    /// set is downloaded, these are the most that the job allows.
    fn count(job: &Job, drawn: Option<Drawn>) -> Self {
        let count = |windows: &[Vec<u32>]| windows.iter().map(Vec::len).sum::<usize>() as f64;
        match drawn {
            Some(drawn) => Self {
                calibration: count(&drawn.samples),
                longest_sample: drawn.samples.iter().map(Vec::len).max().unwrap_or(0),
                gate: drawn.gate.iter().map(|text| count(&text.windows)).sum::<f64>()
                    + drawn.long_window.len() as f64,
            },
            None => Self {
                calibration: job.calibration.samples as f64 * job.calibration.max_tokens as f64,
                longest_sample: job.calibration.max_tokens,
                gate: job.gate.tokens as f64 + job.gate.long_window as f64,
            },
        }
    }
}

impl Estimate {
    fn of(job: &Job, model: &Dimensions, tokens: &Tokens) -> Self {
        let [hidden, vocabulary, widest] =
            [model.hidden, model.vocabulary, model.widest].map(|size| size as f64);
        let (float, table) = (FLOAT * model.parameters, hidden * vocabulary);
        let output = match job.quantization.preset {
            Preset::W4 => 0.62 * model.parameters + 0.5 * table,
            Preset::W8 => 1.1 * model.parameters,
            _ => 1.06 * model.parameters,
        };
        let activations = FLOAT * tokens.calibration * (5.0 * hidden + widest);
        let held = activations.min(ortq_calibrate::activation_memory().unwrap_or(0) as f64);
        let logits = |tokens: usize| FLOAT * vocabulary * tokens as f64;
        let runs_float = pipeline::reason_to_skip_float(&job.compare, float as u64).is_none();
        // One that is not saved for its trial is in memory twice as it loads.
        let (saved_float, loaded_float) = match runs_float {
            true if float as u64 <= pipeline::LARGEST_UNSAVED_BYTES => (0.0, 2.0 * float),
            true => (float, float),
            false => (0.0, 0.0),
        };

        // Transformed weights and each site's candidates stay on disk. Beside them lie the spilled
        // activations of one block or, at the end, copies of the table.
        let (kept, table_copies, sample_logits) = match job.quantization.preset {
            Preset::Minmax => (output, 1.0, 0.0),
            Preset::W8 | Preset::W4 => (float + 1.4 * output, 3.0, logits(tokens.longest_sample)),
            _ => (float + 2.75 * output, 3.0, logits(tokens.longest_sample)),
        };
        let quantizing = kept + (activations - held).max(table_copies * FLOAT * table);
        let gating = 2.0 * output + FLOAT * hidden * tokens.gate;
        let scratch = quantizing.max(gating).max(output + saved_float);
        let fitting =
            (FLOAT * (4.0 * table).max(5.0 * widest * widest)).max(3.0 * sample_logits) + held;
        let verifying = 1.3 * output + FLOAT * table + 3.0 * logits(job.gate.long_window.max(512));
        let memory = BASE_MEMORY + fitting.max(verifying).max(loaded_float + 2.0 * FLOAT * table);
        Self {
            output_bytes: output as u64,
            scratch_bytes: scratch as u64,
            memory_bytes: memory as u64,
        }
    }
}
