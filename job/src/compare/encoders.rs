//! Scoring and timing each encoder in turn.

use anyhow::{Context as _, Result};
use ortq_calibrate::{CalibrationSettings, scoring_texts};
use ortq_evaluate::{EncoderTrial, check_same_tokens};
use ortq_runtime::{Encoder, Provider, SessionOptions};

use super::report::{Candidate, CompareReport, Contender, VERSION};
use super::request::Compare;
use crate::bench::{Round, Workload};
use crate::context::Context;
use crate::environment::Environment;
use crate::runnable::Runnable;

/// As many tokens are scored as the request's windows would hold, in texts of varied length.
pub fn run(
    request: &Compare,
    float: &Runnable,
    quantized: &[Runnable],
    context: &Context,
) -> Result<CompareReport> {
    let runtime = context.runtime(request.provider)?;
    let open = |model: &Runnable, provider| {
        let options = SessionOptions {
            provider,
            one_shot: true,
            stock_kernels: true,
            ..context.session_options()
        };
        Encoder::open(&runtime, &model.onnx, &options)
    };
    context.progress.stage("running the float model");
    let mut reference = open(float, Provider::Cpu)?;
    let settings = CalibrationSettings {
        data: request.data.clone(),
        samples: request.windows.saturating_mul(request.window_tokens) / 16 + 1,
        max_tokens: request.window_tokens,
        column: request.column.clone(),
        ..CalibrationSettings::default()
    };
    let tokens = request.windows.saturating_mul(request.window_tokens);
    let (sources, mut warnings) = scoring_texts(&settings, reference.framer(), tokens)?;
    let samples = sources
        .iter()
        .flat_map(|one| one.windows.iter().map(|ids| (one.source.clone(), ids.clone())));
    let samples: Vec<_> = samples.collect();
    let window_tokens = samples.iter().map(|(_, ids)| ids.len()).max().unwrap_or(0);
    let trial = EncoderTrial::of(&mut reference, samples)?;

    let mut contender = |name: &String, model: &Runnable| {
        let timed = request.speed.then(|| {
            context.progress.stage(&format!("timing {name}"));
            Round::apart(
                &model.onnx,
                &Workload { provider: request.provider, ..Workload::default() },
                context,
            )
        });
        let timed = timed.transpose().unwrap_or_else(|error| {
            warnings.push(format!("{name} was not timed: {error:#}"));
            None
        });
        let (model, bytes, encoder_speed) =
            (name.clone(), model.bytes()?, timed.and_then(|round| round.encoder));
        anyhow::Ok(Contender { model, bytes, footprint: None, replies: None, encoder_speed })
    };
    let mut candidates = Vec::new();
    for (name, model) in request.quantized.iter().zip(quantized) {
        let stage = format!("scoring {name}");
        let score = || {
            let mut candidate = open(model, request.provider)?;
            check_same_tokens(reference.framer(), candidate.framer())?;
            anyhow::Ok(trial.score(&mut candidate, &|done, total| {
                context.progress.update(&stage, done, total)
            })?)
        };
        let (score, verification) = score().with_context(|| format!("cannot compare {name}"))?;
        candidates.push(Candidate {
            own: contender(name, model)?,
            kl: score.error,
            same_top: score.agreement,
            ppl_ratio: None,
            failures: score.failures(request.max_kl.unwrap_or(f64::INFINITY)),
            comparison: verification.into(),
            encoder: Some(score),
            task: None,
        });
    }
    Ok(CompareReport {
        version: VERSION,
        passed: candidates.iter().all(|candidate| candidate.failures.is_empty()),
        max_kl: request.max_kl,
        float: contender(&request.float, float)?,
        candidates,
        window_tokens,
        warnings,
        environment: Environment::new(&runtime, request.provider, Some(context.threads())),
    })
}
