//! Quantized models, made by any tool, beside their float model.

mod contest;
mod encoders;
mod report;
mod request;
mod task;

use std::path::Path;

use anyhow::bail;
use ortq_evaluate::SourceLimit;
use ortq_runtime::EncoderTask;

use self::contest::Contest;
pub use self::report::{Candidate, CompareReport, Contender, Footprint};
pub use self::request::Compare;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::local_paths::LocalFolders;
use crate::output::Staging;
use crate::report::REPORT_FILE;
use crate::request::recognize_dataset;
use crate::runnable::Runnable;
use crate::{files, html, hub, redaction};

impl Compare {
    /// Measures the models, and writes `report.html` and `report.json` into the folder `output`.
    /// A model over `max_kl` is no error: see [`CompareReport::passed`].
    pub fn run(&self, output: impl AsRef<Path>, context: &Context) -> Result<CompareReport> {
        let (mut request, output) = (self.clone(), output.as_ref());
        context.perform(|| {
            crate::task::check_limit(request.task.as_deref(), request.max_task_drop)
                .map_err(|problem| Error::usage(format!("--max-task-drop {problem}")))?;
            if output.join("onnx").exists() {
                let output = output.display();
                bail!(Error::usage(format!(
                    "{output} holds a model; choose another folder for the report"
                )));
            }
            let staging = Staging::begin(output, &context.progress)?;
            let float = Runnable::find(&request.float, context)?;
            let quantized = request.quantized.iter().map(|name| Runnable::find(name, context));
            let quantized = quantized.collect::<Result<Vec<_>>>()?;
            quantized
                .iter()
                .chain([&float])
                .try_for_each(|model| staging.protect(&model.folder))?;
            for source in &mut request.data {
                recognize_dataset(source, Path::new(""));
                hub::fetch_dataset(source, &context.progress)?;
                source.files()?.iter().try_for_each(|file| staging.protect(file))?;
            }

            let kind = EncoderTask::of_model(&float.onnx)?;
            let read_task = |file: &Path| {
                staging.protect(file).and_then(|()| crate::task::read(file, &float.folder, kind))
            };
            let task = request.task.as_deref().map(read_task).transpose()?;
            let mut report = match kind {
                Some(_) => encoders::run(&request, &float, &quantized, context)?,
                None => Contest::new(&request, context, &float)?.run(&float, &quantized)?,
            };
            request.judge_sources(&mut report);
            if let Some((rows, warnings)) = task {
                report.warnings.extend(warnings);
                task::add_scores(&mut report, (&request, &rows), (&float, &quantized), context)?;
            }
            let has_user_text = request.data.iter().any(|source| !source.is_builtin());
            let redacted = redaction::redact_comparison(&report, has_user_text);
            let stored = request.without_folders(redacted.as_ref().unwrap_or(&report).clone());
            files::write(&staging.folder().join(REPORT_FILE), &files::json_text(&stored)?)?;
            files::write(&staging.folder().join("report.html"), &html::comparison(&stored)?)?;
            let (cache, directory) = (context.stage_cache()?, staging.publish()?);
            if redacted.is_some() {
                redaction::save_excerpts(&report, &directory, &cache, &context.progress);
            }
            Ok(report)
        })
    }

    /// Holds each source to `max_kl`, for the candidates whose mean over all sources is within it.
    fn judge_sources(&self, report: &mut CompareReport) {
        let Some(max_kl) = self.max_kl else { return };
        for candidate in report.candidates.iter_mut().filter(|model| model.failures.is_empty()) {
            let metric = candidate.encoder.as_ref().map(|score| &*score.measure);
            let sources = candidate.comparison.sources.iter();
            let verdict = SourceLimit::new(max_kl, metric)
                .judge(sources.map(|scored| (&*scored.source, &scored.prompt)));
            let model = &candidate.own.model;
            report.warnings.extend(verdict.warnings.iter().map(|text| format!("{model}: {text}")));
            report.passed &= verdict.failures.is_empty();
            candidate.failures = verdict.failures;
        }
    }

    fn without_folders(&self, mut report: CompareReport) -> CompareReport {
        let task = self.task.iter().map(|file| file.to_string_lossy().into_owned());
        let models = self.quantized.iter().chain([&self.float]).cloned().chain(task);
        let folders = LocalFolders::of(models.chain(self.data.iter().map(ToString::to_string)));
        let of_candidates = report.candidates.iter_mut().flat_map(|one| {
            let sources = one.comparison.sources.iter_mut().map(|source| &mut source.source);
            sources.chain(&mut one.failures).chain([&mut one.own.model])
        });
        let texts = of_candidates.chain(&mut report.warnings).chain([&mut report.float.model]);
        texts.for_each(|text| folders.cut_from(text));
        report
    }
}
