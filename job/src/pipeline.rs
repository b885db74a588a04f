//! A job from start to end: read the model, quantize it, write it, judge the written file, and
//! publish the folder.
//!
//! Stages hand each other files and token ids, and each frees its model or session before the
//! next starts, so the peak of memory is that of the largest stage. Only a small model's float pass
//! for the gate runs beside the quantizer.

mod drawing;
mod inputs;
mod measure;
mod order;
mod provenance;
mod quantizing;
mod stages;
mod stopwatch;

use std::path::{Path, PathBuf};

use anyhow::Result;
use ortq_quantize::Summary;

pub use self::drawing::{draw, verification_text};
pub use self::inputs::{Inputs, Located};
pub use self::measure::{LARGEST_UNSAVED_BYTES, reason_to_skip_float};
use self::measure::{Measured, Reference};
pub use self::order::{Order, PlannedJob};
use self::stopwatch::Stopwatch;
use crate::context::Context;
use crate::environment::{Environment, peak_memory_bytes};
use crate::error::Error;
use crate::output::{self, Staging};
use crate::report::{self, CalibrationSize, REPORT_FILE, Report};
use crate::request::{Job, JobFile};
use crate::status::Status;
use crate::{files, html, model_card, redaction};

/// What came of a job that gave a model, good or bad.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Where the model is: the folder asked for, or `FOLDER.failed` if it missed its gate.
    pub folder: PathBuf,
    /// What its `report.json` holds, which quotes none of the user's rows.
    pub report: Report,
    /// A private copy of the report with excerpts of those rows, if there are any and the stage
    /// cache is on. `None` if the result was `up_to_date`.
    pub excerpts_file: Option<PathBuf>,
    /// Whether the result was already there, so that nothing was done.
    pub up_to_date: bool,
    /// The report with its excerpts, which `Display` shows.
    pub(crate) unredacted: Option<Box<Report>>,
}

impl Outcome {
    /// Whether the model passed its quality gate.
    pub fn passed(&self) -> bool {
        self.report.passed
    }

    /// The status that a command ends with for this outcome.
    pub fn status(&self) -> Status {
        Status::of_gate(self.passed())
    }
}

/// Quantizes the job's model into the folder `output`, and checks it against the float model.
///
/// A model that misses its quality gate is no error: see [`Outcome::passed`]. The folder appears
/// whole or not at all, and replaces only what ortq itself wrote.
pub fn quantize(job: &Job, output: impl AsRef<Path>, context: &Context) -> Result<Outcome, Error> {
    let (job, cache) = (&job.checked()?, &context.stage_cache()?);
    let order = Order { job, output: output.as_ref(), later: &[], cache };
    let outcome = context.perform(|| run(&order, context));
    cache.trim();
    outcome
}

/// Passes if a job could publish to `output`, whichever way its gate goes.
pub fn check_output(output: &Path) -> Result<()> {
    output::check_replaceable(output)?;
    output::check_replaceable(&output::failed(output))
}

pub fn run(order: &Order, context: &Context) -> Result<Outcome> {
    let mut job = order.job.clone();
    // In the job itself, so that the result records it.
    job.base = job.base.or(context.base().map(str::to_owned));
    let order = &Order { job: &job, ..*order };
    let Order { job, output, cache, .. } = *order;
    check_output(output)?;
    let mut staging = Staging::begin(output, &context.progress)?;
    let mut stopwatch = Stopwatch::start();
    let located = Located::find(job, cache, context)?;
    located.source.folders().into_iter().try_for_each(|folder| staging.protect(folder))?;
    if let Some(folder) = located.stages.current_output(job, output) {
        let report = Report::open(&folder)?;
        return Ok(Outcome {
            report,
            folder,
            excerpts_file: None,
            up_to_date: true,
            unredacted: None,
        });
    }
    located.stages.data_files.iter().try_for_each(|file| staging.protect(file))?;
    staging.made_from = Some(located.stages.output_key(job));
    let (folder, scratch) = (staging.folder(), staging.scratch());
    let job = &job.for_task(located.stages.task);
    let inputs = located.read(&scratch, context)?;
    stopwatch.lap(|seconds| &mut seconds.read);

    let mut report = inputs.with_workspace(job.provider, &scratch, context, |workspace| {
        let quantize = || quantizing::run(order, &inputs, &folder, workspace, &context.progress);
        let (summary, reference) = Reference::beside(&inputs, workspace, quantize);
        let summary = summary?;
        stopwatch.lap(|seconds| &mut seconds.quantize);
        let graph = folder.join(ortq_export::GRAPH_FILE);
        let measured = measure::run(job, (&inputs, reference), &graph, workspace, &mut stopwatch)?;
        let environment = Environment::new(workspace.runtime, job.provider, workspace.threads);
        Ok(report(job, &inputs, summary, measured, environment, stopwatch))
    })?;
    forget_local_paths(&mut report, job, staging.destination());
    report.job = inputs.pinned.for_task(inputs.stages.task).stored_in(staging.destination(), cache);
    context.progress.stage("publishing");
    let job_file = JobFile::write(&report.job)?;
    files::write(&folder.join("job.yaml"), &job_file)?;
    let redacted = redaction::redact_report(&report);
    let stored = redacted.as_ref().unwrap_or(&report);
    files::write(&folder.join("report.html"), &html::job(stored, &job_file)?)?;
    model_card::write(stored, &inputs.source, &folder)?;
    files::write(&folder.join(REPORT_FILE), &files::json_text(stored)?)?;
    let folder = if report.passed { staging.publish()? } else { staging.publish_failed()? };
    let (report, unredacted) = match redacted {
        Some(redacted) => (redacted, Some(Box::new(report))),
        None => (report, None),
    };
    let save = |report| redaction::save_excerpts(report, &folder, cache, &context.progress);
    let excerpts_file = unredacted.as_ref().and_then(save);
    Ok(Outcome { folder, report, excerpts_file, up_to_date: false, unredacted })
}

fn report(
    job: &Job,
    inputs: &Inputs,
    summary: Summary,
    measured: Measured,
    environment: Environment,
    stopwatch: Stopwatch,
) -> Report {
    let Measured { gate, kernels, float, quantized, warnings } = measured;
    let verification = &gate.verification;
    Report {
        version: report::VERSION,
        passed: gate.failures.is_empty(),
        model: job.model.clone(),
        preset: job.quantization.preset,
        target: job.quantization.target,
        kl: verification.prompt.kl,
        same_top: verification.prompt.same_top,
        ppl_ratio: verification.prompt.ppl_ratio,
        bytes: quantized.bytes,
        static_share: summary.static_share,
        excluded: summary.excluded.clone(),
        warnings: [inputs.warnings.as_slice(), &summary.warnings, &warnings].concat(),
        gate,
        kernels,
        prompt: job.compare.prompt.clone(),
        float,
        quantized,
        calibration: CalibrationSize {
            samples: inputs.samples.len(),
            tokens: inputs.samples.iter().map(Vec::len).sum(),
        },
        job: job.clone(),
        environment,
        cached_stages: inputs.stages.served(),
        seconds: stopwatch.finish(),
        peak_memory_bytes: peak_memory_bytes(),
        quantization: summary,
    }
}

/// `output` is real and absolute.
fn forget_local_paths(report: &mut Report, job: &Job, output: &Path) {
    let folders = job.local_folders(output);
    let sources = report.gate.verification.sources.iter_mut().map(|one| &mut one.source);
    let sources = sources.chain(report.gate.worst_tokens.iter_mut().map(|one| &mut one.source));
    let sources = sources.chain(report.gate.follow_up.iter_mut().map(|pass| &mut pass.source));
    let texts = sources.chain(&mut report.warnings).chain(&mut report.gate.failures);
    texts.chain([&mut report.model]).for_each(|text| folders.cut_from(text));
}
