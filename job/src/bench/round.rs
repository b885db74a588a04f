//! One timing of one model, in a process that does nothing else if the context names a program.
//!
//! Freed memory stays with a process, so within one the second model would seem to need none.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context as _, bail};
use ortq_evaluate::{EncoderSpeed, EncoderWorkload, Timing};
use ortq_runtime::{Encoder, EncoderTask, Generator, Provider, SessionOptions};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::environment::peak_memory_bytes;
use crate::error::Result;

/// What a model does while it is timed, and on what. A short context cuts the lengths down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workload {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Tokens to decode after it.
    pub new_tokens: usize,
    /// Tokens to decode with no KV cache; 0 skips that.
    pub uncached_tokens: usize,
    /// Where the model runs.
    pub provider: Provider,
    /// Whether quantized MatMuls run on ONNX Runtime's kernels, as in other clients, and not on ortq's.
    pub stock_kernels: bool,
    /// What an encoder reads, in place of a prompt and its reply.
    pub encoder: EncoderWorkload,
}

impl Default for Workload {
    fn default() -> Self {
        let provider = Provider::Cpu;
        Self {
            prompt_tokens: 256,
            new_tokens: 64,
            uncached_tokens: 2,
            provider,
            stock_kernels: false,
            encoder: EncoderWorkload::default(),
        }
    }
}

/// One timing of one model.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Round {
    /// From the start until the model could generate.
    pub load_seconds: f64,
    /// How fast it generated.
    #[serde(flatten)]
    pub timing: Timing,
    /// How fast it read texts, if it is an encoder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoder: Option<EncoderSpeed>,
    /// The process's, up to the end of cached decoding.
    pub peak_memory_bytes: Option<u64>,
}

impl Round {
    /// Loads and times `graph` in this process. It is all that a
    /// [timing program](Context::with_timing_program) does.
    pub fn measure(graph: &Path, workload: &Workload, context: &Context) -> Result<Self> {
        context.perform(|| {
            let is_encoder = EncoderTask::of_model(graph)?.is_some();
            let started = Instant::now();
            let Workload {
                prompt_tokens,
                new_tokens,
                uncached_tokens,
                provider,
                stock_kernels,
                encoder,
            } = *workload;
            let options = SessionOptions { provider, stock_kernels, ..context.session_options() };
            if is_encoder {
                let mut model = Encoder::open(&context.runtime(provider)?, graph, &options)?;
                let load_seconds = started.elapsed().as_secs_f64();
                let speed = ortq_evaluate::time_encoder(&mut model, encoder)?;
                let (timing, peak_memory_bytes) = (speed.into(), peak_memory_bytes());
                return Ok(Self { load_seconds, timing, encoder: Some(speed), peak_memory_bytes });
            }
            let mut generator = Generator::open(&context.runtime(provider)?, graph, &options)?;
            let (load_seconds, mut peak) = (started.elapsed().as_secs_f64(), None);
            let lengths = ortq_evaluate::Workload::new(prompt_tokens, new_tokens, uncached_tokens);
            let timing = ortq_evaluate::time_generation(&mut generator, lengths, || {
                peak = peak_memory_bytes()
            })?;
            Ok(Self { load_seconds, timing, encoder: None, peak_memory_bytes: peak })
        })
    }

    pub(crate) fn apart(
        graph: &Path,
        workload: &Workload,
        context: &Context,
    ) -> anyhow::Result<Self> {
        let Some(program) = &context.timing_program else {
            return Ok(Self {
                peak_memory_bytes: None,
                ..Self::measure(graph, workload, context)?
            });
        };
        context.progress.check_cancelled()?;
        let Workload {
            prompt_tokens,
            new_tokens,
            uncached_tokens,
            provider,
            stock_kernels,
            encoder,
        } = *workload;
        let flags = format!(
            "bench-round --json --threads {} --prompt-tokens {prompt_tokens} --new-tokens {new_tokens} \
             --uncached-tokens {uncached_tokens} --texts {} --text-tokens {} --query-tokens {} \
             --provider {provider} --ort-library",
            context.threads(),
            encoder.texts,
            encoder.text_tokens,
            encoder.query_tokens
        );
        let output = Command::new(program)
            .args(flags.split(' '))
            .arg(context.runtime(provider)?.library())
            .args(stock_kernels.then_some("--stock-kernels"))
            .args([Path::new("--"), graph])
            .stdin(Stdio::null())
            .output()
            .context("cannot start the timing process")?;
        if !output.status.success() {
            let errors = String::from_utf8_lossy(&output.stderr);
            let last = errors.lines().last().map(|line| line.trim_start_matches("error: "));
            bail!("{}", last.map_or(output.status.to_string(), str::to_owned));
        }
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
