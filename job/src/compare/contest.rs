//! Scoring, generating with and timing each model in turn.

use anyhow::{Context as _, Result, bail};
use ortq_calibrate::{CalibrationSettings, scoring_windows};
use ortq_evaluate::Replies;
use ortq_runtime::{Generator, Provider, Runtime, SessionOptions, Tokenizer};

use super::report::{Candidate, CompareReport, Contender, Footprint, VERSION};
use super::request::Compare;
use crate::bench::{Round, Workload};
use crate::context::Context;
use crate::environment::Environment;
use crate::error::Error;
use crate::runnable::Runnable;

/// The KV caches grow with a window, and the time with its square.
const MAX_WINDOW_TOKENS: usize = 32_768;
const PROMPTS: [&str; 4] = [
    "What is the capital of Japan?",
    "Explain in two sentences why ice floats.",
    "Write a Python function that reverses a string.",
    "Translate into French: The library opens at nine.",
];

pub struct Contest<'a> {
    request: &'a Compare,
    context: &'a Context,
    runtime: Runtime,
    sources: Vec<(String, Vec<Vec<u32>>)>,
    window_tokens: usize,
    warnings: Vec<String>,
}

impl<'a> Contest<'a> {
    pub fn new(request: &'a Compare, context: &'a Context, float: &Runnable) -> Result<Self> {
        let context_length = ortq_runtime::context_length(&float.folder)?.unwrap_or(usize::MAX);
        let window_tokens = request.window_tokens.min(context_length);
        if window_tokens > MAX_WINDOW_TOKENS {
            bail!(Error::usage(format!(
                "--window-tokens must be at most {MAX_WINDOW_TOKENS}, not {}",
                request.window_tokens
            )));
        }
        let settings = CalibrationSettings {
            data: request.data.clone(),
            samples: request.windows,
            max_tokens: window_tokens,
            column: request.column.clone(),
            ..CalibrationSettings::default()
        };
        let (sources, warnings) = scoring_windows(&settings, &Tokenizer::open(&float.folder)?)?;
        let sources = sources.into_iter().map(|one| (one.source, one.windows)).collect();
        let runtime = context.runtime(request.provider)?;
        Ok(Self { request, context, runtime, sources, window_tokens, warnings })
    }

    pub fn run(mut self, float: &Runnable, quantized: &[Runnable]) -> Result<CompareReport> {
        let request = self.request;
        self.context.progress.stage("loading the float model");
        let mut reference = self.open(float, Provider::Cpu)?;
        let prompts = match request.prompts.as_slice() {
            [] => PROMPTS.map(String::from).into(),
            own => own.to_vec(),
        };
        let answer = || Replies::of_reference(&mut reference, &prompts, request.max_new_tokens);
        // Prompts that do not suit the model are no reason to lose the other figures.
        let replies =
            (request.max_new_tokens > 0).then(answer).transpose().unwrap_or_else(|error| {
                self.warnings.push(format!("no replies, since the float model gave none: {error}"));
                None
            });

        let mut candidates = Vec::new();
        for (name, model) in request.quantized.iter().zip(quantized) {
            let candidate = self.candidate(name, model, &mut reference, replies.as_ref());
            candidates.push(candidate.with_context(|| format!("cannot compare {name}"))?);
        }
        drop(reference);

        let mut float_side = Contender {
            model: request.float.clone(),
            bytes: float.bytes()?,
            footprint: None,
            replies,
            encoder_speed: None,
        };
        let sides = candidates.iter_mut().map(|candidate| &mut candidate.own).zip(quantized);
        for (side, model) in sides.chain([(&mut float_side, float)]).filter(|_| request.speed) {
            self.context.progress.stage(&format!("timing {}", side.model));
            let workload = Workload {
                prompt_tokens: 128,
                new_tokens: 48,
                uncached_tokens: 1,
                provider: request.provider,
                ..Workload::default()
            };
            match Round::apart(&model.onnx, &workload, self.context) {
                Ok(Round { timing, peak_memory_bytes, .. }) => {
                    side.footprint = Some(Footprint {
                        prompt_tokens_per_second: timing.prompt_tokens_per_second,
                        decode_tokens_per_second: timing
                            .decode_tokens_per_second
                            .or(timing.uncached_tokens_per_second)
                            .unwrap_or_default(),
                        peak_memory_bytes,
                    })
                }
                Err(error) => {
                    self.warnings.push(format!("{} was not timed: {error:#}", side.model))
                }
            }
        }
        Ok(CompareReport {
            version: VERSION,
            passed: candidates.iter().all(|candidate| candidate.failures.is_empty()),
            max_kl: request.max_kl,
            float: float_side,
            candidates,
            window_tokens: self.window_tokens,
            warnings: self.warnings,
            environment: Environment::new(
                &self.runtime,
                request.provider,
                Some(self.context.threads()),
            ),
        })
    }

    fn open(&self, model: &Runnable, provider: Provider) -> Result<Generator> {
        // Two sessions take turns, so the idle one's threads must not spin.
        let options = SessionOptions {
            provider,
            one_shot: true,
            stock_kernels: true,
            ..self.context.session_options()
        };
        Ok(Generator::open(&self.runtime, &model.onnx, &options)?)
    }

    fn candidate(
        &self,
        name: &str,
        model: &Runnable,
        reference: &mut Generator,
        expected: Option<&Replies>,
    ) -> Result<Candidate> {
        let stage = format!("scoring {name}");
        let progress = |done, total| self.context.progress.update(&stage, done, total);
        progress(0, 0);
        let mut candidate = self.open(model, self.request.provider)?;
        let firsts = self.sources.iter().flat_map(|(_, windows)| windows.iter().take(8).flatten());
        let sample: Vec<_> = firsts.copied().collect();
        ortq_evaluate::check_same_vocabulary(reference, &mut candidate, &sample)?;
        let (ours, theirs) = (reference.decoder_mut(), candidate.decoder_mut());
        let comparison = ortq_evaluate::compare(ours, theirs, &self.sources, &progress)
            .map_err(|error| blame_the_window(error, self.window_tokens))?;

        let answer = |expected| {
            self.context.progress.stage(&format!("generating with {name}"));
            Replies::of_candidate(
                (reference, expected),
                &mut candidate,
                self.request.max_new_tokens,
            )
        };
        let replies = expected.map(answer).transpose()?;
        let mut failures = comparison.failures(self.request.max_kl.unwrap_or(f64::INFINITY));
        let answers = replies.iter().flat_map(|replies| &replies.generations);
        failures.extend(answers.filter_map(|answer| answer.error.clone()).take(1));
        Ok(Candidate {
            own: Contender {
                model: name.to_owned(),
                bytes: model.bytes()?,
                footprint: None,
                replies,
                encoder_speed: None,
            },
            kl: comparison.prompt.kl,
            same_top: comparison.prompt.same_top,
            ppl_ratio: comparison.prompt.ppl_ratio,
            failures,
            comparison,
            encoder: None,
            task: None,
        })
    }
}

/// ONNX Runtime tells of a failed allocation only in its message.
fn blame_the_window(error: ortq_evaluate::Error, tokens: usize) -> anyhow::Error {
    let message = error.to_string();
    let error = anyhow::Error::from(error);
    if ["bad_alloc", "bad allocation", "Failed to allocate"]
        .iter()
        .any(|sign| message.contains(sign))
    {
        error
            .context(format!("out of memory in a window of {tokens} tokens; lower --window-tokens"))
    } else {
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failed_allocation_is_blamed_on_the_window() {
        let told = |cause: &str| {
            let error = ortq_runtime::Error::Run(cause.to_owned());
            blame_the_window(error.into(), 8192).to_string()
        };
        assert!(told("std::bad_alloc").contains("8192 tokens; lower --window-tokens"));
        assert!(!told("invalid shape").contains("window"));
    }
}
