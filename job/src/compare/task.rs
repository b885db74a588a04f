//! Every model's attempts at the user's rows, on the kernels that any client gets.

use anyhow::{Context as _, Result};
use ortq_evaluate::task::{Row, TaskScore, answer_by_encoder, answer_by_generator};
use ortq_runtime::{Encoder, Generator, Provider, SessionOptions};

use super::report::CompareReport;
use super::request::Compare;
use crate::context::Context;
use crate::runnable::Runnable;

pub fn add_scores(
    report: &mut CompareReport,
    (request, rows): (&Compare, &[Row]),
    (float, quantized): (&Runnable, &[Runnable]),
    context: &Context,
) -> Result<()> {
    let runtime = context.runtime(request.provider)?;
    let is_of_encoders = report.candidates.iter().any(|one| one.encoder.is_some());
    let attempts = |name: &str, model: &Runnable, provider| {
        let stage = format!("running the task on {name}");
        let progress = |done, total| context.progress.update(&stage, done, total);
        let options = SessionOptions { provider, stock_kernels: true, ..context.session_options() };
        let attempts = match is_of_encoders {
            true => answer_by_encoder(
                &mut Encoder::open(&runtime, &model.onnx, &options)?,
                rows,
                &progress,
            ),
            false => answer_by_generator(
                &mut Generator::open(&runtime, &model.onnx, &options)?,
                rows,
                &progress,
            ),
        };
        attempts.with_context(|| format!("cannot run the task on {name}"))
    };
    let expected = attempts("the float model", float, Provider::Cpu)?;
    for (candidate, model) in report.candidates.iter_mut().zip(quantized) {
        let own = attempts(&candidate.own.model, model, request.provider)?;
        let score = TaskScore::new(rows, &expected, &own, request.max_task_drop);
        report
            .warnings
            .extend(score.warning().map(|text| format!("{}: {text}", candidate.own.model)));
        candidate.failures.extend(score.failure());
        report.passed &= candidate.failures.is_empty();
        candidate.task = Some(score);
    }
    Ok(())
}
