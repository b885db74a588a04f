//! Everything that is measured on the written file, and on the float model beside it.
//!
//! Each session is closed before the next one opens, so no model is ever in memory twice.

mod clipping;
mod encoder;
mod follow_up;
mod gate;
mod reference;
mod tail;
mod task;
mod trials;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ortq_calibrate::{Workspace, release_freed_memory};
use ortq_evaluate::task::answer_by_generator;
use ortq_evaluate::{Fingerprint, Kernels, SourceLimit};
use ortq_runtime::{Decoder, Generator, SessionOptions};

use self::gate::Gate;
pub use self::reference::Reference;
pub use self::trials::reason_to_skip_float;
use self::trials::{Side, Trials, speed_warnings};
use super::inputs::Inputs;
use super::stopwatch::Stopwatch;
use crate::report::{GateResult, Trial};
use crate::request::Job;

/// A float model that is loaded from memory is there twice for a moment, so a larger one is saved first.
pub const LARGEST_UNSAVED_BYTES: u64 = 256_000_000;

pub struct Measured {
    pub gate: GateResult,
    pub kernels: Kernels,
    pub float: Trial,
    pub quantized: Trial,
    pub warnings: Vec<String>,
}

pub fn run(
    job: &Job,
    (inputs, reference): (&Inputs, Option<Reference>),
    graph: &Path,
    workspace: &Workspace,
    stopwatch: &mut Stopwatch,
) -> Result<Measured> {
    let mut measured = match inputs.stages.task {
        Some(task) => encoder::run(job, (inputs, task), graph, workspace, stopwatch)?,
        None => of_decoder(job, (inputs, reference), graph, workspace, stopwatch)?,
    };
    // A pass that is over the limit as a whole needs no failure for each of its sources.
    if measured.gate.failures.is_empty() {
        let GateResult { max_kl, encoder, verification, .. } = &measured.gate;
        let limit = SourceLimit::new(*max_kl, encoder.as_ref().map(|score| &*score.measure));
        let sources = verification.sources.iter();
        let verdict = limit.judge(sources.map(|scored| (&*scored.source, &scored.divergence)));
        measured.gate.failures = verdict.failures;
        measured.warnings.extend(verdict.warnings);
    }
    if let Some(score) = &measured.gate.task {
        measured.gate.failures.extend(score.failure());
        measured.warnings.extend(score.warning());
    }
    Ok(measured)
}

fn of_decoder<'a>(
    job: &'a Job,
    (inputs, reference): (&'a Inputs, Option<Reference<'a>>),
    graph: &Path,
    workspace: &Workspace,
    stopwatch: &mut Stopwatch,
) -> Result<Measured> {
    let Workspace { runtime, provider, threads, progress, .. } = *workspace;
    let Reference { texts, pass } =
        reference.map_or_else(|| Reference::start(inputs, workspace), Ok)?;
    let (sequences, reference) = (texts.sequences(), pass.finish(workspace)?);
    stopwatch.lap(|seconds| &mut seconds.reference);

    // The graph is in the job's work directory, and the job fails if its source changes.
    let options =
        SessionOptions { threads, provider, map_weights_in_place: true, ..Default::default() };
    let (mut gate, kernels) =
        Gate::on_stock_kernels(job, texts, reference, (graph, &options), workspace)?;
    release_freed_memory();
    progress("checking ortq's kernels", 0, 0);
    let mut generator = Generator::open(runtime, graph, &options)?;
    gate.on_own_kernels(generator.decoder_mut())?;
    stopwatch.lap(|seconds| &mut seconds.verify);

    let (failures, warnings) = (Vec::new(), Vec::new());
    let mut trials =
        Trials { settings: &job.compare, tokens: sequences.concat(), failures, warnings };
    progress("recording the fingerprint", 0, 0);
    match Fingerprint::record(&mut generator, runtime, options.provider) {
        Ok(fingerprint) => fingerprint.save(&generator.decoder_mut().files().folder)?,
        Err(error) => trials.warnings.push(format!("no fingerprint was recorded: {error}")),
    }
    stopwatch.lap(|seconds| &mut seconds.fingerprint);

    progress("trying the quantized model", 0, 0);
    let quantized =
        Trial { bytes: size_with_weights(graph)?, ..trials.run(Side::Quantized, generator)? };
    let float = match reason_to_skip_float(&job.compare, inputs.float_bytes) {
        Some(reason) => Trial { skipped: Some(reason.to_owned()), ..Trial::default() },
        None => {
            release_freed_memory();
            progress("trying the float model", 0, 0);
            trials.run(Side::Float, open_float(inputs, &options, workspace)?)?
        }
    };
    let float = Trial { bytes: inputs.float_bytes, ..float };
    stopwatch.lap(|seconds| &mut seconds.compare);

    let (mut gate, near_limit) = gate.judge(inputs, (graph, &options), workspace)?;
    let open = || Ok(Generator::open(runtime, graph, &options)?);
    let open_float = || open_float(inputs, &options, workspace);
    gate.task = task::score((job, inputs, workspace), answer_by_generator, open, open_float)?;
    stopwatch.lap(|seconds| &mut seconds.verify);
    let Trials { failures, mut warnings, .. } = trials;
    gate.failures.extend(failures);
    warnings.extend(near_limit.into_iter().chain(speed_warnings(kernels, &float, &quantized)));
    Ok(Measured { gate, kernels, float, quantized, warnings })
}

fn open_float(
    inputs: &Inputs,
    options: &SessionOptions,
    workspace: &Workspace,
) -> Result<Generator> {
    let (source, runtime) = (&inputs.source, workspace.runtime);
    let decoder = match &source.onnx {
        None if inputs.float_bytes <= LARGEST_UNSAVED_BYTES => {
            Decoder::from_model(runtime, &source.load()?, &source.folder, options)?
        }
        _ => Decoder::open(runtime, float_graph(inputs, workspace)?, options)?,
    };
    Ok(Generator::new(decoder)?)
}

/// The float model as a file. A checkpoint is saved the first time.
fn float_graph(Inputs { source, .. }: &Inputs, workspace: &Workspace) -> Result<PathBuf> {
    let folder = workspace.scratch.join("float");
    match source.onnx.clone().unwrap_or_else(|| folder.join(ortq_export::GRAPH_FILE)) {
        graph if graph.exists() => Ok(graph),
        _ => Ok(ortq_export::write_folder(&source.folder, &source.load()?, &folder)?),
    }
}

/// The graph is alone in its folder with its weights.
fn size_with_weights(graph: &Path) -> Result<u64> {
    let folder = graph.parent().unwrap_or(graph);
    let sizes = |entries: fs::ReadDir| entries.map(|entry| Ok(entry?.metadata()?.len())).sum();
    fs::read_dir(folder)
        .and_then(sizes)
        .with_context(|| format!("cannot read {}", folder.display()))
}
