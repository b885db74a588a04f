//! The gate's task: both models' attempts at the user's rows.

use std::fs;

use anyhow::Result;
use ortq_calibrate::{Workspace, release_freed_memory};
use ortq_evaluate::Error;
use ortq_evaluate::task::{Attempt, Row, TaskScore};

use crate::files;
use crate::pipeline::inputs::Inputs;
use crate::request::Job;

const STAGE: &str = "task";
const FILE: &str = "attempts.json";

type Answer<M> = fn(&mut M, &[Row], &dyn Fn(usize, usize)) -> Result<Vec<Attempt>, Error>;

/// `None` if the job has no task. The float model's attempts are cached, since a sweep shares them.
pub fn score<M>(
    (job, inputs, workspace): (&Job, &Inputs, &Workspace),
    answer: Answer<M>,
    open_quantized: impl FnOnce() -> Result<M>,
    open_float: impl FnOnce() -> Result<M>,
) -> Result<Option<TaskScore>> {
    let (rows, stages) = (&inputs.task_rows, &inputs.stages);
    let Some(file) = &job.gate.task else { return Ok(None) };
    let attempts = |side: &str, mut model: M| {
        let stage = format!("running the task on the {side} model");
        answer(&mut model, rows, &|done, total| (workspace.progress)(&stage, done, total))
    };
    let quantized = attempts("quantized", open_quantized()?)?;
    release_freed_memory();
    let (key, folder) = (stages.task_key(job), workspace.scratch.join(STAGE));
    if !stages.fetch(STAGE, &key, &folder) {
        let float = attempts("float", open_float()?)?;
        files::create_folder(&folder)?;
        files::write(&folder.join(FILE), &serde_json::to_string(&float)?)?;
        stages.store(STAGE, &key, &file.to_string_lossy(), &folder)?;
    }
    let float: Vec<Attempt> = serde_json::from_slice(&fs::read(folder.join(FILE))?)?;
    Ok(Some(TaskScore::new(rows, &float, &quantized, job.gate.max_task_drop)))
}
