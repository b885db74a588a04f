//! An encoder's quality gate and timings.

use std::path::Path;

use anyhow::Result;
use ortq_calibrate::Workspace;
use ortq_evaluate::task::answer_by_encoder;
use ortq_evaluate::{EncoderTrial, EncoderWorkload, Kernels, time_encoder};
use ortq_graph::Model;
use ortq_runtime::{Encoder, EncoderTask, SessionOptions, optimized_nodes};

use super::trials::{reason_to_skip_float, speed_warnings};
use super::{Measured, float_graph, size_with_weights};
use crate::pipeline::inputs::Inputs;
use crate::pipeline::stopwatch::Stopwatch;
use crate::report::{GateResult, Trial};
use crate::request::Job;

const LONG_TEXT: &str = "one long text";
/// A job's timing is a first look. `ortq bench` takes the full batch.
const TIMED_TEXTS: usize = 8;

pub fn run(
    job: &Job,
    (inputs, task): (&Inputs, EncoderTask),
    graph: &Path,
    workspace: &Workspace,
    stopwatch: &mut Stopwatch,
) -> Result<Measured> {
    let Workspace { runtime, provider, threads, progress, scratch, .. } = *workspace;
    let text = &inputs.verification;
    let sequences = text.sequences();
    let reference =
        ortq_calibrate::reference_logits(&inputs.source.load()?, &sequences, workspace)?;
    let reference = (0..sequences.len()).map(|index| reference.window(index));
    let sources =
        text.windows.iter().map(|(source, _)| source.clone()).chain([LONG_TEXT.to_owned()]);
    let reference = reference.collect::<Result<_, _>>()?;
    let trial = EncoderTrial::new(task, sources.zip(sequences.clone()).collect(), reference)?;
    stopwatch.lap(|seconds| &mut seconds.reference);

    progress("counting kernels", 0, 0);
    let options = SessionOptions { threads, provider, ..SessionOptions::default() };
    let kernels = Kernels::count(
        &Model::load(graph)?.graph,
        &optimized_nodes(runtime, graph, &options, scratch)?,
    );
    // The gate judges the file as any client runs it, and then as ortq does.
    let stock = SessionOptions { stock_kernels: true, ..options.clone() };
    let verifying = |done, total| progress("verifying", done, total);
    let (mut score, verification) =
        trial.score(&mut Encoder::open(runtime, graph, &stock)?, &verifying)?;
    progress("checking ortq's kernels", 0, 0);
    let mut encoder = Encoder::open(runtime, graph, &options)?;
    score.own_kernels_error = Some(trial.error(&mut encoder)?);
    stopwatch.lap(|seconds| &mut seconds.verify);

    let mut workload = EncoderWorkload::default();
    workload.texts = TIMED_TEXTS;
    let mut quantized = Trial { bytes: size_with_weights(graph)?, ..Trial::default() };
    let mut float = Trial { bytes: inputs.float_bytes, ..Trial::default() };
    if job.compare.speed {
        progress("timing the models", 0, 0);
        quantized.encoder_speed = Some(time_encoder(&mut encoder, workload)?);
        drop(encoder);
        float.skipped = reason_to_skip_float(&job.compare, inputs.float_bytes).map(str::to_owned);
        if float.skipped.is_none() {
            let graph = float_graph(inputs, workspace)?;
            float.encoder_speed =
                Some(time_encoder(&mut Encoder::open(runtime, graph, &options)?, workload)?);
        }
    }
    stopwatch.lap(|seconds| &mut seconds.compare);

    let open = |graph: &Path| Ok(Encoder::open(runtime, graph, &options)?);
    let open_float = || open(&float_graph(inputs, workspace)?);
    let task = super::task::score(
        (job, inputs, workspace),
        answer_by_encoder,
        || open(graph),
        open_float,
    )?;
    stopwatch.lap(|seconds| &mut seconds.verify);

    let gate = GateResult {
        max_kl: job.max_kl(),
        max_token_kl: None,
        failures: score.failures(job.max_kl()),
        verification,
        rare_inputs: Vec::new(),
        own_kernels: Vec::new(),
        worst_tokens: Vec::new(),
        follow_up: None,
        encoder: Some(score),
        task,
    };
    let warnings = speed_warnings(kernels, &float, &quantized).collect();
    Ok(Measured { gate, kernels, float, quantized, warnings })
}
