//! Jobs, batches, comparisons and diagnoses. Each gives its report, and the command's text.

use std::path::PathBuf;

use ortq::{Batch, Compare, Doctor, Job, Outcome, Provider, Source};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::errors::parse;
use crate::host::Host;

#[derive(Deserialize)]
struct CompareRequest {
    float: String,
    quantized: Vec<String>,
    data: Option<Vec<Source>>,
    column: Option<String>,
    task: Option<PathBuf>,
    max_task_drop: Option<f64>,
    max_kl: Option<f64>,
    windows: std::num::NonZeroUsize,
    window_tokens: usize,
    prompts: Vec<String>,
    max_new_tokens: usize,
    speed: bool,
    provider: Provider,
}

#[derive(Deserialize)]
struct DoctorRequest {
    model: String,
    reference: Option<String>,
    prompts: Vec<String>,
    raw: bool,
    max_kl: Option<f64>,
    provider: Provider,
}

#[pyfunction]
pub fn quantize(
    py: Python,
    host: Host,
    keys: &str,
    output: PathBuf,
    fresh: bool,
) -> PyResult<String> {
    host.perform(py, |context| {
        let job = Job::from_keys(&parse(keys)?, &[])?;
        Ok(describe(&ortq::quantize(&job, output, &context.with_fresh(fresh))?).to_string())
    })
}

#[pyfunction]
pub fn run(
    py: Python,
    host: Host,
    file: PathBuf,
    output: Option<PathBuf>,
    only: Vec<String>,
    fresh: bool,
) -> PyResult<String> {
    host.perform(py, |context| {
        let (batch, mut outcomes) =
            (Batch::read(file, output.as_deref())?.select(&only, None)?, json!({}));
        let ran = batch.run(&context.with_fresh(fresh), |planned, result| {
            result.iter().for_each(|outcome| outcomes[&planned.name] = describe(outcome));
        })?;
        ran.summary_error.map_or(Ok(()), Err)?;
        let (passed, text) = (ran.status == ortq::Status::Good, ran.summary.to_string());
        Ok(json!({"passed": passed, "report": ran.summary, "text": text, "outcomes": outcomes})
            .to_string())
    })
}

#[pyfunction]
pub fn compare(py: Python, host: Host, request: &str, output: PathBuf) -> PyResult<String> {
    host.perform(py, |context| {
        let request: CompareRequest = parse(request)?;
        let mut compare = Compare::new(request.float, request.quantized);
        compare.data = request.data.unwrap_or(compare.data);
        (compare.column, compare.max_kl) = (request.column, request.max_kl);
        (compare.task, compare.max_task_drop) = (request.task, request.max_task_drop);
        (compare.windows, compare.window_tokens) = (request.windows.get(), request.window_tokens);
        (compare.prompts, compare.max_new_tokens) = (request.prompts, request.max_new_tokens);
        (compare.speed, compare.provider) = (request.speed, request.provider);
        let report = compare.run(output, &context)?;
        Ok(json!({"passed": report.passed, "text": report.to_string(), "report": as_written(&report)})
            .to_string())
    })
}

#[pyfunction]
pub fn doctor(py: Python, host: Host, request: &str) -> PyResult<String> {
    host.perform(py, |context| {
        let request: DoctorRequest = parse(request)?;
        let mut doctor = Doctor::new(request.model);
        (doctor.reference, doctor.max_kl) = (request.reference, request.max_kl);
        (doctor.prompts, doctor.raw, doctor.provider) =
            (request.prompts, request.raw, request.provider);
        let report = doctor.run(&context)?;
        Ok(json!({"passed": report.healthy, "text": report.to_string(), "report": as_written(&report)})
            .to_string())
    })
}

fn describe(outcome: &Outcome) -> Value {
    json!({
        "passed": outcome.passed(),
        "report": as_written(&outcome.report),
        "text": outcome.to_string(),
        "folder": outcome.folder.to_string_lossy(),
        "excerpts_file": outcome.excerpts_file.as_ref().map(|file| file.to_string_lossy()),
        "up_to_date": outcome.up_to_date,
    })
}

/// By way of its text, so that a 32-bit float keeps the digits that it has in the file.
fn as_written(report: &impl Serialize) -> Value {
    serde_json::to_string(report).and_then(|text| serde_json::from_str(&text)).unwrap_or_default()
}
