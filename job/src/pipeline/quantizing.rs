//! The quantize stage: from the cache, or else made together with the later jobs of a sweep.
//!
//! A model's activations are far too large to keep. So jobs that calibrate on the same ones are
//! fitted in one pass, and each later job then finds its model in the cache.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result};
use ortq_calibrate::Workspace;
use ortq_quantize::{Quantized, Summary, quantize_resumable};

use super::inputs::Inputs;
use super::order::Order;
use super::stages::{BLOCKS, QUANTIZE};
use crate::progress::Progress;
use crate::request::Job;
use crate::{digest, files};

const SUMMARY_FILE: &str = "quantization.json";
/// Each job of a pass needs scratch files of about the float weights' size.
const SHARED_PASS_BYTES: u64 = 16_000_000_000;
/// Each also holds a graph in memory.
const MOST_IN_A_PASS: u64 = 16;

/// Writes the quantized model with its companion files into the empty `folder`.
pub fn run(
    order: &Order,
    inputs: &Inputs,
    folder: &Path,
    workspace: &Workspace,
    progress: &Progress,
) -> Result<Summary> {
    let key = inputs.stages.quantize_key(order.job, &inputs.samples);
    let summary_file = folder.join(SUMMARY_FILE);
    if inputs.stages.fetch(QUANTIZE, &key, folder) {
        let summary = serde_json::from_slice(&fs::read(&summary_file)?)?;
        fs::remove_file(summary_file)?;
        return Ok(summary);
    }

    let sharing = sharing_jobs(order, inputs, &key);
    if !sharing.is_empty() {
        progress.note(&format!("calibrating once for this job and {} more", sharing.len()));
    }
    let settings = |job: &Job| job.for_task(inputs.stages.task).quantization;
    let others: Vec<_> = sharing.iter().map(|(job, _)| settings(job)).collect();
    let others: Vec<_> = others.iter().collect();
    let (model, calibration) = (inputs.source.load()?, inputs.calibration());
    let keys: Vec<_> = [&key].into_iter().chain(sharing.iter().map(|(_, key)| key)).collect();
    let pass_key = digest::of_value(&serde_json::json!(keys));
    let checkpoints = inputs.stages.checkpoints(&pass_key, &label(order.job));
    let (own, kept) = (settings(order.job), checkpoints.as_deref());
    let mut results = quantize_resumable(model, &calibration, &own, &others, kept, workspace)?;

    let own = results.next().context("the quantizer gave no result")?.map_err(Into::into);
    let (summary, is_cached) =
        own.and_then(|own| write(own, order.job, &key, inputs, folder, progress))?;
    fs::remove_file(summary_file)?;
    // A job whose model fails here, or cannot be cached, makes it again in its own turn.
    let mut can_cache = is_cached;
    for (job, key) in &sharing {
        let Some(Ok(quantized)) = can_cache.then(|| results.next()).flatten() else { continue };
        let aside = workspace.scratch.join(key);
        can_cache = matches!(write(quantized, job, key, inputs, &aside, progress), Ok((_, true)));
        let _ = fs::remove_dir_all(aside);
    }
    inputs.stages.cache.remove(BLOCKS, &pass_key);
    Ok(summary)
}

fn label(job: &Job) -> String {
    format!("{}, {} for {}", job.model, job.quantization.preset, job.quantization.target)
}

/// Also says whether the cache took it.
fn write(
    Quantized { model, summary }: Quantized,
    job: &Job,
    key: &str,
    inputs: &Inputs,
    folder: &Path,
    progress: &Progress,
) -> Result<(Summary, bool)> {
    progress.stage("writing the model");
    files::create_folder(folder)?;
    ortq_export::write_folder(&inputs.source.folder, &model, folder)?;
    files::write(&folder.join(SUMMARY_FILE), &serde_json::to_string(&summary)?)?;
    Ok((summary, inputs.stages.store(QUANTIZE, key, &label(job), folder)?))
}

/// The later jobs that still need a model from the same activations, each with its key.
fn sharing_jobs<'a>(order: &Order<'a>, inputs: &Inputs, own_key: &str) -> Vec<(&'a Job, String)> {
    let (own, stages) = (order.job, &inputs.stages);
    let samples_key = stages.samples_key(own);
    // The samples were offered to the cache a moment ago; if it did not take them, it takes nothing.
    if stages.fresh || !stages.cache.holds(super::stages::SAMPLES, &samples_key) {
        return Vec::new();
    }
    let room = (SHARED_PASS_BYTES / inputs.float_bytes.max(1)).clamp(1, MOST_IN_A_PASS) - 1;
    let mut keys = HashSet::from([own_key.to_owned()]);
    let alike = order.later.iter().filter(|later| {
        let job = &later.job;
        (&job.model, &job.stats, job.provider) == (&own.model, &own.stats, own.provider)
            && job.base == own.base
            && job.quantization.calibrates_like(&own.quantization)
            && stages.samples_key(job) == samples_key
    });
    let unfinished =
        alike.filter(|later| stages.current_output(&later.job, &later.output).is_none());
    let keyed =
        unfinished.map(|later| (&later.job, stages.quantize_key(&later.job, &inputs.samples)));
    let uncached =
        keyed.filter(|(_, key)| !stages.cache.holds(QUANTIZE, key) && keys.insert(key.clone()));
    uncached.take(room as usize).collect()
}
